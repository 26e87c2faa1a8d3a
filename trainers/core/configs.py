"""Moved."""
# ruff: noqa
from datakit.trainers.plan import load_config, max_positions
