"""Moved."""
# ruff: noqa
from datakit.commands.pipeline import ExampleTasks
