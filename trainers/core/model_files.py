"""Moved."""
# ruff: noqa
from datakit.trainers.plan import find_file
