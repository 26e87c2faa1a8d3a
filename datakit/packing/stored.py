"""Moved."""
# ruff: noqa
from datakit.packing.rows import rejoined
