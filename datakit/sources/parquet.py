"""Parquet files, read in place by row group."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from datakit import storage
from datakit.documents import BATCH_BYTES
from datakit.sources import batches, streams, tables
from datakit.sources.columns import Columns
from datakit.sources.inputs import Extent, Input, Survey
from datakit.sources.settings import SourceSettings


def _open(input: Input, settings: SourceSettings) -> tuple[pq.ParquetFile, Columns]:
    with streams.noticing_damage():
        # Without a buffer size, a whole column chunk is read at once, and may be gigabytes.
        buffer_size = streams.CHUNK * (8 if storage.is_url(input.location) else 1)
        file = pq.ParquetFile(
            streams.open_arrow(input), buffer_size=buffer_size, pre_buffer=False, binary_type=pa.large_binary()
        )
        return file, tables.choose(input, file.schema_arrow, settings)


def check(input: Input, settings: SourceSettings) -> None:
    if not streams.is_compressed(input):
        _open(input, settings)[0].close(force=True)


def scan(survey: Survey, settings: SourceSettings) -> Iterator[Extent | pa.RecordBatch]:
    largest = -1 if streams.is_compressed(survey.input) else survey.largest_extent
    file, chosen = _open(survey.input, settings)
    before = 0
    for index in range(file.num_row_groups):
        with streams.noticing_damage():
            group = _extent(file, index, chosen)
        if group.size > largest:
            yield from _read_group(survey.input, file, group, before, chosen, settings)
        elif group.rows:
            yield group
        before += group.rows
    if before < (counted := file.metadata.num_rows):
        with streams.noticing_damage():
            raise EOFError(f"its footer counts {counted:,} rows, and its row groups hold {before:,}")


def read(input: Input, start: int, stop: int, before: int, settings: SourceSettings) -> Iterator[pa.RecordBatch]:
    file, chosen = _open(input, settings)
    for index in range(start, stop):
        group = _extent(file, index, chosen)
        yield from _read_group(input, file, group, before, chosen, settings)
        before += group.rows


def _extent(file: pq.ParquetFile, index: int, chosen: Columns) -> Extent:
    group = file.metadata.row_group(index)
    prefixes = tuple(f"{name}." for name in (chosen.text, chosen.completion) if name is not None)
    leaves = [i for i, column in enumerate(file.schema) if f"{column.path}.".startswith(prefixes)]
    # On a damaged footer `group.column` aborts the process. A read of no rows raises instead.
    next(file.reader.iter_batches(0, [index], leaves, use_threads=False), None)
    size = sum(group.column(i).total_uncompressed_size for i in leaves)
    return Extent(index, index + 1, group.num_rows, size)


def _read_group(
    input: Input, file: pq.ParquetFile, group: Extent, before: int, chosen: Columns, settings: SourceSettings
) -> Iterator[pa.RecordBatch]:
    # A mean of a few bytes is that of dictionary indices, and says nothing of the texts that they stand for.
    mean = group.size // max(group.rows, 1)
    rows = 256 if mean < 8 else min(max(BATCH_BYTES // mean, 1), 4096)
    last = before + group.rows
    try:
        with streams.noticing_damage():
            for batch in file.iter_batches(rows, [group.start], chosen.names, use_threads=False):
                yield from tables.from_arrow(input, batch, before, chosen, settings)
                before += len(batch)
            if before < last:
                raise EOFError("rows are missing")
    except streams.Damaged as damage:
        lost = (batches.malformed(row, f"{input.name}:{row}", damage) for row in range(before + 1, last + 1))
        yield from tables.from_rows(input, lost, settings)
