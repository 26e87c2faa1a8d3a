"""Arrow files and streams (Feather, and what `save_to_disk` writes), read in place by record batch."""

import contextlib
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from datakit import storage
from datakit.sources import batches, columns, hub, streams, tables
from datakit.sources.formats import NumberedRecord
from datakit.sources.inputs import Damaged, Extent, Input
from datakit.sources.settings import SourceSettings

_LARGE_BATCH = 128 << 20  # Reading a larger one again, beside its mapped copy, would double the memory.
_AS_BINARY = {pa.string(): pa.binary(), pa.large_string(): pa.large_binary(), pa.string_view(): pa.binary_view()}


@contextlib.contextmanager
def _open(input: Input, mapped: bool = True) -> Iterator[tuple[pa.NativeFile, Any]]:
    with streams.open_arrow(input, mapped=mapped) as file, streams.noticing_damage(pa.ArrowIndexError):
        open_reader = pa.ipc.open_file if file.read(6) == b"ARROW1" else pa.ipc.open_stream
        file.seek(0)
        yield file, open_reader(file, options=pa.ipc.IpcReadOptions(use_threads=False))


def _batches(file: pa.NativeFile, reader: Any, start: int | None = None) -> Iterator[tuple[int, int, pa.RecordBatch]]:
    """The batches from `start` on, each with where it and the next one are: indices in a file, offsets in a stream."""
    if isinstance(reader, pa.ipc.RecordBatchFileReader):
        for index in range(start or 0, reader.num_record_batches):
            yield index, index + 1, reader.get_batch(index)
        return
    position = file.tell() if start is None else file.seek(start)
    for batch in reader:
        end = file.tell()
        yield position, end, batch
        position = end


def _validate(array: pa.Array) -> None:
    """Arrow trusts a file's offsets, and a damaged one would crash the process. Bad UTF-8 is dealt with by row."""
    array.validate()
    array.view(_AS_BINARY.get(array.type, array.type)).validate(full=True)


def schema(input: Input) -> pa.Schema:
    with _open(input) as (_, reader):
        return reader.schema


def records(input: Input, settings: SourceSettings) -> Iterator[NumberedRecord]:
    number = 0
    with _open(input) as (file, reader):
        for _, _, batch in _batches(file, reader):
            batch.validate(full=True)
            for number, row in enumerate(batch.to_pylist(), number + 1):  # noqa: B020
                yield number, number, row


def scan(input: Input, settings: SourceSettings, byte_range: range) -> Iterator[Extent | pa.RecordBatch]:
    # A file that is remote or compressed is fetched or unpacked whole by this very scan.
    is_costly = storage.is_url(hub.fetched(input.location)) or streams.is_compressed(input)
    rows = 0
    try:
        with _open(input) as (file, reader):
            roles = columns.of_schema(input, reader.schema, settings)
            if roles.has_no_documents:
                return
            # A stream cannot be entered after the dictionaries that its batches refer to.
            is_spooled = is_costly or "dictionary<" in str(reader.schema.types)
            for start, stop, batch in _batches(file, reader):
                for name, array in zip(batch.schema.names, batch.columns, strict=True):
                    if name == roles.files or roles.flat_name(name) in roles.names:
                        _validate(array)
                size = sum(batch[name].nbytes for name in roles.chat or [roles.files or roles.text])
                if is_spooled or (roles.files and size > _LARGE_BATCH):
                    yield from tables.from_arrow(input, batch, rows, roles, settings)
                else:
                    yield Extent(start, stop, len(batch), size, rows)
                rows += len(batch)
    except Damaged as damage:
        lost = batches.dropped(rows + 1, f"{input.name}:{rows + 1}", damage)
        yield from tables.from_documents(input, [lost], settings)


def read(input: Input, extent: Extent, settings: SourceSettings) -> Iterator[pa.RecordBatch]:
    rows_before = extent.rows_before
    # A mapped file that shrinks kills the process, and this reading lasts for the whole run.
    with _open(input, mapped=False) as (file, reader):
        roles = columns.of_schema(input, reader.schema, settings)
        for _, end, batch in _batches(file, reader, extent.start):
            yield from tables.from_arrow(input, batch, rows_before, roles, settings)
            rows_before += len(batch)
            if end >= extent.stop:
                return
