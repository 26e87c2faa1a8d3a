"""Moved."""
# ruff: noqa
from datakit.shards.output import check_side_files
