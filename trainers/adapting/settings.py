"""Moved."""

# ruff: noqa
from datakit.adapting.settings import AdaptSettings
