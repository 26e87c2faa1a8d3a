"""What the filters measure in each document."""

from functools import cache
from typing import NamedTuple

import numpy as np

from datakit.arrays.kernels import Array, kernel
from datakit.arrays.ragged import Ragged
from datakit.arrays.utf8 import CARRIAGE_RETURN, LINE_FEED
from datakit.filters.characters import (
    LAST_ASCII,
    TWO_BYTE_LEAD,
    decode,
    is_ascii_digit,
    is_ascii_letter,
    is_ascii_space,
    is_between,
)

_AFTER_LAST_LETTER = 0x33480


class Statistics(NamedTuple):
    """One number for each document. Lengths are in characters. A line ends at LF, CRLF or CR, which it excludes."""

    characters: Array
    alphanumeric: Array
    lines: Array
    line_characters: Array
    longest_line: Array
    visible: Array  # Characters that are not white space.

    @property
    def mean_line(self) -> Array:
        return self.line_characters / np.maximum(self.lines, 1)

    def share(self, count: Array) -> Array:
        """A count of characters, as a share of each document."""
        return count / np.maximum(self.characters, 1)


def measure(texts: Ragged) -> Statistics:
    table = np.zeros((len(Statistics._fields), texts.size), np.int64)
    _measure(texts.values, texts.offsets, *_character_classes(), table)
    return Statistics(*table)


@cache
def _character_classes() -> tuple[Array, Array]:
    """For each code point up to the last letter: whether it is alphanumeric, and whether it is white space."""
    characters = np.arange(_AFTER_LAST_LETTER, dtype=np.uint32).view("U1")
    return np.strings.isalnum(characters), np.strings.isspace(characters)


@kernel
def _measure(data: Array, offsets: Array, is_alphanumeric: Array, is_space: Array, table: Array) -> None:
    """Fill `table[statistic, document]`, in the order of `Statistics`.

    One pass counts the ASCII characters of each class. Another stops only at line ends and at other characters.
    """
    for document in range(len(offsets) - 1):
        text = data[offsets[document] : offsets[document + 1]]
        alphanumeric, visible, continuations, endings = _count_bytes(text)
        lines = 0
        longest = 0
        line_start = 0
        for i in range(len(text)):
            byte = text[i]
            if is_between(byte, CARRIAGE_RETURN + 1, LAST_ASCII):
                continue
            if byte == LINE_FEED or byte == CARRIAGE_RETURN:  # noqa: SIM109
                ends_crlf = byte == LINE_FEED and i > 0 and text[i - 1] == CARRIAGE_RETURN
                lines += not ends_crlf
                longest = max(longest, i - line_start)
                line_start = i + 1
            elif byte >= TWO_BYTE_LEAD:
                point, width = decode(text, i)
                is_listed = point < len(is_space)
                alphanumeric += is_listed and is_alphanumeric[point]
                visible += not (is_listed and is_space[point])
                line_start += width - 1  # So that `i - line_start` counts characters.
        has_open_line = line_start < len(text)
        table[0, document] = len(text) - continuations
        table[1, document] = alphanumeric
        table[2, document] = lines + has_open_line
        table[3, document] = len(text) - continuations - endings
        table[4, document] = max(longest, len(text) - line_start)
        table[5, document] = visible


@kernel
def _count_bytes(text: Array) -> tuple[int, int, int, int]:
    """The alphanumeric and the visible ASCII characters, the bytes that continue a character, and the CRs and LFs.

    The loop has no branch and counts in 32 bits, so that it is vectorized.
    """
    alphanumeric = np.int32(0)
    visible = np.int32(0)
    continuations = np.int32(0)
    endings = np.int32(0)
    for i in range(len(text)):
        byte = text[i]
        alphanumeric = np.int32(alphanumeric + (is_ascii_letter(byte) | is_ascii_digit(byte)))
        visible = np.int32(visible + ((byte <= LAST_ASCII) & ~is_ascii_space(byte)))
        continuations = np.int32(continuations + is_between(byte, LAST_ASCII + 1, TWO_BYTE_LEAD - 1))
        endings = np.int32(endings + ((byte == LINE_FEED) | (byte == CARRIAGE_RETURN)))
    return int(alphanumeric), int(visible), int(continuations), int(endings)
