"""Moved."""

# ruff: noqa
from datakit.tokenization.tokenizer import _spellings as spellings, is_byte_level, steps

after_cut = lambda tokenizer: tokenizer.after_cut
