"""Moved."""

# ruff: noqa
from datakit.tokenization.cache import object_stamp, tokenizer_name, with_tokenizer_name
