"""Pieces, span choice, formats and the assembly of examples."""
