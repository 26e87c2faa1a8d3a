"""Moved."""
# ruff: noqa
from datakit.examples.editor.requests import PREFIX_SENTINELS, SNIPPET_SHARE, Snippet, serving_difference, SEPARATOR_SENTINELS, REPOSITORY_SENTINELS
from datakit.examples.formats import EDITOR_CONTEXT
