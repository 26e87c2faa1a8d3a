"""Moved."""

# ruff: noqa
from datakit.sources.inputs import collecting_notes as collecting
