"""Moved."""
# ruff: noqa
from tests.examples.editor.support import STDLIB_JSON, requests, shop, write_files
