"""Moved."""
# ruff: noqa
from datakit.examples.formats import FORMATS, Format, all_sentinels, at_repo_level, default_format, named_format, servable_format, MIDDLE, PREFIX, SUFFIX
editor_format = lambda name, vocab, config: servable_format(vocab, config)
