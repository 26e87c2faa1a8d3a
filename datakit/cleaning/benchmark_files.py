"""The prompts and solutions in a benchmark's file."""

import csv
import gzip
import io
import json
import logging
import re
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from datakit import storage
from datakit.errors import DatakitError

# In characters, without white space. Shorter solutions, such as `return ''.join(strings)`, are in many honest files.
SHORTEST = 30

_PROMPTS = ("prompt", "complete_prompt", "instruct_prompt", "question", "problem", "instruction", "text")
_SOLUTIONS = ("canonical_solution", "solution", "solutions", "answer", "completion", "code", "content")
_FORMATS = "JSON Lines, JSON, Parquet, Arrow, CSV, TSV or .txt"
_DOCSTRING = re.compile(r"(\"\"\"|''')(.*?)\1", re.DOTALL)

Record = dict[str, Any]


def read_strings(paths: Sequence[str], columns: Sequence[str]) -> dict[str, str]:
    """Each string to look for, without its white space, and where it was first found."""
    tables = {path: _records(path) for path in paths}
    names = {path: list(dict.fromkeys(name for record in tables[path] for name in record)) for path in paths}
    for column in columns:
        if not any(column in found for found in names.values()):
            listed = ", ".join(dict.fromkeys(name for found in names.values() for name in found))
            raise DatakitError(
                f'{", ".join(paths)}: no column "{column}" (found: {listed}). Choose one with --decontaminate-column.'
            )
    strings: dict[str, str] = {}
    for path, records in tables.items():
        chosen = [name for name in names[path] if name in columns]
        chosen = chosen or [name for name in names[path] if name.lower() in _PROMPTS + _SOLUTIONS] or names[path]
        found = [("".join(text.split()), place) for text, place in _texts(path.rpartition("/")[2], records, chosen)]
        long = [(text, place) for text, place in found if len(text) >= SHORTEST]
        if not long:
            raise DatakitError(
                f"{path}: no text of {SHORTEST} characters or more in {', '.join(chosen) or 'it'} (columns: "
                f"{', '.join(names[path]) or 'none'}). Name another file, or a column with --decontaminate-column."
            )
        logging.getLogger("datakit").info(
            "%s: looking for %d strings from %s; %d are too short.",
            *(path, len(long), ", ".join(chosen), len(found) - len(long)),
        )
        for text, place in long:
            strings.setdefault(text, place)
    return strings


def _texts(name: str, records: list[Record], columns: list[str]) -> Iterator[tuple[str, str]]:
    for number, record in enumerate(records, 1):
        for column in columns:
            value, place = record.get(column), f"{name}: {column} of {record.get('task_id', f'row {number}')}"
            for text in value if isinstance(value, list) else [value]:
                if isinstance(text, str):
                    yield text, place
                    # A copy of a task often has other imports or another signature, and the same description.
                    if "prompt" in column.lower() and (docstrings := _DOCSTRING.findall(text)):
                        yield docstrings[-1][1], place


def _records(path: str) -> list[Record]:
    try:
        data = storage.read_bytes(storage.normalize(path))
    except OSError as error:
        cause = error.strerror or "cannot be read"
        raise DatakitError(f"{path}: {cause}. Give --decontaminate a file of {_FORMATS}.") from None
    try:
        return _parse(gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data, path.lower().removesuffix(".gz"))
    except (ValueError, OSError, EOFError, RecursionError, csv.Error, zlib.error, pa.ArrowException) as error:
        raise DatakitError(f"{path}: cannot be read ({error}). Give --decontaminate a file of {_FORMATS}.") from None


def _parse(data: bytes, name: str) -> list[Any]:
    if data.startswith(b"PAR1"):
        import pyarrow.parquet as pq

        return list(pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False).to_pylist())
    if data.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        opener = pa.ipc.open_file if data.startswith(b"ARROW1") else pa.ipc.open_stream
        return list(opener(data).read_all().to_pylist())
    text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    if name.endswith((".csv", ".tsv")):
        limit = csv.field_size_limit(len(text) + 1)
        try:
            rows = list(csv.reader(io.StringIO(text, newline=""), "excel-tab" if name.endswith(".tsv") else "excel"))
        finally:
            csv.field_size_limit(limit)
        return [dict(zip(rows[0], row, strict=False)) for row in rows[1:]]
    values = text.split("\n") if name.endswith(".txt") else _json_values(text)
    return [value if isinstance(value, dict) else {"text": value} for value in values]


def _json_values(text: str) -> Iterator[Any]:
    """The values of JSON Lines, or the items of one array."""
    decoder, visible, end = json.JSONDecoder(), re.compile(r"\S"), 0
    while start := visible.search(text, end):
        value, end = decoder.raw_decode(text, start.start())
        yield from value if isinstance(value, list) else [value]
