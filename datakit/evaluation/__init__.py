"""Scoring a model's infilling: `datakit eval`."""
