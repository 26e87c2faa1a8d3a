"""Duplicate detection, decontamination and redaction."""
