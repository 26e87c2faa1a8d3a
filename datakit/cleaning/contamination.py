"""Which documents contain a prompt or a solution of a benchmark, ignoring white space.

Wherever a string lies in a text, one of 8 neighboring windows of its bytes starts at a multiple of 8. So:

1. The index holds the hashes of 8 neighboring windows of each string, sorted.
2. A text is hashed once in 8 bytes, however many strings there are. A table of bits rules out nearly all hashes.
3. Where a hash is in the index, the whole string is compared with the text.
"""

import json
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from datakit import storage
from datakit.arrays.kernels import Array, kernel
from datakit.arrays.ragged import Ragged, from_texts
from datakit.cleaning.spaces import squeeze
from datakit.credentials.scrubbing import scrub_text
from datakit.errors import DatakitError
from datakit.sources.corpus import iter_records
from datakit.wording import counted

log = logging.getLogger("datakit")

NOT_FOUND = -1

_STEP = 8
_WINDOW = 16
_FIRST_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_SECOND_MULTIPLIER = np.uint64(0xD6E8FEB86659FD93)
_SPARE_TABLE_BITS = 7  # The table has at least 128 places for each window,
_MOST_TABLE_BITS = 26  # and at most 64 MiB.

# In characters, without white space. Shorter solutions, such as `return ''.join(strings)`, are in many honest files.
SHORTEST = 30

_PROMPTS = ("prompt", "complete_prompt", "instruct_prompt", "question", "problem", "instruction", "text")
_SOLUTIONS = ("canonical_solution", "solution", "solutions", "answer", "completion", "code", "content")
_DOCSTRING = re.compile(r"(\"\"\"|''')(?P<text>.*?)\1", re.DOTALL)


@dataclass(frozen=True)
class SavedStrings:
    """A JSON file that tasks read: each string of the benchmarks, and where it is from."""

    path: str
    checksum: str  # So that a worker never takes the strings of an earlier run from its cache.


class Benchmarks:
    """The strings of the files that --decontaminate names. Making one checks them, and writes nothing."""

    def __init__(self, paths: Sequence[str], columns: Sequence[str]) -> None:
        self._strings = read_strings(paths, columns)
        self._json = json.dumps(self._strings).encode()
        self.checksum = xxhash.xxh3_64_hexdigest(self._json)

    def save(self, path: str) -> SavedStrings | None:
        if not self._strings:
            return None
        storage.write_bytes(path, self._json)
        return SavedStrings(path, self.checksum)


def read_strings(paths: Sequence[str], columns: Sequence[str]) -> dict[str, str]:
    """Each string to look for, without its white space, and where it was first found."""
    tables = {path: list(iter_records(path)) for path in paths}
    all_names = _column_names(record for records in tables.values() for record in records)
    for column in columns:
        if column not in all_names:
            raise DatakitError(
                f'{", ".join(paths)}: no column "{column}" (found: {", ".join(all_names)}). '
                "Choose one with --decontaminate-column."
            )
    strings: dict[str, str] = {}
    for path, records in tables.items():
        for text, place in _long_strings(path, records, columns):
            strings.setdefault("".join(text.split()), place)
            strings.setdefault("".join(scrub_text(text).split()), place)  # Documents have lost their credentials.
    return {text: place for text, place in strings.items() if len(text) >= SHORTEST}


