"""Documents gathered into Arrow columns, for the readers that go one document at a time."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from datakit import documents
from datakit.arrays.ragged import Ragged, offsets_of, to_arrow, to_strings
from datakit.documents import BATCH_BYTES, SCHEMA
from datakit.sources.decoding import encode
from datakit.sources.settings import SourceSettings

TOO_LARGE = "too_large"
MAX_ROWS = 1 << 15
_ROW_BYTES = BATCH_BYTES // MAX_ROWS  # What a document counts for besides its text.


class Document(msgspec.Struct, gc=False):
    """The columns of documents.SCHEMA, with the content as UTF-8. A table's row has its number as the source."""

    source: Any
    content: bytes = b""
    path: str | None = None
    repository: str | None = None
    language: str | None = None
    reason: str | None = None
    detail: str | None = None
    repaired: bool = False
    extras: dict[str, Any] | None = None  # A record's other values, by their names in a batch.


def malformed(source: str | int, where: str, problem: object) -> Document:
    return Document(source, reason=documents.MALFORMED, detail=f"{where}: {problem}")


def too_large(source: str | int, settings: SourceSettings) -> Document:
    detail = f"Over {settings.max_document_bytes:,} bytes. Raise --max-document-bytes to keep it."
    return Document(source, reason=TOO_LARGE, detail=detail)


def strings(values: Sequence[str | None]) -> pa.Array:
    """A large_string column. `pa.array` would import pandas, which takes 0.3 s."""
    nulls = values.count(None)
    if nulls == len(values):
        return pa.nulls(nulls, pa.large_string())
    texts: Sequence[Any] = [value or "" for value in values] if nulls else values
    joined = "".join(texts)
    if joined.isascii():
        array = _column(joined.encode(), texts)
    else:
        encoded = [encode(text)[0] for text in texts]
        array = _column(b"".join(encoded), encoded)
    return _with_nulls(array, values) if nulls else array


def booleans(values: Sequence[bool | None]) -> pa.Array:
    return _with_nulls(to_arrow(np.array(values, bool)), values)


def _with_nulls(array: pa.Array, values: Sequence[Any]) -> pa.Array:
    valid = np.packbits([value is not None for value in values], bitorder="little")
    return pa.Array.from_buffers(array.type, len(array), [pa.py_buffer(valid), *array.buffers()[1:]])


def _column(joined: bytes, items: Sequence[Any]) -> pa.Array:
    lengths = np.fromiter(map(len, items), np.int64, len(items))
    return to_strings(Ragged(np.frombuffer(joined, np.uint8), offsets_of(lengths)))


def gather(found: Iterable[Document]) -> Iterator[list[Document]]:
    """The documents of each batch."""
    held: list[Document] = []
    size = 0
    for document in found:
        held.append(document)
        size += len(document.content) + _ROW_BYTES
        if document.extras:
            size += sum(len(value) for value in document.extras.values() if type(value) is str)
        if size >= BATCH_BYTES:
            yield held
            held = []
            size = 0
    if held:
        yield held


def to_columns(held: list[Document]) -> dict[str, pa.Array]:
    """Every column but the source."""
    contents = [document.content for document in held]
    return {
        "content": _column(b"".join(contents), contents),
        "path": strings([document.path for document in held]),
        "repository": strings([document.repository for document in held]),
        "language": strings([document.language for document in held]),
        "reason": strings([document.reason for document in held]),
        "detail": strings([document.detail for document in held]),
        "repaired": to_arrow(np.array([document.repaired for document in held], bool)),
    }


def from_columns(columns: dict[str, pa.Array]) -> pa.RecordBatch:
    rows = len(columns["content"])
    unknown = pa.nulls(rows, pa.large_string())
    columns = {"credentials": to_arrow(np.zeros(rows, np.int32)), "commit": unknown, "license": unknown} | columns
    names = [*SCHEMA.names, *(name for name in columns if name not in SCHEMA.names)]
    return pa.RecordBatch.from_arrays([columns[name] for name in names], names)


def from_documents(found: Iterable[Document]) -> Iterator[pa.RecordBatch]:
    for held in gather(found):
        yield from_columns({"source": strings([document.source for document in held]), **to_columns(held)})
