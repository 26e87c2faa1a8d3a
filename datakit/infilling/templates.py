"""Moved."""
# ruff: noqa
from datakit.examples.editor.requests import prompt_template
from datakit.examples.formats import has_prompt, stop_sentinels, three_sentinels
