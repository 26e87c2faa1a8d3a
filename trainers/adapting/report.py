"""Moved."""

# ruff: noqa
from datakit.adapting.report import Report, summary
