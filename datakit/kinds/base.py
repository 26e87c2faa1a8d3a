"""Moved."""
# ruff: noqa
from datakit.examples.kind import Kind, Maker
from datakit.examples.reading import Mismatch, SourceDocument as Document, ExampleReader as Undoer
