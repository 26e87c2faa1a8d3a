"""Documents that are read one at a time, such as the files of a folder, and the batches that they are gathered in."""

import errno
import operator
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from datakit import storage
from datakit.arrays.ragged import Ragged, offsets_of, to_arrow, to_strings
from datakit.documents import ATTRIBUTES, BATCH_BYTES, MALFORMED, SCHEMA
from datakit.languages import JUPYTER, Selection
from datakit.sources import git, notebooks, streams
from datakit.sources.formats import WEB_ARCHIVE
from datakit.sources.inputs import BadDocument, Damaged, Input, check_unchanged, watching
from datakit.sources.settings import SourceSettings

UNREADABLE = "unreadable"
TOO_LARGE = "too_large"
MAX_ROWS = 1 << 15

_ROW_BYTES = BATCH_BYTES // MAX_ROWS  # What a document counts for besides its text.
_START_BYTES = 4096  # What is read of a file that is too large, to tell whether it is binary.
_STRING_COLUMNS = ("path", "repository", "language", "commit", "license", "reason", "detail")
_FAULTS_OF_A_FILE = (errno.ENOENT, errno.EACCES, errno.EPERM, errno.ELOOP, errno.ENOTDIR, errno.ENAMETOOLONG)
_NOT_A_SOURCE_FILE = re.compile(rb"(?P<lfs>%s)|WARC/\d\.\d+\r?\nWARC-" % re.escape(streams.LFS_POINTER))


class SourceDocument(msgspec.Struct, gc=False):
    """One row of documents.SCHEMA, with the content as UTF-8. A table's row has its number as the source."""

    source: Any
    content: bytes = b""
    path: str | None = None
    repository: str | None = None
    language: str | None = None
    commit: str | None = None
    license: str | None = None
    reason: str | None = None
    detail: str | None = None
    repaired: bool = False
    file_number: int = 0  # From 1, if its row holds a list of files.
    side_values: dict[str, Any] | None = None  # A record's other values, by their names in a batch.


def dropped(source: str | int, place: str, problem: BadDocument | Damaged) -> SourceDocument:
    """A malformed document stops the run with its detail, so that starts with the `place`: a file and a line."""
    if isinstance(problem, Damaged):
        problem = BadDocument(str(problem))
    detail = f"{place}: {problem.detail}" if problem.reason == MALFORMED else problem.detail
    return SourceDocument(source, reason=problem.reason, detail=detail)


def too_large(settings: SourceSettings) -> BadDocument:
    return BadDocument(f"Over {settings.max_document_bytes:,} bytes. Raise --max-document-bytes to keep it.", TOO_LARGE)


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
        encoded = [streams.encode(text)[0] for text in texts]
        array = _column(b"".join(encoded), encoded)
    return _with_nulls(array, values) if nulls else array


def _column(joined: bytes, items: Sequence[Any]) -> pa.Array:
    lengths = np.fromiter(map(len, items), np.int64, len(items))
    return to_strings(Ragged(np.frombuffer(joined, np.uint8), offsets_of(lengths)))


def _with_nulls(array: pa.Array, values: Sequence[Any]) -> pa.Array:
    valid = np.packbits([value is not None for value in values], bitorder="little")
    return pa.Array.from_buffers(array.type, len(array), [pa.py_buffer(valid), *array.buffers()[1:]])


def gather(found: Iterable[SourceDocument]) -> Iterator[list[SourceDocument]]:
    """The documents of each batch."""
    held: list[SourceDocument] = []
    size = 0
    for document in found:
        held.append(document)
        size += len(document.content) + _ROW_BYTES
        if document.side_values:
            size += sum(len(value) for value in document.side_values.values() if type(value) is str)
        if size >= BATCH_BYTES:
            yield held
            held = []
            size = 0
    if held:
        yield held


def to_columns(held: list[SourceDocument]) -> dict[str, pa.Array]:
    """Every column but the source."""
    contents = [document.content for document in held]
    columns = {name: strings(list(map(operator.attrgetter(name), held))) for name in _STRING_COLUMNS}
    columns["content"] = _column(b"".join(contents), contents)
    columns["repaired"] = to_arrow(np.array([document.repaired for document in held], bool))
    return columns


def empty_columns(rows: int) -> dict[str, pa.Array]:
    """The columns of documents of which only the source and the content will be known."""
    nulls = dict.fromkeys(_STRING_COLUMNS, pa.nulls(rows, pa.large_string()))
    return nulls | {"repaired": to_arrow(np.zeros(rows, bool))}


