"""Moved."""
# ruff: noqa
from datakit.examples.prompts import Prompter
