"""Moved."""

# ruff: noqa
from datakit.tokenization.cache import hub_files
