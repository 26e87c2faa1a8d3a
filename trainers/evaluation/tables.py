"""Moved."""

# ruff: noqa
from datakit.evaluation.tables import score_tables
