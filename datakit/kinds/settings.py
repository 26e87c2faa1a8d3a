"""Moved."""
# ruff: noqa
from datakit.examples.settings import EXAMPLES_OUT, PACKED_OUT, InfillCommand, MakingSettings, TokenizeCommand, TokenizeSettings, ExampleSettings
