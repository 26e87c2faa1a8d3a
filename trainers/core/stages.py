"""Moved."""
# ruff: noqa
from datakit.trainers.weights import open_as_model
