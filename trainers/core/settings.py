"""Moved."""
# ruff: noqa
from datakit.trainers.settings import seconds
