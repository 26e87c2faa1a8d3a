"""Moved."""

# ruff: noqa
from datakit.evaluation.settings import EvalCommand
