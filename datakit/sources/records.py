"""Moved."""

# ruff: noqa
from datakit.sources.corpus import iter_records
