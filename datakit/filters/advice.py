"""Moved."""
# ruff: noqa


def preset_notes(settings: object, counts: object) -> list[str]:
    return []
