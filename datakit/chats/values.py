"""The values in a chat: parsing them as their writers meant them, and walking through a chat's strings."""

import ast
import functools
import json
import math
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from datakit.documents import MALFORMED

PHRASE = re.compile(r"""[^"'\\<>&\x00-\x1f]+""")  # Text that a template writes as it is, or at most as ASCII JSON.

_ENCODER = json.JSONEncoder(ensure_ascii=False, default=str)
_FALSE_WORDS = ("false", "no", "0", "0.0")
_WORD_BREAK = re.compile(r"[ -]|(?<=[a-z])(?=[A-Z][a-z])")
# pandas writes a list from Parquet as numpy prints it: without commas, and with each inner list in array(...).
_NUMPY_SYNTAX = re.compile(
    r"""(?P<item>'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|[]}]|(?:,\s*dtype=\w+)?\))(?P<gap>\s+(?=['"{[a]))?|array(?=\()"""
)

# These tie a chat together, and are no one's words.
_MESSAGE_STRUCTURE = ("role", "tool_call_id", "tool_calls")
_SCHEMA_STRUCTURE = ("type", "name", "required")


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


@functools.lru_cache(1024)
def snake_case(name: str) -> str:
    """One spelling for "Tool Calls", "tool-calls" and "toolCalls"."""
    return _WORD_BREAK.sub("_", str(name).strip()).lower()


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
            value = ast.literal_eval(_NUMPY_SYNTAX.sub(_as_python, text.strip()))
    except (ValueError, SyntaxError, TypeError, MemoryError):
        return text
    return value if isinstance(value, list | dict) else text


def _as_python(match: re.Match[str]) -> str:
    item = match["item"] or ""
    return (")" if item.startswith(",") else item) + (", " if match["gap"] else "")


def without_nulls(value: Any) -> Any:
    """Arrow gives each struct every key that any row has, and templates test for keys."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if not is_null(item)}
    return list(map(without_nulls, value)) if isinstance(value, list) else with_nulls(value)


def with_nulls(value: Any) -> Any:
    """The value with null for NaN and infinity, which JSON cannot hold."""
    if isinstance(value, dict):
        return {key: with_nulls(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(with_nulls, value))
    return None if is_null(value) else value


def to_text(value: Any) -> str:
    """JSON as templates write it. A chat's own bytes are these too, and the validation split goes by them."""
    return _ENCODER.encode(value)


def chat_text(content: str, with_system: bool = True) -> str:
    """All that is said in a chat's JSON, a line apart: reasoning, text, and the names and arguments of calls."""
    if not content:
        return ""
    said = []
    for message in msgspec.json.decode(content)["messages"]:
        if message["role"] in ("system", "developer") and not with_system:
            continue
        said += [message.get("reasoning_content"), message["content"]]
        for call in message.get("tool_calls", ()):
            said += map(str, leaves(call["function"]))
    return "\n".join(filter(None, said))


def leaves(value: Any) -> Iterator[Any]:
    """The strings, numbers and truth values in a JSON value."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    elif value is not None:
        yield value


def rewrite(content: str, change: Callable[[str], str]) -> str:
    """A chat's JSON with `change` applied to each of its strings, but not to keys, roles, ids and function names."""
    if not content:
        return ""
    chat = msgspec.json.decode(content)
    for message in chat["messages"]:
        for key, value in message.items():
            names_function = key == "name" and message["role"] == "tool"
            if key not in _MESSAGE_STRUCTURE and not names_function:
                message[key] = map_strings(value, change)
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = map_strings(call["function"]["arguments"], change)
    if "tools" in chat:
        chat["tools"] = map_strings(chat["tools"], change, _SCHEMA_STRUCTURE)
    if "chat_template_kwargs" in chat:
        chat["chat_template_kwargs"] = map_strings(chat["chat_template_kwargs"], change)
    return to_text(chat)


def map_strings(value: Any, change: Callable[[str], str], spared: tuple[str, ...] = ()) -> Any:
    """A copy of a JSON value with each string changed, apart from those right under a `spared` key."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list):
        return [map_strings(item, change, spared) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {key: item for key, item in value.items() if key in spared and not isinstance(item, dict)}
    return {key: kept[key] if key in kept else map_strings(item, change, spared) for key, item in value.items()}
