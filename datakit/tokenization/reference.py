"""Moved."""

# ruff: noqa
from datakit.tokenization.engines import Reference
