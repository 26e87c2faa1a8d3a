"""The values in a record of a chat, as their writers meant them."""

import ast
import json
import math
import warnings
from typing import Any

from datakit.documents import MALFORMED

_FALSE_WORDS = ("false", "no", "0", "0.0")


class Unusable(ValueError):
    """A chat that is dropped under `reason`. The message gives the cause and the way out."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


def not_a_chat(cause: str) -> Unusable:
    way_out = (
        'Write a list of messages like {"role": "user", "content": "..."}, or choose another column with --column.'
    )
    return Unusable(MALFORMED, f"not a chat: {cause}. {way_out}")


def is_null(value: Any) -> bool:
    """pandas writes a missing value as NaN."""
    return value is None or (isinstance(value, float) and not math.isfinite(value))


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return is_null(value) or value in ([], {})


def is_false(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip().lower() in _FALSE_WORDS
    return bool(value == 0)


def parsed(value: Any) -> Any:
    """The value that a text encodes, or else the text itself.

    CSV files, and tables whose rows differ in shape, hold nested values as JSON, and pandas writes them as Python does.
    """
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if not isinstance(value, str):
        return None if is_null(value) else value
    if not value.strip():
        return None
    try:
        return json.loads(value, strict=False)
    except ValueError:
        return _python_literal(value)


def _python_literal(text: str) -> Any:
    if not text.lstrip().startswith(("[", "{")):
        return text
    try:
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(text.strip())
    except (ValueError, SyntaxError, TypeError, MemoryError):
        return text
    return value if isinstance(value, list | dict) else text


def without_nulls(value: Any) -> Any:
    """Arrow gives each struct every key that any row has, and templates test for keys."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if not is_null(item)}
    return _each(without_nulls, value)


def with_nulls(value: Any) -> Any:
    """The value with null for NaN and infinity, which JSON cannot hold."""
    if isinstance(value, dict):
        return {key: with_nulls(item) for key, item in value.items()}
    return _each(with_nulls, value)


def _each(change: Any, value: Any) -> Any:
    if isinstance(value, list):
        return [change(item) for item in value]
    return None if is_null(value) else value


def to_text(value: Any) -> str:
    """JSON as templates write it. A chat's own bytes are these too, and the validation split goes by them."""
    return json.dumps(value, ensure_ascii=False, default=str)
