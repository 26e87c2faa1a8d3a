"""Moved."""

# ruff: noqa
from datakit.runtime.outputs import IDENTITY, Identity, saved_identity
