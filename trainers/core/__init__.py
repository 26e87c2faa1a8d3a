"""Moved."""
# ruff: noqa
from datakit.trainers import checkpoint as checkpoints
