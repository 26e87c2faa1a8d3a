"""Moved."""
# ruff: noqa
from datakit.packing.inputs import joined_tokenizer
