"""Moved."""
# ruff: noqa
