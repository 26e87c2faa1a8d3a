"""Moved."""
# ruff: noqa
from datakit.examples.editor.cursors import choose_cursors
