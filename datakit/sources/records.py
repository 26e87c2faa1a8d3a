"""The records of tables as Python values: each as a document, or all of a file as they are."""

from collections.abc import Iterator, Mapping
from typing import Any

from datakit import storage
from datakit.chats import layouts
from datakit.chats.values import Unusable
from datakit.documents import MALFORMED
from datakit.errors import DatakitError
from datakit.sources import batches, columns, formats, streams, trees
from datakit.sources.batches import Document
from datakit.sources.columns import Columns
from datakit.sources.decoding import encode
from datakit.sources.inputs import Input
from datakit.sources.settings import SourceSettings

TOO_DEEP = "the record is nested too deeply. Mend or remove it."
_KINDS = {list: "a list", dict: "an object", bool: "true or false"}
_ARROW_STREAM = b"\xff\xff\xff\xff"


class BadRecord(Exception):
    """The argument is the cause and the way out."""

    def __init__(self, problem: str, reason: str = MALFORMED, lines_in: int = 0) -> None:
        super().__init__(problem)
        self.reason = reason
        self.lines_in = lines_in  # How far below the record's first line the fault is.

    def document(self, number: int, input: Input, line: int) -> Document:
        if self.reason == MALFORMED:
            return batches.malformed(number, f"{input.name}:{line + self.lines_in}", self)
        return Document(number, reason=self.reason, detail=str(self))


def to_document(record: Any, number: int, chosen: Columns, settings: SourceSettings, padded: bool = False) -> Document:
    """Raises BadRecord. A record is `padded` if its format fills the keys that it lacks with nulls."""
    if isinstance(record, list if settings.chat else str):
        record = {chosen.text: record}
    if not isinstance(record, Mapping):
        raise BadRecord('the record is not an object. Write records like {"text": "..."}.')
    text = _chat(record, settings, padded) if settings.chat else _text(record, chosen.text, settings)
    content, repaired = encode(text)
    if len(content) > settings.max_document_bytes:
        return batches.too_large(number, settings)
    labels: dict[str, Any] = {name: label(record.get(column)) for name, column in chosen.labels.items()}
    return Document(number, content, repaired=repaired, **labels)


def _chat(record: Mapping[str, Any], settings: SourceSettings, padded: bool) -> str:
    try:
        return layouts.to_json(record, settings.column, padded)
    except Unusable as error:
        raise BadRecord(str(error), error.reason) from None


def _text(record: Mapping[str, Any], column: str, settings: SourceSettings) -> str:
    # Sets that were joined spell the column in several ways.
    key = column if column in record else next((k for k in record if k.strip().lower() == column.strip().lower()), None)
    if key is None:
        raise BadRecord(columns.missing(record, settings, column))
    text = record[key]
    if text is None or text != text:  # pandas writes a missing text as NaN.
        return ""
    if not isinstance(text, str):
        kind = _KINDS.get(type(text), "a number")
        raise BadRecord(f'"{key}" holds {kind}, not text. Mend the record, or choose another column with --column.')
    return text


def label(value: Any) -> str | None:
    return value if type(value) is str and value else None


def iter_records(path: str) -> Iterator[dict[str, Any]]:
    """Each record of one file, with all its columns. A line of a .txt file, or a bare JSON value, is {"text": ...}."""
    location = storage.normalize(path)
    try:
        input = Input(path, location, *trees.stat(location))
        head = streams.head(input)
        name = formats.format_by_signature(head) or formats.format_of(location)
        if head.startswith(_ARROW_STREAM):
            name = "arrow"
        if name not in formats.TABLES:
            name = "text" if formats.without_compression(location).lower().endswith(".txt") else "json"
        input = Input(path, location, input.size, input.stamp, format=name)
        for record in formats.reader_of(input).records(input):
            yield record if isinstance(record, dict) else {"text": record}
    except streams.Damaged as damage:
        raise DatakitError(f"{path}: {damage}") from None
    except OSError as error:
        raise DatakitError(f"{path}: {error.strerror or 'cannot be read'}. Check the path.") from None
