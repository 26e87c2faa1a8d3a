"""Moved."""

# ruff: noqa
from datakit.sources.corpus import TRAIN
