"""JSON Lines: read in place by byte range, parsing only the keys that are needed."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import pyarrow as pa

from datakit.sources import batches, records, streams, tables
from datakit.sources.batches import Row
from datakit.sources.columns import Columns
from datakit.sources.decoding import FALLBACK_HINT, decode_record
from datakit.sources.inputs import Extent, Input, Survey
from datakit.sources.settings import SourceSettings

_PADDING = "\ufeff\x1a\x1e\x0c\xa0 \t\r\n"


def check(input: Input, settings: SourceSettings) -> None:
    _choose(input, settings)


def scan(survey: Survey, settings: SourceSettings) -> Iterator[Extent | pa.RecordBatch]:
    input = survey.input
    chosen = _choose(input, settings)
    if streams.has_plain_lines(input):
        yield from streams.line_extents(survey)
    elif survey.start == 0:
        yield from tables.from_rows(input, _rows(input, streams.text_chunks(input), 0, chosen, settings), settings)


def read(input: Input, start: int, stop: int, before: int, settings: SourceSettings) -> Iterator[pa.RecordBatch]:
    rows = _rows(input, streams.byte_range(input, start, stop), before, _choose(input, settings), settings)
    return tables.from_rows(input, rows, settings)


def _choose(input: Input, settings: SourceSettings) -> Columns:
    return records.choose(input, _sample(input, settings), settings)


def _sample(input: Input, settings: SourceSettings) -> Iterator[Any]:
    for line in streams.lines(streams.text_chunks(input), settings.max_record_bytes):
        if line is None or line.strip():
            try:
                yield _parse(line or b"", settings.fallback_encoding or "latin-1")
            except (ValueError, RecursionError):
                yield None


def _parse(line: bytes, fallback: str | None) -> Any:
    """The lenient parser: it takes NaN, lone surrogates, raw tabs, and the marks left by joining files with `cat`."""
    return json.loads(decode_record(line, fallback).strip(_PADDING), strict=False, parse_int=records.parse_int)


def _rows(
    input: Input, stream: Iterable[bytes], number: int, chosen: Columns, settings: SourceSettings
) -> Iterator[Row]:
    """The rows of the lines that follow line `number`."""
    keys = {"text": chosen.text, "path": chosen.path, "repository": chosen.repository, "language": chosen.language}
    fields: list[Any] = [("text", str), *((name, str | None, None) for name in list(keys)[1:])]
    try:
        rename = {name: key or f"no {name}" for name, key in keys.items()}
        decode = msgspec.json.Decoder(msgspec.defstruct("Record", fields, rename=rename, gc=False)).decode
    except ValueError:  # msgspec takes no key with a quote or a backslash in it.
        decode = None
    limit, is_plain = settings.max_document_bytes, decode is not None and not settings.chat
    try:
        for line in streams.lines(stream, settings.max_record_bytes):
            number += 1
            if line is None:
                yield records.too_large(number, settings)
                continue
            if is_plain and len(line) <= limit:
                try:
                    record = decode(line)
                except (ValueError, RecursionError):
                    pass
                else:
                    content, path = record.text.encode(), record.path or None
                    yield (number, content, path, record.repository or None, record.language or None, None, None, False)
                    continue
            if row := _careful_row(line, number, f"{input.name}:{number}", chosen, settings):
                yield row
    except streams.Damaged as damage:
        yield batches.malformed(number + 1, f"{input.name}:{number + 1}", damage)


def _careful_row(line: bytes, number: int, where: str, chosen: Columns, settings: SourceSettings) -> Row | None:
    try:
        return records.to_row(_parse(line, settings.fallback_encoding), number, where, chosen, settings)
    except UnicodeError:
        problem = f"the line is not UTF-8. {FALLBACK_HINT}"
    except RecursionError:
        problem = records.TOO_DEEP
    except json.JSONDecodeError as error:
        if not error.doc:
            return None
        problem = (
            f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.pos + 1}). Mend or remove the line."
        )
    return batches.malformed(number, where, problem)
