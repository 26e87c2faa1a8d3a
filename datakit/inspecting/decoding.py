"""Moved."""
# ruff: noqa
from datakit.inspecting.rows import speller
