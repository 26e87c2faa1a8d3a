"""Parquet files, read in place by row group."""

import contextlib
import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from datakit import storage
from datakit.documents import BATCH_BYTES
from datakit.sources import batches, streams, tables
from datakit.sources.columns import Columns
from datakit.sources.inputs import Extent, Input
from datakit.sources.settings import SourceSettings

_MOST_ROWS = 4096
_READ_BYTES = 16 << 20  # What one read may expand to, if all its rows are the longest value over again.
_FEW_ROWS = 8  # So many rows may always be read at once, from columns that are stored in at most
_SMALL_GROUP = 32 << 20  # this many bytes.
_MANY_ROWS = 256
_LONG_ROW = 4096


def _open(input: Input, dictionaries: list[str] | None = None) -> pq.ParquetFile:
    """`dictionaries` are the stored columns that are not to be expanded."""
    return pq.ParquetFile(
        streams.open_arrow(input),
        # Without a buffer size, a whole column chunk is read at once, and may be gigabytes.
        buffer_size=8 * streams.CHUNK if storage.is_url(input.location) else streams.CHUNK,
        pre_buffer=False,
        binary_type=None if dictionaries else pa.large_binary(),  # It would overrule the next.
        read_dictionary=dictionaries,
    )


def _open_table(input: Input, settings: SourceSettings) -> tuple[pq.ParquetFile, Columns]:
    with streams.noticing_damage():
        file = _open(input)
        return file, tables.choose(input, file.schema_arrow, settings)


def check(input: Input, settings: SourceSettings) -> None:
    if not streams.is_compressed(input):
        file, _ = _open_table(input, settings)
        file.close(force=True)


def scan(input: Input, settings: SourceSettings) -> Iterator[Extent | pa.RecordBatch]:
    is_compressed = streams.is_compressed(input)
    file, chosen = _open_table(input, settings)
    leaves = _leaves(file, chosen.chat or [chosen.text])
    rows = 0
    for index in range(file.num_row_groups):
        with streams.noticing_damage():
            group = _row_group(file, index, rows, leaves)
        if is_compressed:
            yield from _read_group(input, file, group, chosen, settings)
        elif group.rows:
            yield group
        rows += group.rows
    if rows < file.metadata.num_rows:
        raise streams.damaged(f"its footer counts {file.metadata.num_rows:,} rows, and its row groups hold {rows:,}")


def read(input: Input, extent: Extent, settings: SourceSettings) -> Iterator[pa.RecordBatch]:
    with streams.noticing_damage():
        file = _open_again(input, os.getpid())
        chosen = tables.choose(input, file.schema_arrow, settings)
    text_leaves = _leaves(file, chosen.chat or [chosen.text])
    rows_before = extent.rows_before
    for run in _runs(file, range(extent.start, extent.stop), _leaves(file, chosen.names)):
        batch = _read_at_once(file, run, chosen.names) if len(run) > 1 else None
        if batch is not None:
            yield from tables.from_arrow(input, batch, rows_before, chosen, settings)
            rows_before += len(batch)
            continue
        for index in run:
            group = _row_group(file, index, rows_before, text_leaves)
            yield from _read_group(input, file, group, chosen, settings)
            rows_before += group.rows


def _runs(file: pq.ParquetFile, groups: range, leaves: list[int]) -> Iterator[range]:
    """The row groups, with small ones together: as many as one read may expand to, if all values were the longest."""
    first = groups.start
    total = 0
    for index in groups:
        try:
            with streams.noticing_damage():
                size = sum(chunk.num_values * chunk.total_uncompressed_size for chunk in _chunks(file, index, leaves))
        except streams.Damaged:
            size = _READ_BYTES + 1
        if index > first and total + size > _READ_BYTES:
            yield range(first, index)
            first = index
            total = 0
        total += size
    yield range(first, groups.stop)


def _read_at_once(file: pq.ParquetFile, groups: range, names: list[str]) -> pa.RecordBatch | None:
    """None if a group is damaged. Read alone, only that one loses its rows."""
    rows = sum(file.metadata.row_group(index).num_rows for index in groups)
    with contextlib.suppress(streams.Damaged), streams.noticing_damage():
        found = list(file.iter_batches(max(rows, 1), groups, names, use_threads=False))
        if found and sum(map(len, found)) == rows:
            return _joined(found)
    return None


def fields(input: Input, settings: SourceSettings) -> pa.Schema:
    with streams.noticing_damage():
        return _open(input).schema_arrow


@functools.lru_cache(maxsize=1)
def _open_again(input: Input, process: int) -> pq.ParquetFile:
    """A footer of many row groups is parsed once, not for each task. Forked processes must not share the file."""
    return _open(input)


def read_tested(input: Input, extent: Extent) -> Iterator[pa.RecordBatch]:
    with streams.noticing_damage():
        file = _open_again(input, os.getpid())
        names = [name for name in input.tested if file.schema_arrow.names.count(name) == 1]
        if names:
            group = _row_group(file, extent.start, 0, _leaves(file, names))
            yield from _batches(input, file, group, names, extent.rows)
        else:  # Arrow divides by the number of columns.
            yield pa.RecordBatch.from_arrays([pa.nulls(extent.rows)], ["none"]).select([])


def records(input: Input) -> Iterator[Any]:
    with streams.noticing_damage():
        for batch in _open(input).iter_batches(_MOST_ROWS, use_threads=False):
            yield from batch.to_pylist()


