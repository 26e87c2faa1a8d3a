"""Moved."""
# ruff: noqa
from datakit.shards.files import RowShape, read_rows
