"""Moved."""

# ruff: noqa
from datakit.loading.mixes import check_alike, epoch_rows
from datakit.loading.reader import RowReader as Sources
from datakit.loading.rows import Batch
