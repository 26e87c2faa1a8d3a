"""Moved."""

# ruff: noqa
from datakit.evaluation.scoring import evaluate
