"""Moved."""
# ruff: noqa
from datakit.examples.digests import DigestIndex as Digests, DigestWriter as Notes, pieces_match as spell_text
