"""Moved."""
# ruff: noqa
from datakit.trainers.model import DTYPES
