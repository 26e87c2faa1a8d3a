"""Moving the items of ragged arrays."""

import numpy as np

from datakit.arrays.kernels import Array, kernel
from datakit.arrays.ragged import Ragged, offsets_of, read_only


def copy_ranges(source: Array, starts: Array, lengths: Array, target: Array, places: Array) -> None:
    """For each i, copy `lengths[i]` values from `source[starts[i]:]` to `target[places[i]:]`."""
    width = np.int64(source.itemsize)  # As bytes, one compiled kernel serves every type.
    source_bytes = read_only(source.view(np.uint8))
    _copy_bytes(source_bytes, starts * width, lengths * width, target.view(np.uint8), places * width)


@kernel
def _copy_bytes(source: Array, starts: Array, lengths: Array, target: Array, places: Array) -> None:
    for i in range(len(starts)):
        item = source[starts[i] : starts[i] + lengths[i]]
        place = target[places[i] : places[i] + lengths[i]]
        for j in range(len(item)):  # numba vectorizes this loop, but not an assignment to a slice.
            place[j] = item[j]


def take_ranges(values: Array, starts: Array, lengths: Array) -> Ragged:
    offsets = offsets_of(lengths)
    taken = np.empty(offsets[-1], values.dtype)
    copy_ranges(values, starts, lengths, taken, offsets[:-1])
    return Ragged(taken if values.flags.writeable else read_only(taken), offsets)


def take(ragged: Ragged, indices: Array) -> Ragged:
    starts = ragged.offsets[:-1][indices]
    return take_ranges(ragged.values, starts, ragged.offsets[1:][indices] - starts)


def concatenate(parts: list[Ragged]) -> Ragged:
    if len(parts) == 1:
        return parts[0]
    values = np.concatenate([part.values for part in parts])
    lengths = np.concatenate([part.lengths for part in parts])
    return Ragged(values, offsets_of(lengths))
