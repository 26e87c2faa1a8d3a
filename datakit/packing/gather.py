"""Moving the tokens to where a plan puts them."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from datakit.arrays.copying import concatenate, copy_ranges, take
from datakit.arrays.kernels import Array
from datakit.arrays.ragged import Ragged, offsets_of, to_arrow, to_lists
from datakit.packing.plan import Plan
from datakit.shards.examples import Examples, shard_schema, to_string_column

_BATCH_TOKENS = 1 << 24  # Far below the reach of a list's 32-bit offsets.


def lengths_of(window: list[Examples]) -> Array:
    return np.concatenate([examples.ids.lengths for examples in window])


def select(window: list[Examples], chosen: Array) -> Examples:
    """The `chosen` examples, numbered through the whole window, in that order. None may be chosen twice."""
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


def gather(window: list[Examples], plan: Plan) -> Iterator[pa.RecordBatch]:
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
