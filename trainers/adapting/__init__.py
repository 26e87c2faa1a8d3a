"""Moved."""
# ruff: noqa

