"""Moved."""
# ruff: noqa
from datakit.examples.infill.syntax import choose_nodes, parse
