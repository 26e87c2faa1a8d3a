"""Bytes and characters of UTF-8, for kernels."""

import numpy as np

from datakit.arrays.kernels import Array, kernel
from datakit.arrays.utf8 import CARRIAGE_RETURN

LAST_ASCII = 0x7F
LOWER_CASE_BIT = 0x20
# The least first byte of a character of each width.
TWO_BYTE_LEAD = 0xC0
THREE_BYTE_LEAD = 0xE0
FOUR_BYTE_LEAD = 0xF0

_CONTINUATION_BITS = 6
_CONTINUATION_MASK = 0x3F
_TAB = ord("\t")
_FILE_SEPARATOR = 0x1C  # Python counts the characters from here to the space as white space.
_SPACE = ord(" ")
_ZERO = ord("0")
_NINE = ord("9")
_LOWER_A = ord("a")
_LOWER_Z = ord("z")


@kernel
def is_between(byte: int, low: int, high: int) -> np.bool_:
    return np.uint8(byte - low) <= np.uint8(high - low)


@kernel
def is_ascii_letter(byte: int) -> np.bool_:
    return is_between(byte | LOWER_CASE_BIT, _LOWER_A, _LOWER_Z)


@kernel
def is_ascii_digit(byte: int) -> np.bool_:
    return is_between(byte, _ZERO, _NINE)


@kernel
def is_ascii_space(byte: int) -> np.bool_:
    return is_between(byte, _TAB, CARRIAGE_RETURN) | is_between(byte, _FILE_SEPARATOR, _SPACE)


@kernel
def decode(text: Array, start: int) -> tuple[int, int]:
    """The code point and the width of a character outside ASCII."""
    lead = text[start]
    width = 2 + (lead >= THREE_BYTE_LEAD) + (lead >= FOUR_BYTE_LEAD)
    point = np.int64(lead) & (LAST_ASCII >> width)
    for i in range(start + 1, start + width):
        point = point << _CONTINUATION_BITS | np.int64(text[i] & _CONTINUATION_MASK)
    return point, width