def _column_names(records: Iterable[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(name for record in records for name in record))


def _long_strings(path: str, records: list[dict[str, Any]], columns: Sequence[str]) -> list[tuple[str, str]]:
    """From the columns that the user named, or else from the prompts and solutions, or else from every column."""
    names = _column_names(records)
    named = [name for name in names if name in columns]
    usual = [name for name in names if name.lower() in _PROMPTS + _SOLUTIONS]
    chosen = named or usual or names
    file_name = path.rpartition("/")[2]
    found = list(_texts(file_name, records, chosen))
    long = [(text, place) for text, place in found if len("".join(text.split())) >= SHORTEST]
    if not long:
        raise DatakitError(
            f"{path}: no text of {SHORTEST} characters or more in {', '.join(chosen) or 'it'} (columns: "
            f"{', '.join(names) or 'none'}). Name another file, or a column with --decontaminate-column."
        )
    sought = counted(len(long), "string")
    log.info(
        "%s: looking for %s from %s, and not for %d too short.", path, sought, ", ".join(chosen), len(found) - len(long)
    )
    return long


def _texts(file_name: str, records: list[dict[str, Any]], columns: list[str]) -> Iterator[tuple[str, str]]:
    for number, record in enumerate(records, 1):
        task = record.get("task_id", f"row {number}")
        for column in columns:
            place = f"{file_name}: {column} of {task}"
            value = record.get(column)
            items = value if isinstance(value, list) else [value]
            for text in items:
                if not isinstance(text, str):
                    continue
                yield text, place
                # A copy of a task often has other imports or another signature, and the same description.
                docstrings = list(_DOCSTRING.finditer(text)) if "prompt" in column.lower() else []
                if docstrings:
                    yield docstrings[-1]["text"], place


class StringIndex:
    def __init__(self, strings: Iterable[str]) -> None:
        """The strings have no white space, and are long enough for 8 windows."""
        self._strings = from_texts(string.encode(errors="replace") for string in strings)
        # The windows come from the middle, since many prompts start and end alike.
        middles = (self._strings.lengths - _WINDOW - _STEP + 1) // 2
        assert middles.min() >= 0
        owners = np.repeat(np.arange(self._strings.size), _STEP)
        shifts = (middles[:, None] + np.arange(_STEP)).reshape(-1)
        starts = self._strings.offsets[owners] + shifts
        windows = self._strings.values[starts[:, None] + np.arange(_WINDOW)].view(np.uint64)
        hashes = _hash_window.py_func(windows[:, 0], windows[:, 1])  # type: ignore[attr-defined]
        order = np.argsort(hashes, kind="stable")
        self._index = (hashes[order], owners[order], shifts[order])

        table_bits = min(len(hashes).bit_length() + _SPARE_TABLE_BITS, _MOST_TABLE_BITS)
        self._table_shift = np.uint64(64 - table_bits)
        self._table = np.zeros(1 << table_bits, bool)
        self._table[hashes >> self._table_shift] = True

    def find(self, texts: Ragged) -> Array:
        """For each text, the first of the strings that it contains, or NOT_FOUND."""
        return _find(*squeeze(texts), *self._strings, *self._index, self._table, self._table_shift)


@kernel
def _hash_window(first_half: np.uint64, second_half: np.uint64) -> np.uint64:
    mixed = first_half * _FIRST_MULTIPLIER
    return (mixed ^ (mixed >> np.uint64(32)) ^ second_half) * _SECOND_MULTIPLIER


@kernel
def _find(
    data: Array,
    offsets: Array,
    strings: Array,
    string_offsets: Array,
    hashes: Array,
    owners: Array,
    shifts: Array,
    table: Array,
    table_shift: np.uint64,
) -> Array:
    """Window i, with the hash `hashes[i]`, starts `shifts[i]` bytes into the string `owners[i]`."""
    found = np.full(len(offsets) - 1, NOT_FOUND)
    for document in range(len(found)):
        text = data[offsets[document] : offsets[document + 1]]
        steps = text[: len(text) // _STEP * _STEP].view(np.uint64)
        for step in range(len(steps) - 1):
            window_hash = _hash_window(steps[step], steps[step + 1])
            if not table[window_hash >> table_shift]:
                continue
            for i in range(np.searchsorted(hashes, window_hash), len(hashes)):
                owner = owners[i]
                has_earlier_string = NOT_FOUND < found[document] <= owner
                if hashes[i] != window_hash or has_earlier_string:
                    break
                string = strings[string_offsets[owner] : string_offsets[owner + 1]]
                if _lies_at(text, step * _STEP - shifts[i], string):
                    found[document] = owner
    return found


@kernel
def _lies_at(text: Array, start: int, string: Array) -> bool:
    if start < 0 or start + len(string) > len(text):
        return False
    same = 0
    while same < len(string) and text[start + same] == string[same]:
        same += 1
    return same == len(string)
