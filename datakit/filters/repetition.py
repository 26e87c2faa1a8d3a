"""What `--filters strict` measures beside the usual statistics: digits and repeated lines."""

import numpy as np

from datakit.arrays.kernels import Array, kernel
from datakit.arrays.ragged import Ragged
from datakit.arrays.utf8 import CARRIAGE_RETURN, LINE_FEED
from datakit.filters.characters import is_ascii_digit, is_ascii_space

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_HASH_BASE = np.uint64(257)
_SLOT_SHIFT = np.uint64(32)
_FREE = np.uint64(0)
_ONE = np.uint64(1)


def count_digits(texts: Ragged) -> Array:
    return _count_digits(texts.values, texts.offsets)


def repeats_more_than(share: float, texts: Ragged, lines: Array) -> Array:
    """Whether more than this share of each text is in lines that it has had before. `lines` counts each text's lines.

    The share is of bytes, without indentation and line ends, so that lines such as `}` weigh little.
    """
    return _repeats_more_than(share, texts.values, texts.offsets, lines)


@kernel
def _count_digits(data: Array, offsets: Array) -> Array:
    counts = np.zeros(len(offsets) - 1, np.int64)
    for document in range(len(counts)):
        text = data[offsets[document] : offsets[document + 1]]
        count = np.int32(0)
        for i in range(len(text)):
            count = np.int32(count + is_ascii_digit(text[i]))
        counts[document] = count
    return counts


@kernel
def _repeats_more_than(share: float, data: Array, offsets: Array, lines: Array) -> Array:
    result = np.zeros(len(lines), np.bool_)
    for document in range(len(lines)):
        text = data[offsets[document] : offsets[document + 1]]
        slots = 2
        while slots < 2 * lines[document]:
            slots *= 2
        seen = np.zeros(slots, np.uint64)
        new_bytes = 0
        repeated_bytes = 0
        enough_new_bytes = (1 - share) * len(text)  # Most texts are cleared by their first lines.
        size = np.uint64(len(text))  # Unsigned positions spare numba's check for negative ones.
        at = np.uint64(0)
        while at < size and new_bytes <= enough_new_bytes:
            if is_ascii_space(text[at]):
                at += _ONE
                continue
            start = at
            line_hash = np.uint64(0)
            while at < size and text[at] != LINE_FEED and text[at] != CARRIAGE_RETURN:
                line_hash = line_hash * _HASH_BASE + np.uint64(text[at])
                at += _ONE
            if _add(seen, line_hash):
                new_bytes += int(np.int64(at - start))
            else:
                repeated_bytes += int(np.int64(at - start))
        result[document] = repeated_bytes > share * (new_bytes + repeated_bytes)
    return result


@kernel
def _add(seen: Array, line_hash: np.uint64) -> bool:
    """Put a hash into a set that is never full, and say whether it is new."""
    key = (line_hash << _ONE | _ONE) * _HASH_MULTIPLIER  # Odd, and so not _FREE.
    last_slot = np.uint64(len(seen) - 1)
    slot = (key >> _SLOT_SHIFT) & last_slot
    while seen[slot] != _FREE:
        if seen[slot] == key:
            return False
        slot = (slot + _ONE) & last_slot
    seen[slot] = key
    return True
