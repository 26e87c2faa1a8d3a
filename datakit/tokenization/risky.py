"""The characters that gigatoken must not see, and where a batch has them.

Its Unicode tables are newer than the reference's, so it splits and normalizes some recent characters differently.
"""

import unicodedata
from functools import cache

import numpy as np

from datakit.arrays.kernels import Array, kernel
from datakit.arrays.ragged import Ragged
from datakit.arrays.utf8 import FIRST_NON_ASCII
from datakit.tokenization.anatomy import is_byte_level, missing_bytes
from datakit.tokenization.guard import SEPARATOR, splits_digits
from datakit.tokenization.tokenizer import Json

_ABOVE_BMP = 0x10000  # In a table of characters, this entry stands for all from here on.

# The least first byte of a character with so many bytes, in UTF-8.
_TWO_BYTES = 0xC0
_THREE_BYTES = 0xE0
_FOUR_BYTES = 0xF0
_NEVER_USED = (0xC0, 0xC1)

_BLOCK_BYTES = 256
_LIKELY_STRETCHES = 64


def risky_characters(spec: Json) -> Array:
    """For each code point, whether it goes to the reference."""
    points = np.arange(_ABOVE_BMP + 1, dtype=np.uint32)
    if not is_byte_level(spec):
        return points == ord(SEPARATOR)
    risky = _recent_characters().copy()
    if splits_digits(spec):  # gigatoken is told of the ASCII digits only.
        for point in np.flatnonzero(np.strings.isnumeric(points.view("U1"))):
            # Letters with a numeric value, such as 三, are no digits to the reference either.
            risky[point] |= point >= FIRST_NON_ASCII and unicodedata.category(chr(point)).startswith("N")
    for byte in missing_bytes(spec):
        if byte < FIRST_NON_ASCII:
            risky[byte] = True
        elif byte < _FOUR_BYTES and byte not in _NEVER_USED:
            risky[FIRST_NON_ASCII:] = True
    return risky


@cache
def _recent_characters() -> Array:
    """All that Unicode 3.2 lacked. Each Python has that version's table, and both engines' tables are later ones."""
    categories = map(unicodedata.ucd_3_2_0.category, map(chr, range(_ABOVE_BMP)))
    is_unassigned = np.fromiter(map("Cn".__eq__, categories), bool, _ABOVE_BMP)
    return np.append(is_unassigned, True)


def risky_stretches(texts: Ragged, risky: Array, walls: Array) -> Array:
    """The start and end of each stretch from wall to wall that holds a risky character."""
    found = np.empty((_LIKELY_STRETCHES, 2), np.int64)
    count = _find_stretches(*texts, risky, walls, found)
    if count > len(found):
        found = np.empty((count, 2), np.int64)
        _find_stretches(*texts, risky, walls, found)
    return found[:count]


@kernel
def _find_stretches(data: Array, offsets: Array, risky: Array, walls: Array, found: Array) -> int:
    """Count the stretches, and list as many as fit in `found`.

    1. Skip each block that is plain ASCII text.
    2. In any other, look up each character.
    3. Widen a risky one to the nearest walls, or to its text's edges.
    """
    count = 0
    text = 0
    at = 0
    while at < len(data):
        block_end = min(at + _BLOCK_BYTES, len(data))
        if _is_plain(data[at:block_end]):
            at = block_end
        while at < block_end:
            start = at
            point, width = _character(data, start)
            at += width
            if not risky[point]:
                continue
            while offsets[text + 1] <= start:
                text += 1
            while start > offsets[text] and not walls[data[start - 1], data[start]]:
                start -= 1
            while at < offsets[text + 1] and not walls[data[at - 1], data[at]]:
                at += 1
            if count < len(found):
                found[count, 0] = start
                found[count, 1] = at
            count += 1
    return count


@kernel
def _is_plain(block: Array) -> bool:
    """Whether all bytes are ASCII, and none a control character but white space. No branch, so it is vectorized."""
    unusual = np.uint8(0)
    for i in range(len(block)):
        not_printable = np.uint8(block[i] - ord(" ")) > ord("~") - ord(" ")
        not_space = np.uint8(block[i] - ord("\t")) > ord("\r") - ord("\t")
        unusual = np.uint8(unusual | (np.uint8(not_printable) & np.uint8(not_space)))  # `|=` would widen it.
    return unusual == 0


@kernel
def _character(data: Array, at: int) -> tuple[int, int]:
    """The table entry of the character that starts here, and its length in bytes."""
    first = int(np.int64(data[at]))
    if first >= _FOUR_BYTES:
        return _ABOVE_BMP, 4
    if first >= _THREE_BYTES:
        return (first & 0x0F) << 12 | (data[at + 1] & 0x3F) << 6 | data[at + 2] & 0x3F, 3
    if first >= _TWO_BYTES:
        return (first & 0x1F) << 6 | data[at + 1] & 0x3F, 2
    return first, 1
