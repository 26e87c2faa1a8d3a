"""Parquet files, read in place by row group."""

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from datakit import storage
from datakit.documents import BATCH_BYTES
from datakit.sources import batches, columns, streams, tables
from datakit.sources.columns import ColumnRoles
from datakit.sources.formats import NumberedRecord, parquet_pages
from datakit.sources.inputs import Damaged, Extent, Input
from datakit.sources.settings import SourceSettings

_MOST_ROWS = 4096
_READ_BYTES = 16 << 20  # What one read may expand to, if all its rows are the longest value over again.
_LONG_ROW = 4096  # Reading such rows a few at a time costs next to nothing.
_LARGE_GROUP = 128 << 20
_FEW_ROWS = 8
_MANY_ROWS = 256


def _open(input: Input, dictionaries: list[str] | None = None, footer: pq.FileMetaData | None = None) -> pq.ParquetFile:
    """`dictionaries` are the stored columns that are not to be expanded. A `footer` is not parsed again."""
    with streams.noticing_damage():
        return pq.ParquetFile(
            streams.open_arrow(input),
            # Without a buffer size, a whole column chunk is read at once, and may be gigabytes.
            buffer_size=8 * streams.CHUNK if storage.is_url(input.location) else streams.CHUNK,
            pre_buffer=False,
            metadata=footer,
            binary_type=None if dictionaries else pa.large_binary(),  # It would overrule the next.
            read_dictionary=dictionaries,
        )


@functools.lru_cache(maxsize=1)
def _open_table(input: Input, settings: SourceSettings, process: int) -> tuple[pq.ParquetFile, ColumnRoles]:
    """A footer of many row groups is parsed once, not for each task. Forked processes must not share the file."""
    file = _open(input)
    with streams.noticing_damage():
        return file, columns.of_schema(input, file.schema_arrow, settings)


def schema(input: Input) -> pa.Schema:
    with streams.noticing_damage():
        return _open(input).schema_arrow


def records(input: Input, settings: SourceSettings) -> Iterator[NumberedRecord]:
    with streams.noticing_damage():
        rows = (row for batch in _open(input).iter_batches(_MOST_ROWS, use_threads=False) for row in batch.to_pylist())
        yield from ((number, number, row) for number, row in enumerate(rows, 1))


def scan(input: Input, settings: SourceSettings, byte_range: range) -> Iterator[Extent | pa.RecordBatch]:
    _open_table.cache_clear()
    file, roles = _open_table(input, settings, os.getpid())
    if roles.has_no_documents:
        return
    is_compressed = streams.is_compressed(input)  # Then every worker would have to unpack all of it.
    text_leaves = _leaves(file, roles, roles.chat or [roles.text])
    rows = 0
    for index in range(file.num_row_groups):
        size = sum(chunk.total_uncompressed_size for chunk in _chunks(file, index, text_leaves))
        group = Extent(index, index + 1, file.metadata.row_group(index).num_rows, size, rows)
        if group.rows:
            yield from read(input, group, settings) if is_compressed else [group]
        rows += group.rows
    if rows < file.metadata.num_rows:
        raise Damaged.because(f"its footer counts {file.metadata.num_rows:,} rows, and its row groups hold {rows:,}")


def read(input: Input, extent: Extent, settings: SourceSettings) -> Iterator[pa.RecordBatch]:
    """A damaged row group costs only its own rows."""
    file, roles = _open_table(input, settings, os.getpid())
    leaves = _leaves(file, roles, roles.names)
    done = extent.rows_before
    pending = list(_small_groups_together(file, range(extent.start, extent.stop), leaves))[::-1]
    while pending:
        groups = pending.pop()
        last = done + sum(file.metadata.row_group(index).num_rows for index in groups)
        try:
            with streams.noticing_damage():
                texts = _texts_by_page(input, file, groups, roles)
                own_leaves = [
                    leaf for leaf in leaves if texts is None or leaf not in _leaves(file, roles, [roles.text])
                ]
                for batch in _read_groups(input, file, groups, last - done, own_leaves):
                    yield from tables.from_arrow(input, batch, done, roles, settings, texts)
                    done += len(batch)
            if done < last:
                raise Damaged.because("rows are missing")
        except Damaged as damage:
            if len(groups) > 1:
                pending += [range(index, index + 1) for index in reversed(groups)]
                continue
            if "chunked array" in str(damage):
                damage = Damaged("a row here holds more than the limit of 2 GiB. Divide it among several rows.")
            lost = (batches.dropped(row, f"{input.name}:{row}", damage) for row in range(done + 1, last + 1))
            yield from tables.from_documents(input, lost, settings)
            done = last


