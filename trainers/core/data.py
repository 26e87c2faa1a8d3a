"""Moved."""
# ruff: noqa
from datakit.loading.mixes import parse_mix
from datakit.trainers.data import VALIDATION_SPLITS
