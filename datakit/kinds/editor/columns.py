"""Many examples as columns: each column holds one part of every example, and an example is its parts end to end."""

from typing import NamedTuple

import numpy as np

from datakit.arrays.kernels import Array, kernel
from datakit.arrays.ragged import Ragged, offsets_of, read_only
from datakit.shards.schema import IGNORED


class Column(NamedTuple):
    """Example `i` has the `lengths[i]` ids from `ids[starts[i]]` on."""

    ids: Array
    starts: Array
    lengths: Array
    is_exact: Array  # Whether they spell the example's text. A normalizer might change it at its edges.
    is_constant: bool = False  # Each example has all of `ids`, or none.
    is_answer: bool = False

    def every(self, first: int, step: int) -> "Column":
        own = slice(first, None, step)
        return self._replace(starts=self.starts[own], lengths=self.lengths[own], is_exact=self.is_exact[own])


def constant_column(ids: list[int], present: Array) -> Column:
    starts = np.zeros(len(present), np.int64)
    lengths = present * np.int64(len(ids))
    return Column(np.array(ids, np.uint32), starts, lengths, np.ones(len(present), bool), is_constant=True)


def join_columns(columns: list[Column], kept: Array, dtype: np.dtype, has_labels: bool) -> tuple[Ragged, Array | None]:
    """The ids of the `kept` examples and, if wanted, labels that train on the answers alone."""
    offsets = offsets_of(np.sum([column.lengths[kept] for column in columns], axis=0))
    ids = np.empty(offsets[-1], dtype)
    labels = np.full(offsets[-1], IGNORED, np.int32) if has_labels else None
    places = offsets[:-1].copy()
    for column in columns:
        parts = (read_only(column.ids), column.starts[kept], column.lengths[kept])
        _copy_parts(*parts, ids, places)
        if labels is not None and column.is_answer:
            _copy_parts(*parts, labels, places)
        places += column.lengths[kept]
    return Ragged(ids, offsets), labels


@kernel
def _copy_parts(source: Array, starts: Array, lengths: Array, target: Array, places: Array) -> None:
    """Like `copy_ranges`, but the target may be of another type."""
    for i in range(len(starts)):
        part = source[starts[i] : starts[i] + lengths[i]]
        place = target[places[i] : places[i] + lengths[i]]
        for j in range(len(part)):
            place[j] = part[j]