def _texts_by_page(
    input: Input, file: pq.ParquetFile, groups: range, roles: ColumnRoles
) -> Iterator[memoryview] | None:
    """The texts of a large row group that holds lists of files. None if Arrow is to read them with the other fields."""
    if not roles.files or "path" not in roles.labels or streams.is_compressed(input):
        return None
    leaf = _leaves(file, roles, [roles.text])[0]
    [chunk] = _chunks(file, groups.start, [leaf])
    item = file.schema_arrow.field(roles.files).type.value_field
    text = item.type.field(roles.text)
    is_large = chunk.total_uncompressed_size > _LARGE_GROUP and len(groups) == 1
    if not is_large or isinstance(text.type, pa.JsonType) or roles.text in roles.side.values():
        return None
    level = file.schema.column(leaf).max_definition_level
    file_level = level - text.nullable - item.nullable
    return parquet_pages.texts(input, chunk, level, file_level) if parquet_pages.can_read(chunk) else None


def _leaves(file: pq.ParquetFile, roles: ColumnRoles, names: Sequence[str]) -> list[int]:
    """The stored columns that make up these, which may be nested. Of a row's files, only the named fields are read."""
    stored = []
    for leaf, path in enumerate(file.reader.column_paths):
        if path[0] == roles.files:  # Lists are stored as files.list.element.FIELD, or by old writers with no element.
            is_wanted = any(part in names for part in path[2:4])
        else:
            is_wanted = roles.flat_name(path[0]) in names
        if is_wanted:
            stored.append(leaf)
    return stored


def _chunks(file: pq.ParquetFile, index: int, leaves: list[int]) -> list[pq.ColumnChunkMetaData]:
    with streams.noticing_damage():
        # On a damaged footer `group.column` aborts the process. A read of no rows raises instead.
        next(file.reader.iter_batches(0, [index], leaves, use_threads=False), None)
        group = file.metadata.row_group(index)
        return [group.column(leaf) for leaf in leaves]


def _small_groups_together(file: pq.ParquetFile, groups: range, leaves: list[int]) -> Iterator[range]:
    """Runs of row groups that one read can hold, even if all their values were the longest."""
    first = groups.start
    total = 0
    for index in groups:
        size = _READ_BYTES + 1
        with contextlib.suppress(Damaged):
            size = sum(chunk.num_values * chunk.total_uncompressed_size for chunk in _chunks(file, index, leaves))
        if index > first and total + size > _READ_BYTES:
            yield range(first, index)
            first = index
            total = 0
        total += size
    yield range(first, groups.stop)


def _read_groups(
    input: Input, file: pq.ParquetFile, groups: range, rows: int, leaves: list[int]
) -> Iterator[pa.RecordBatch]:
    """Several small row groups in one batch, or one in batches that are joined from reads of a safe size."""
    if len(groups) > 1:
        found = list(file.reader.iter_batches(max(rows, 1), groups, leaves, use_threads=False))
        if found and sum(map(len, found)) == rows:
            yield pa.concat_batches(found)
        return
    held: list[pa.RecordBatch] = []
    size = 0
    read_rows = _safe_rows(input, file, groups.start, leaves)
    for batch in file.reader.iter_batches(read_rows, groups, leaves, use_threads=False):
        if held and (size + batch.get_total_buffer_size() > BATCH_BYTES or len(held) * read_rows >= _MOST_ROWS):
            yield held[0] if len(held) == 1 else pa.concat_batches(held)
            held = []
            size = 0
        held.append(batch)
        size += batch.get_total_buffer_size()
    if held:
        yield held[0] if len(held) == 1 else pa.concat_batches(held)


def _safe_rows(input: Input, file: pq.ParquetFile, index: int, leaves: list[int]) -> int:
    """How many rows to read at once. A value that is stored once may be repeated in any number of rows.

    No value is longer than its column's stored size. Where that bound would make the reads too small to be fast, the
    dictionaries are read to find their longest values.
    """
    stored = _chunks(file, index, leaves)
    mean = sum(chunk.total_uncompressed_size for chunk in stored) // max(file.metadata.row_group(index).num_rows, 1)
    wanted = min(BATCH_BYTES // max(mean, 1), _MOST_ROWS)
    repeating = [chunk for chunk in stored if chunk.has_dictionary_page and chunk.physical_type == "BYTE_ARRAY"]
    bound = _READ_BYTES // max(sum(chunk.total_uncompressed_size for chunk in repeating), 1)
    if any("DELTA_BYTE_ARRAY" in chunk.encodings for chunk in stored):  # It too stores a repeated value once.
        bound = _FEW_ROWS
    elif mean >= _LONG_ROW or streams.is_compressed(input):  # Opening a compressed file again would unpack it again.
        bound = max(bound, _FEW_ROWS)
    elif bound < min(wanted, _MANY_ROWS):
        as_dictionaries = _open(input, [chunk.path_in_schema for chunk in repeating], file.metadata)
        first_row = next(as_dictionaries.reader.iter_batches(1, [index], leaves, use_threads=False), None)
        bound = _READ_BYTES // max(sum(map(_longest, first_row.columns if first_row else [])), 1)
    return max(min(bound, wanted), 1)


def _longest(array: pa.Array) -> int:
    """The longest value in each of an array's dictionaries, summed."""
    if pa.types.is_dictionary(array.type):
        return int(tables.text_lengths(array.dictionary).max(initial=0))
    if pa.types.is_struct(array.type):
        return sum(map(_longest, array.flatten()))
    return _longest(array.values) if hasattr(array, "values") else 0
