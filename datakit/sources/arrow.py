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
    with streams.open_arrow(input, mapped=True) as file, streams.noticing_damage(pa.ArrowIndexError):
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


def _validate(array: pa.Array) -> None:
    """Arrow trusts a file's offsets, and a damaged one would crash the process. Bad UTF-8 is dealt with by row."""
    array.validate()
    binary = {pa.string(): pa.binary(), pa.large_string(): pa.large_binary(), pa.string_view(): pa.binary_view()}
    (array.view(binary[array.type]) if array.type in binary else array).validate(full=True)


def check(input: Input, settings: SourceSettings) -> None:
    if not streams.is_compressed(input):
        with _open(input) as (_, reader):
            tables.choose(input, reader.schema, settings)


def scan(survey: Survey, settings: SourceSettings) -> Iterator[Extent | pa.RecordBatch]:
    input, before = survey.input, 0
    # A file that is remote or compressed is fetched or unpacked whole by this very scan.
    is_costly = storage.is_url(streams.locate(input)) or streams.is_compressed(input)
    try:
        with _open(input) as (file, reader):
            chosen = tables.choose(input, reader.schema, settings)
            # A stream cannot be entered after the dictionaries that its batches refer to.
            is_spooled = is_costly or "dictionary<" in str(reader.schema.types)
            for start, stop, batch in _batches(file, reader, None):
                for name in chosen.names:
                    _validate(batch[name])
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
