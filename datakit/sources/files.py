"""Files that are one document each."""

import os
from collections.abc import Iterable, Iterator

import pyarrow as pa

from datakit import storage
from datakit.languages import Selection
from datakit.sources import batches, streams
from datakit.sources.batches import TOO_LARGE, Row
from datakit.sources.decoding import BINARY, LFS_POINTER, Undecodable, decode_file, marked_encoding
from datakit.sources.inputs import Input
from datakit.sources.settings import SourceSettings

UNREADABLE = "unreadable"
SNIFF = 4096  # What is read of a file that is too large, to tell whether it is binary.

# An Input's name, location, size, path, repository and compressed. Plain tuples pickle ten times faster.
File = tuple[str, str, int, str, str | None, bool]


def read(files: Iterable[File], settings: SourceSettings) -> Iterator[pa.RecordBatch]:
    return batches.from_rows(_rows(files, settings))


def _rows(files: Iterable[File], settings: SourceSettings) -> Iterator[Row]:
    selection, limit = Selection(settings.lang), settings.max_document_bytes
    for name, location, size, path, repository, compressed in files:
        wanted = SNIFF if size > limit else limit + 1
        try:
            if compressed:
                data, rest = streams.take(streams.chunks(Input(name, "", size, "", location)), limit + 1)
                size = len(data)
                next(rest, None)  # Raises any damage that cut the reading short.
            elif storage.is_url(location):
                with storage.open_read(streams.locate(Input(name, "", size, "", location))) as file:
                    data = file.read(wanted)
            else:
                data = _read_local(location, size, wanted)
        except streams.Damaged as damage:
            yield batches.malformed(name, name, damage)
        except OSError as error:
            if storage.is_url(location) and not isinstance(error, FileNotFoundError | PermissionError):
                raise  # The network's fault, not the file's: a rerun must read it.
            yield batches.dropped(name, UNREADABLE, f"{error.strerror or type(error).__name__}.")
        else:
            yield document(name, data, size, path, repository, selection, settings)


def _read_local(location: str, size: int, most: int) -> bytes:
    descriptor = os.open(location, os.O_RDONLY)
    try:
        data = os.read(descriptor, min(size + 1, most))
        # One read gives the whole file, unless it has changed or the file system cuts reads short.
        while len(data) != size and len(data) < most and (more := os.read(descriptor, most - len(data))):
            data += more
        return data
    finally:
        os.close(descriptor)


def document(
    source: str,
    data: bytes,
    size: int,
    path: str,
    repository: str | None,
    selection: Selection,
    settings: SourceSettings,
) -> Row:
    """The row of a file of `size` bytes. Of a file over the limit, `data` need only be the start."""
    language, limit = selection.language(path), settings.max_document_bytes
    try:
        if size <= limit >= len(data):
            if len(data) < 1024 and data.startswith(LFS_POINTER):
                raise Undecodable("lfs_pointer", "A Git LFS pointer, not the file. Run `git lfs pull` in its clone.")
            content, repaired = decode_file(data, settings.fallback_encoding)
            if len(content) <= limit:
                return (source, content, path, repository, language, None, None, repaired)
        elif b"\0" in data[:SNIFF] and marked_encoding(data)[0] is None:
            raise Undecodable(BINARY, None)
        reason, detail = TOO_LARGE, batches.size_hint(limit)
    except Undecodable as error:
        reason, detail = error.args
    return (source, b"", path, repository, language, reason, detail, False)
