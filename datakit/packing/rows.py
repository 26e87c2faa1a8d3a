"""Moving tokens: from stored shards into examples, and from examples into the rows of a plan.

A *window* is a list of `Examples` that are packed together. Its examples are numbered from the first to the last.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from datakit import storage
from datakit.arrays.copying import concatenate, copy_ranges, take
from datakit.arrays.kernels import Array
from datakit.arrays.ragged import Ragged, from_column, offsets_of, to_arrow, to_lists, to_strings
from datakit.packing.plan import RowPlan
from datakit.shards.document_list import prefixed
from datakit.shards.examples import Examples, shard_schema, to_string_column
from datakit.shards.files import RowShape, read_rows
from datakit.shards.manifest import Shard

_BATCH_TOKENS = 1 << 24  # Far below the limit of an Arrow list's 32-bit offsets.


@dataclass(frozen=True)
class StoredShard:
    """A shard whose examples are to be packed."""

    folder: str
    shard: Shard
    shape: RowShape
    prefix: str = ""  # Goes before each `source`.
    is_cut: bool = False  # Whether `--strategy concat` may have cut its examples.

    def examples(self) -> list[Examples]:
        """The whole examples. Packed rows are taken apart."""
        batches = read_rows(storage.join(self.folder, self.shard.file), self.shard, self.shape)
        window = [rejoined(batches)] if self.is_cut else [Examples.from_batch(batch) for batch in batches]
        for i, examples in enumerate(window):
            sources = prefixed(to_strings(examples.sources), self.prefix)
            window[i] = examples._replace(sources=from_column(sources))
        return window


def rejoined(batches: list[pa.RecordBatch]) -> Examples:
    """The examples of a shard that `--strategy concat` wrote, with those that it cut joined again.

    A row's first entry continues the entry before it if both are the same piece of the same document. That is enough,
    since `concat` keeps the order and never cuts at the end of a shard.
    """
    window = [Examples.from_batch(batch) for batch in batches]
    entries = select(window, np.arange(len(lengths_of(window))))
    entries_in_rows = np.concatenate([from_column(batch["seq_lengths"]).lengths for batch in batches])
    starts_example = np.ones(entries.ids.size, bool)
    for i in offsets_of(entries_in_rows)[1:-1].tolist():
        if entries.pieces[i] == entries.pieces[i - 1] and entries.sources.text(i) == entries.sources.text(i - 1):
            starts_example[i] = False
    firsts = np.flatnonzero(starts_example)
    ids = Ragged(entries.ids.values, np.append(entries.ids.offsets[firsts], entries.ids.offsets[-1]))
    return Examples(ids, take(entries.sources, firsts), entries.pieces[firsts], entries.labels)


def lengths_of(window: list[Examples]) -> Array:
    return np.concatenate([examples.ids.lengths for examples in window])


def select(window: list[Examples], chosen: Array) -> Examples:
    """The window's `chosen` examples, in that order. None may be chosen twice."""
    lengths = lengths_of(window)
    offsets = offsets_of(lengths[chosen])
    places = np.full(len(lengths), -1)  # Where each example's tokens go, if it is chosen.
    places[chosen] = offsets[:-1]
    ids = np.empty(offsets[-1], window[0].ids.values.dtype)
    labels = None if window[0].labels is None else np.empty(offsets[-1], np.int32)
    done = 0
    for examples in window:  # Each input is read once, from start to end.
        own_places = places[done : done + examples.ids.size]
        moved = np.flatnonzero(own_places >= 0)
        starts = examples.ids.offsets[moved]
        sizes = examples.ids.lengths[moved]
        copy_ranges(examples.ids.values, starts, sizes, ids, own_places[moved])
        if labels is not None and examples.labels is not None:
            copy_ranges(examples.labels, starts, sizes, labels, own_places[moved])
        done += examples.ids.size
    sources = take(concatenate([examples.sources for examples in window]), chosen)
    pieces = np.concatenate([examples.pieces for examples in window])[chosen]
    return Examples(Ragged(ids, offsets), sources, pieces, labels)


def gather(window: list[Examples], plan: RowPlan) -> Iterator[pa.RecordBatch]:
    """The plan's rows, as record batches of a packed shard."""
    starts_example = np.diff(plan.examples, prepend=-1) != 0  # The parts of a cut example follow each other.
    ordered = select(window, plan.examples[starts_example])
    example_of_entry = np.cumsum(starts_example) - 1
    sources = to_string_column(take(ordered.sources, example_of_entry))
    pieces = ordered.pieces[example_of_entry]
    schema = shard_schema("packed", ordered.ids.values.dtype, ordered.labels is not None)

    row_offsets = offsets_of(plan.lengths)[plan.rows]
    longest_row = int(np.diff(row_offsets).max(initial=1))
    rows_a_batch = max(1, _BATCH_TOKENS // longest_row)
    for first_row in range(0, len(plan.rows) - 1, rows_a_batch):
        edges = slice(first_row, first_row + rows_a_batch + 1)
        tokens, token_offsets = _from_zero(row_offsets[edges])
        entries, entry_offsets = _from_zero(plan.rows[edges])
        columns = [
            to_lists(to_arrow(ordered.ids.values[tokens]), token_offsets),
            to_lists(to_arrow(plan.lengths[entries].astype(np.int32)), entry_offsets),
            to_lists(sources[entries], entry_offsets),
            to_lists(to_arrow(pieces[entries]), entry_offsets),
        ]
        if ordered.labels is not None:
            columns.append(to_lists(to_arrow(ordered.labels[tokens]), token_offsets))
        yield pa.RecordBatch.from_arrays(columns, schema=schema)


def _from_zero(offsets: Array) -> tuple[slice, Array]:
    """The values that these offsets span, and the offsets within those."""
    return slice(offsets[0], offsets[-1]), offsets - offsets[0]
