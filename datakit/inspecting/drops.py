"""Moved."""
# ruff: noqa
from datakit.inspecting.summary import log_warnings
