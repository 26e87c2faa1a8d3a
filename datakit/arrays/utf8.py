"""What the kernels need to know of UTF-8."""

from typing import Any

import numpy as np

from datakit.arrays.kernels import Array, kernel

LINE_FEED = ord("\n")
CARRIAGE_RETURN = ord("\r")
LAST_ASCII = 0x7F
FIRST_NON_ASCII = 0x80
# The lowest first byte of a character of two, three and four bytes.
TWO_BYTE_LEAD = 0xC0
THREE_BYTE_LEAD = 0xE0
FOUR_BYTE_LEAD = 0xF0
LONGEST_CHARACTER = 4  # In bytes, and so also in tokens.

_CONTINUATION_BITS = 6
_CONTINUATION_MASK = 0x3F


@kernel
def starts_character(byte: Any) -> Any:
    """Whether this is not one of a character's later bytes. It also takes an array."""
    return byte & 0xC0 != 0x80


@kernel
def decode(text: Array, start: int) -> tuple[int, int]:
    """The code point of the character that starts here, and its length in bytes."""
    lead = text[start]
    if lead < TWO_BYTE_LEAD:
        return int(np.int64(lead)), 1
    width = 2 + (lead >= THREE_BYTE_LEAD) + (lead >= FOUR_BYTE_LEAD)
    point = np.int64(lead) & (LAST_ASCII >> width)
    for i in range(start + 1, start + width):
        point = point << _CONTINUATION_BITS | np.int64(text[i] & _CONTINUATION_MASK)
    return point, width
