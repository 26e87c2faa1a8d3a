"""Moved."""
# ruff: noqa
from datakit.examples.editor.related import NO_CHUNK, SnippetIndex as Picker
