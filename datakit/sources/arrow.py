"""Arrow files and streams (Feather, and what `save_to_disk` writes), read in place by record batch."""

import contextlib
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from datakit import storage
from datakit.sources import batches, streams, tables
from datakit.sources.inputs import Extent, Input, Survey
from datakit.sources.settings import SourceSettings


@contextlib.contextmanager
def _open(input: Input) -> Iterator[tuple[pa.NativeFile, Any]]:
    options = pa.ipc.IpcReadOptions(use_threads=False)
    with streams.open_arrow(input, mapped=True) as file, streams.noticing_damage():
        is_file = file.read(6) == b"ARROW1"
        file.seek(0)
        yield file, (pa.ipc.open_file if is_file else pa.ipc.open_stream)(file, options=options)


def _batches(file: pa.NativeFile, reader: Any, start: int | None) -> Iterator[tuple[int, int, pa.RecordBatch]]:
    """The batches from `start` on, each with where it and the next one are: indices in a file, offsets in a stream."""
    if isinstance(reader, pa.ipc.RecordBatchFileReader):
        for index in range(start or 0, reader.num_record_batches):
            yield index, index + 1, reader.get_batch(index)
        return
    position = file.tell() if start is None else file.seek(start)
    for batch in reader:
        yield position, (position := file.tell()), batch


def check(input: Input, settings: SourceSettings) -> None:
    with _open(input) as (_, reader):
        tables.choose(input, reader.schema, settings)


def scan(survey: Survey, settings: SourceSettings) -> Iterator[Extent | pa.RecordBatch]:
    input, before = survey.input, 0
    try:
        with _open(input) as (file, reader):
            chosen = tables.choose(input, reader.schema, settings)
            # A stream's dictionaries come before its batches, and a remote file is fetched whole by this very loop.
            is_spooled = "dictionary<" in str(reader.schema.types) or storage.is_url(streams.locate(input))
            for start, stop, batch in _batches(file, reader, None):
                batch.validate()
                size = sum(batch[name].nbytes for name in (chosen.text, chosen.completion) if name is not None)
                if is_spooled or size > survey.largest_extent:
                    yield from tables.from_arrow(input, batch, before, chosen, settings)
                else:
                    yield Extent(start, stop, len(batch), size)
                before += len(batch)
    except streams.Damaged as damage:
        yield from tables.from_rows(
            input, [batches.malformed(before + 1, f"{input.name}:{before + 1}", damage)], settings
        )


def read(input: Input, start: int, stop: int, before: int, settings: SourceSettings) -> Iterator[pa.RecordBatch]:
    with _open(input) as (file, reader):
        chosen = tables.choose(input, reader.schema, settings)
        for _, end, batch in _batches(file, reader, start):
            yield from tables.from_arrow(input, batch, before, chosen, settings)
            before += len(batch)
            if end >= stop:
                return
