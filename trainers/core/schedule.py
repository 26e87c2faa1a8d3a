"""Moved."""
# ruff: noqa
from datakit.trainers.settings import total_steps
