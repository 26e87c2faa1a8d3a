"""Finds what some rules look for, and puts placeholders in its place.

1. Hyperscan looks for the hints of all rules in one pass over a batch. Few documents have any.
2. In those, each rule reads the lines around its hints. No rule reads a line twice, so the time is linear.
3. A line with escapes is read again with these undone, which reaches into JSON and string literals.
"""

import bisect
import contextlib
import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import hyperscan
import numpy as np
import xxhash

from datakit.arrays.ragged import Ragged
from datakit.credentials.rules import Found, Rule, Syntax, regex

_ESCAPE = r"""\\(?:u00[0-7][0-9a-fA-F]|[nrt"'/:\\])|&quot;|&#39;"""
# A line break becomes a carriage return, so that rules can tell it from the end of a line of the document.
_MEANINGS = {"\\n": "\r", "\\r": "\r", "\\t": "\t", "&quot;": '"', "&#39;": "'"}
_DEEPEST_ESCAPING = 3
_LINE_START = 200  # How far back from a placeholder its line is read.


class Search:
    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = rules

    @functools.cached_property
    def _database(self) -> hyperscan.Database:
        hints = [hint.encode() for rule in self._rules for hint in rule.hints]
        return _compiled(hints, [number for number, rule in enumerate(self._rules) for _ in rule.hints])

    def _hints(self, data: Any) -> list[tuple[int, int]]:
        """The rule and the last byte of each match in a buffer."""
        hints: list[tuple[int, int]] = []

        def note(rule: int, start: int, stop: int, flags: int, context: object) -> None:
            hints.append((rule, stop - 1))

        self._database.scan(data, note, scratch=self._database.scratch.clone())  # Threads cannot share a scratch.
        return hints

    def suspects(self, texts: Ragged) -> list[int]:
        """The texts that may hold something."""
        if len(texts.values) == 0:
            return []
        positions = [position for _, position in self._hints(texts.values.data)]
        return sorted(set((np.searchsorted(texts.offsets, positions, side="right") - 1).tolist()))

    def find(self, data: bytes, syntax: Syntax) -> list[Found]:
        """In order, and without overlaps. Positions count bytes."""
        positions = defaultdict(list)
        for number, position in self._hints(data):
            positions[number].append(position)
        text = data.decode("latin-1")
        found = []
        for number, own in sorted(positions.items()):
            rule = self._rules[number]
            for start, stop in [(0, len(text))] if rule.reads_whole_document else _lines_around(text, own):
                found += _shifted(_find_at_any_escaping(rule, text[start:stop], syntax), start)
        return _merged(found)


def _compiled(hints: list[bytes], ids: list[int]) -> hyperscan.Database:
    """Compiling is slow, so the result is cached in __pycache__. Hyperscan refuses a cache that it cannot use."""
    cached = Path(__file__).parent / "__pycache__" / f"hints-{xxhash.xxh3_64_hexdigest(repr((hints, ids)).encode())}"
    try:
        database = hyperscan.loadb(cached.read_bytes(), hyperscan.HS_MODE_BLOCK)
        database.scratch = hyperscan.Scratch(database)
    except (OSError, hyperscan.error):
        database = hyperscan.Database()
        database.compile(hints, ids=ids)
        with contextlib.suppress(OSError):
            cached.write_bytes(hyperscan.dumpb(database))
    return database


def replace(data: bytes, found: Sequence[Found], syntax: Syntax) -> bytes:
    parts = []
    copied = 0
    for start, stop, kind in found:
        placeholder = f"REDACTED_{kind}" if _forbids_angle_brackets(data, start, stop, syntax) else f"<{kind}>"
        parts += [data[copied:start], placeholder.encode()]
        copied = stop
    return b"".join([*parts, data[copied:]])


def _forbids_angle_brackets(data: bytes, start: int, stop: int, syntax: Syntax) -> bool:
    if syntax is Syntax.SHELL:
        before = data[max(start - _LINE_START, 0) : start].rpartition(b"\n")[2]
        return before.count(b'"') % 2 == 0 and before.count(b"'") % 2 == 0
    return syntax is Syntax.MARKUP or (data.endswith(b">", 0, start) and data.startswith(b"</", stop))


def _lines_around(text: str, positions: list[int]) -> list[tuple[int, int]]:
    """The line of each position with the lines before and after it, joined where they overlap."""
    ranges: list[tuple[int, int]] = []
    line_end = -1
    for position in sorted(positions):
        if position <= line_end:
            continue
        line_end = _line_end(text, position)
        line_start = text.rfind("\n", 0, position) + 1
        start = text.rfind("\n", 0, max(line_start - 1, 0)) + 1
        stop = _line_end(text, line_end + 1)
        if ranges and start <= ranges[-1][1]:
            start = ranges.pop()[0]
        ranges.append((start, stop))
    return ranges


def _line_end(text: str, position: int) -> int:
    end = text.find("\n", position)
    return len(text) if end < 0 else end


def _find_at_any_escaping(rule: Rule, text: str, syntax: Syntax, depth: int = 0) -> Iterator[Found]:
    yield from rule.find(text, syntax)
    if depth == _DEEPEST_ESCAPING or ("\\" not in text and "&" not in text):
        return
    for line in regex(r"(?m)^[^\\&\n]*+[\\&].*").finditer(text):
        unescaped = _Unescaped(line[0])
        if len(unescaped.text) == len(line[0]):
            continue
        for start, stop, kind in _find_at_any_escaping(rule, unescaped.text, syntax, depth + 1):
            start = line.start() + unescaped.original_position(start)
            stop = line.start() + unescaped.original_position(stop)
            if not regex(r'(?<!\\)"').search(text, start, stop):  # It would reach past the end of its string.
                yield Found(start, stop, kind)


class _Unescaped:
    def __init__(self, original: str) -> None:
        self._positions: list[int] = []  # Of each character that was an escape.
        self._removed = [0]  # How many characters are gone after so many escapes.
        self.text = regex(_ESCAPE).sub(self._undo, original)

    def _undo(self, escape: re.Match[str]) -> str:
        self._positions.append(escape.start() - self._removed[-1])
        self._removed.append(self._removed[-1] + len(escape[0]) - 1)
        if escape[0].startswith("\\u"):
            return chr(int(escape[0][2:], 16))
        return _MEANINGS.get(escape[0], escape[0][-1])

    def original_position(self, position: int) -> int:
        return position + self._removed[bisect.bisect_left(self._positions, position)]


def _shifted(found: Iterator[Found], by: int) -> list[Found]:
    return [Found(start + by, stop + by, kind) for start, stop, kind in found]


def _merged(found: list[Found]) -> list[Found]:
    """What overlaps becomes one, of the kind that the earliest rule gave it."""
    merged: list[Found] = []
    for each in sorted(found, key=lambda each: each.start):
        if merged and each.start < merged[-1].stop:
            last = merged.pop()
            each = Found(last.start, max(last.stop, each.stop), last.kind)
        merged.append(each)
    return merged
