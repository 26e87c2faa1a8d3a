"""Which examples share a row, decided from their lengths alone."""

from typing import NamedTuple

import numpy as np

from datakit.arrays.kernels import Array, kernel
from datakit.arrays.ragged import offsets_of, read_only
from datakit.arrays.randomness import content_keys, seed_key

_NO_ROW = -1


class RowPlan(NamedTuple):
    """The entries of all rows, in order. An entry is an example, or a part of a cut one."""

    examples: Array  # Which example each entry is from.
    lengths: Array
    rows: Array  # Row r has the entries rows[r]:rows[r + 1].


def best_fit(lengths: Array, seq_len: int, seed: int, most_free: int | None = None) -> RowPlan:
    """Best-fit decreasing, with the rows shuffled.

    1. Sort the examples, longest first.
    2. Put each in the fullest row that has room for it, or else in a new row.
    3. With `most_free`, leave out the rows that could be filled better among more examples.
    4. Shuffle the rows, and list the examples row by row.
    """
    if lengths.max(initial=0) > seq_len:  # The kernel checks no bounds.
        raise ValueError(f"An example of {lengths.max()} tokens fits no row of {seq_len}.")
    shortfalls = (seq_len - lengths).astype(np.min_scalar_type(seq_len))  # numpy sorts narrow integers in linear time.
    longest_first = np.argsort(shortfalls, kind="stable")
    row_of, free = _fill_rows(lengths[longest_first], seq_len)
    kept = np.arange(len(free)) if most_free is None else _final_rows(lengths, seq_len, free, most_free)
    shuffled = _shuffled(kept, lengths, seed)

    place_of_row = np.full(len(free), len(kept))  # Rows that are left out come last.
    place_of_row[shuffled] = np.arange(len(kept))
    rows = offsets_of(np.bincount(row_of, minlength=len(free))[shuffled])
    by_place = np.argsort(place_of_row[row_of], kind="stable")
    examples = longest_first[by_place[: rows[-1]]]
    return RowPlan(examples, lengths[examples], rows)


def concat(lengths: Array, seq_len: int) -> RowPlan:
    """All the examples in order, cut wherever a row is full. The last row may be short."""
    offsets = offsets_of(lengths)
    row_edges = np.append(np.arange(0, offsets[-1], seq_len), offsets[-1])
    edges = np.union1d(offsets, row_edges)
    examples = np.searchsorted(offsets, edges[:-1], "right") - 1
    return RowPlan(examples, np.diff(edges), np.searchsorted(edges, row_edges))


def _final_rows(lengths: Array, seq_len: int, free: Array, most_free: int) -> Array:
    """The rows with at most `most_free` empty places.

    The last tenth of the rows is held back if it has only short examples: the second round needs those to fill gaps.
    """
    rows_with_a_long_example = int((2 * lengths > seq_len).sum())  # No two of those share a row, and they come first.
    stop = max(rows_with_a_long_example, len(free) * 9 // 10)
    return np.flatnonzero(free[:stop] <= most_free)


def _shuffled(rows: Array, lengths: Array, seed: int) -> Array:
    """The row numbers in the order of their hashes, under a key that follows from the seed and all the lengths."""
    key = content_keys(read_only(lengths.view(np.uint8)), np.array([0, lengths.nbytes]), seed_key(seed))[0]
    hashes = content_keys(read_only(rows.view(np.uint8)), np.arange(len(rows) + 1) * rows.itemsize, key)
    return rows[np.argsort(hashes)]


@kernel
def _fill_rows(lengths: Array, seq_len: int) -> tuple[Array, Array]:
    """Put each length in the fullest row that has room for it. Returns each one's row, and each row's free space.

    Rows with the same free space form a linked list: `top[space]` is its first row, and `below[row]` the next.
    `fitting` is a stack of the free spaces that hold the current length, with the least on top. The lengths decrease,
    so a space that comes to fit is always less than those on the stack.
    """
    top = np.full(seq_len + 1, _NO_ROW, np.int64)
    below = np.empty(len(lengths), np.int64)
    row_of = np.empty(len(lengths), np.int64)
    free = np.empty(len(lengths), np.int64)
    fitting = [seq_len]  # A new row always has room.
    least_tried = seq_len
    rows = 0
    for i, length in enumerate(lengths):
        while least_tried > length:
            least_tried -= 1
            if top[least_tried] != _NO_ROW:
                fitting.append(least_tried)
        space = fitting[-1]
        row = top[space]
        if row == _NO_ROW:
            row = rows
            rows += 1
        else:
            top[space] = below[row]
        if top[space] == _NO_ROW and space < seq_len:
            fitting.pop()
        space -= length
        if length <= space < fitting[-1]:
            fitting.append(space)
        row_of[i] = row
        free[row] = space
        below[row] = top[space]
        top[space] = row
    return row_of, free[:rows]
