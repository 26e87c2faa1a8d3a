"""Moved."""

# ruff: noqa
from datakit.runtime.run import Run
