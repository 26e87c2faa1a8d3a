"""Moved."""
# ruff: noqa
from datakit.examples.reading import ParsedExample as Reading, TextRange as Stretch
