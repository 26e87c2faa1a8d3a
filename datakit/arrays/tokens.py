"""Moved."""
# ruff: noqa
from datakit.tokenization.tokens import Tokens
