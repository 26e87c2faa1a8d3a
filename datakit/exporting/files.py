"""Moved."""
# ruff: noqa
from datakit.exporting.writing import ExportFile as File, ExportPlan as Plan, text_file
