"""Which examples share a row, decided from their lengths alone."""

from typing import NamedTuple

import numpy as np

from datakit.arrays.kernels import Array, kernel
from datakit.arrays.ragged import offsets_of, read_only
from datakit.arrays.randomness import content_keys, seed_key

_NONE = -1  # In place of a row's number, or of an amount of free space.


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

    Rows with the same free space form a stack: `top[space]` is its first row, and `below[row]` the next. `occupied` is
    a binary tree with a leaf for each space, in which a node says whether any stack under it has a row. Its root is
    node 1, and node n has the children 2n and 2n + 1.
    """
    leaves = 1
    while leaves <= seq_len:
        leaves *= 2
    occupied = np.zeros(2 * leaves, np.bool_)
    top = np.full(leaves, _NONE, np.int64)
    below = np.empty(len(lengths), np.int64)
    row_of = np.empty(len(lengths), np.int64)
    free = np.empty(len(lengths), np.int64)
    rows = 0
    for i in range(len(lengths)):
        space = _least_space(occupied, lengths[i])
        if space == _NONE:
            row = rows
            rows += 1
            space = seq_len
        else:
            row = top[space]
            top[space] = below[row]
            if top[space] == _NONE:
                _mark_empty(occupied, space)
        space -= lengths[i]
        row_of[i] = row
        free[row] = space
        below[row] = top[space]
        top[space] = row
        _mark_occupied(occupied, space)
    return row_of, free[:rows]


@kernel
def _least_space(occupied: Array, needed: int) -> int:
    """The least free space of at least `needed` that some row has, or _NONE."""
    leaves = len(occupied) // 2
    node = leaves + needed
    while not occupied[node]:  # Rightwards, in ever larger steps.
        while node % 2 == 1:
            if node == 1:
                return _NONE
            node //= 2
        node += 1
    while node < leaves:  # Down to its leftmost occupied leaf.
        node *= 2
        if not occupied[node]:
            node += 1
    return node - leaves


@kernel
def _mark_empty(occupied: Array, space: int) -> None:
    node = len(occupied) // 2 + space
    occupied[node] = False
    while node > 1 and not occupied[node ^ 1]:  # Its sibling.
        node //= 2
        occupied[node] = False


@kernel
def _mark_occupied(occupied: Array, space: int) -> None:
    node = len(occupied) // 2 + space
    while node and not occupied[node]:
        occupied[node] = True
        node //= 2
