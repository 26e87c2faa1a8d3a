"""Moved."""
# ruff: noqa
from datakit.examples.settings import with_implied, InfillSettings, PRESETS