def _leaves(file: pq.ParquetFile, names: Sequence[str]) -> list[int]:
    """The stored columns that make up these, which may be nested."""
    prefixes = tuple(f"{name}." for name in names)
    return [leaf for leaf, column in enumerate(file.schema) if f"{column.path}.".startswith(prefixes)]


def _chunks(file: pq.ParquetFile, index: int, leaves: list[int]) -> list[pq.ColumnChunkMetaData]:
    group = file.metadata.row_group(index)
    # On a damaged footer `group.column` aborts the process. A read of no rows raises instead.
    next(file.reader.iter_batches(0, [index], leaves, use_threads=False), None)
    return [group.column(leaf) for leaf in leaves]


def _row_group(file: pq.ParquetFile, index: int, rows_before: int, leaves: list[int]) -> Extent:
    size = sum(chunk.total_uncompressed_size for chunk in _chunks(file, index, leaves))
    return Extent(index, index + 1, file.metadata.row_group(index).num_rows, size, rows_before)


def _batch_rows(group: Extent) -> int:
    """The rows that hold about BATCH_BYTES of text."""
    # A mean of a few bytes is that of dictionary indices, and says nothing of the texts that they stand for.
    mean = group.size // max(group.rows, 1)
    return _MANY_ROWS if mean < 8 else min(max(BATCH_BYTES // mean, 1), _MOST_ROWS)


def _batches(
    input: Input, file: pq.ParquetFile, group: Extent, names: list[str], batch_rows: int
) -> Iterator[pa.RecordBatch]:
    """A row group in batches, each joined from reads that are too small to exhaust memory."""
    read_rows = _safe_rows(input, file, group, names, batch_rows)
    held: list[pa.RecordBatch] = []
    rows = 0
    size = 0
    for batch in file.iter_batches(read_rows, [group.start], names, use_threads=False):
        held.append(batch)
        rows += len(batch)
        size += batch.get_total_buffer_size()
        if rows >= batch_rows or size > 2 * _READ_BYTES:
            surplus = max(rows - batch_rows, 0)
            held[-1] = batch[: len(batch) - surplus]
            yield _joined(held)
            held = [batch[-surplus:]] if surplus else []
            rows = surplus
            size = 0
    if held:
        yield _joined(held)


def _joined(held: list[pa.RecordBatch]) -> pa.RecordBatch:
    return held[0] if len(held) == 1 else pa.concat_batches(held)


def _safe_rows(input: Input, file: pq.ParquetFile, group: Extent, names: list[str], wanted: int) -> int:
    """How many rows to read at once. A value that is stored once may be repeated in any number of them.

    No value is longer than its column's stored size. Where that bound would make the reads too small to be fast, the
    dictionaries are read to find their longest values.
    """
    stored = _chunks(file, group.start, _leaves(file, names))
    repeating = [chunk for chunk in stored if chunk.has_dictionary_page and chunk.physical_type == "BYTE_ARRAY"]
    size = sum(chunk.total_uncompressed_size for chunk in repeating)
    bound = _READ_BYTES // max(size, 1)
    has_few_long_rows = size <= _SMALL_GROUP and group.size >= _LONG_ROW * group.rows
    # Opening a compressed file again would unpack it again.
    if has_few_long_rows or (bound < wanted and streams.is_compressed(input)):
        bound = max(bound, _FEW_ROWS)
    elif size > _SMALL_GROUP and group.rows <= _MOST_ROWS:  # Small reads cost less than reading its dictionary twice.
        bound = _FEW_ROWS * _SMALL_GROUP // size
    elif bound < min(wanted, _MANY_ROWS):
        as_dictionaries = _open(input, [chunk.path_in_schema for chunk in repeating])
        first_rows = as_dictionaries.iter_batches(1, [group.start], names, use_threads=False)
        longest = sum(_longest(column) for batch in itertools.islice(first_rows, 1) for column in batch.columns)
        bound = _READ_BYTES // max(longest, 1)
    if any("DELTA_BYTE_ARRAY" in chunk.encodings for chunk in stored):  # It too stores a repeated value once.
        bound = min(bound, max(_READ_BYTES // max(group.size, 1), 32))
    return max(min(bound, wanted), 1)


def _longest(array: pa.Array) -> int:
    """The longest value in each of an array's dictionaries, summed."""
    if pa.types.is_dictionary(array.type):
        return int(tables.text_lengths(array.dictionary).max(initial=0))
    if pa.types.is_struct(array.type):
        return sum(map(_longest, array.flatten()))
    return _longest(array.values) if hasattr(array, "values") else 0


def _read_group(
    input: Input, file: pq.ParquetFile, group: Extent, chosen: Columns, settings: SourceSettings
) -> Iterator[pa.RecordBatch]:
    done = group.rows_before
    last = done + group.rows
    try:
        with streams.noticing_damage():
            for batch in _batches(input, file, group, chosen.names, _batch_rows(group)):
                yield from tables.from_arrow(input, batch, done, chosen, settings)
                done += len(batch)
        if done < last:
            raise streams.damaged("rows are missing")
    except streams.Damaged as damage:
        lost = (batches.malformed(row, f"{input.name}:{row}", damage) for row in range(done + 1, last + 1))
        yield from tables.from_documents(input, lost, settings)
