"""Moved."""

# ruff: noqa
from datakit.adapting.command import adapt
