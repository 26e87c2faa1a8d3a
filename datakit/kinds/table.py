"""Moved."""
# ruff: noqa
from datakit.examples.kind import MixedReader as Undoers, kind_class, recorded_settings
