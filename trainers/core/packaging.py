"""Moved."""
# ruff: noqa
from datakit.trainers.export import ADAPTED_CONFIG