def from_columns(columns: dict[str, pa.Array]) -> pa.RecordBatch:
    columns = {"credentials": to_arrow(np.zeros(len(columns["source"]), np.int32))} | columns
    names = list(dict.fromkeys([*SCHEMA.names, *columns]))
    return pa.RecordBatch.from_arrays([columns[name] for name in names], names)


def from_documents(found: Iterable[SourceDocument]) -> Iterator[pa.RecordBatch]:
    for held in gather(found):
        yield from_columns({"source": strings([document.source for document in held]), **to_columns(held)})


def from_files(inputs: Sequence[Input], settings: SourceSettings) -> Iterator[pa.RecordBatch]:
    """The files that are one document each."""
    selection = Selection(settings.lang)
    done = 0
    for batch in from_documents(_read_file(input, selection, settings) for input in inputs):
        own = inputs[done : done + len(batch)]
        done += len(batch)
        attributes = ([input.vendored for input in own], [input.generated for input in own])
        if any(values.count(None) < len(own) for values in attributes):
            for name, values in zip(ATTRIBUTES, attributes, strict=True):
                batch = batch.append_column(name, _with_nulls(to_arrow(np.array(values, bool)), values))
        yield batch


def wanted_bytes(size: int, settings: SourceSettings) -> int:
    """How much to read of a file: one byte more than it should have, or only its start if it is too large."""
    return _START_BYTES if size > settings.max_document_bytes else size + 1


def _read_file(input: Input, selection: Selection, settings: SourceSettings) -> SourceDocument:
    document = SourceDocument(input.name, b"", input.path, input.repository, license=input.license)
    ctime = None
    try:
        if input.compressed or storage.is_url(input.location):
            opened = streams.open_unpacked(input) if input.compressed else streams.open_location(input.location)
            with watching(input), opened as file:
                data = file.read(settings.max_document_bytes + 1)
        else:
            data, ctime = _read_local(input, wanted_bytes(input.size, settings))
    except Damaged as damage:
        return dropped(input.name, input.name, damage)
    except OSError as error:
        check_unchanged(input)
        if error.errno not in _FAULTS_OF_A_FILE:
            raise storage.explain(input.location, error) from None
        return SourceDocument(input.name, reason=UNREADABLE, detail=f"{error.strerror}.")
    if input.commit and git.holds(input, ctime):
        document.commit = input.commit
    return with_content(document, data, input.size, selection, settings)


def _read_local(input: Input, most: int) -> tuple[bytes, int]:
    """The bytes, and the time of the file's last change. `open` would take twice as long over a small file."""
    descriptor = os.open(input.location, os.O_RDONLY)
    try:
        data = os.read(descriptor, most)
        while len(data) < min(input.size, most):  # Some file systems cut reads short.
            more = os.read(descriptor, most - len(data))
            if not more:
                break
            data += more
        status = os.fstat(descriptor)
    finally:
        os.close(descriptor)
    if (status.st_size, str(status.st_mtime_ns)) != (input.size, input.stamp):
        check_unchanged(input)
    return data, status.st_ctime_ns


def with_content(
    document: SourceDocument, data: bytes, size: int, selection: Selection, settings: SourceSettings
) -> SourceDocument:
    """Give a file's document its text, or the reason why it has none. Of a large file, `data` is only the start."""
    document.language = selection.language(str(document.path))
    try:
        content, document.repaired = _decoded(data, size, settings)
        if document.language == JUPYTER:
            content, document.language = notebooks.to_script(content)
        document.content = content
    except BadDocument as bad:
        document.reason = bad.reason
        document.detail = bad.detail
    return document


def _decoded(data: bytes, size: int, settings: SourceSettings) -> tuple[bytes, bool]:
    other = _NOT_A_SOURCE_FILE.match(data)
    if other and not other["lfs"]:
        raise BadDocument(f"This is {WEB_ARCHIVE}", UNREADABLE)
    if other and size < streams.LFS_POINTER_LIMIT:
        raise BadDocument("A Git LFS pointer, not the file. Run `git lfs pull` in its clone.", "lfs_pointer")
    if max(size, len(data)) <= settings.max_document_bytes:
        content, repaired = streams.decode_file(data, settings.fallback_encoding)
        if len(content) <= settings.max_document_bytes:
            return content, repaired
    elif b"\0" in data[:_START_BYTES] and streams.unicode_form(data) in streams.UTF_8:
        raise BadDocument(None, streams.BINARY)
    raise too_large(settings)
