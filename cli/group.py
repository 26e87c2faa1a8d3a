"""Moved."""

# ruff: noqa
from datakit.cli.main import COMMANDS
