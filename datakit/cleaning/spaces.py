"""Text without its white space: the form in which exact copies and benchmark strings are compared.

The text is taken 8 bytes at a time, as one number, which is over twice as fast as a loop over its bytes:

1. A bit for each byte says whether it stays. These 8 bits choose a row of a table.
2. Each byte that stays moves down by the number of spaces before it, in three moves: of 1, 2 and 4 bytes.
3. All 8 bytes are written, and the next 8 overwrite those that were not needed.

The rare spaces outside ASCII are removed afterwards.
"""

from functools import cache

import numpy as np

from datakit.arrays.kernels import Array, kernel
from datakit.arrays.ragged import Ragged, read_only
from datakit.arrays.utf8 import LAST_ASCII
from datakit.filters.statistics import is_ascii_space

_WORD_BYTES = 8
_BLOCK_BYTES = 4096
_MOVES = 3
_STAYING = _MOVES  # The table's columns: the bytes of each move, those that stay, and how many these are.
_COUNT = _MOVES + 1
# Multiplying by this gathers the lowest bit of each byte in the top byte.
_GATHER_BITS = np.uint64(0x0102040810204080)
_TOP_BYTE = np.uint64(56)

_LAST_SPACE = 0x3000
# The UTF-8 of each space outside ASCII, as a number. They ascend.
_WIDE_SPACES = np.array(
    [int.from_bytes(chr(point).encode()) for point in range(LAST_ASCII + 1, _LAST_SPACE + 1) if chr(point).isspace()]
)
# The bytes with which those spaces start.
_TWO_BYTE_LEAD = 0xC2
_FIRST_THREE_BYTE_LEAD = 0xE1
_LAST_THREE_BYTE_LEAD = 0xE3


def squeeze(texts: Ragged) -> Ragged:
    """Each text as `"".join(text.split())`."""
    values = np.empty(len(texts.values) + _WORD_BYTES, np.uint8)
    word_at_each_byte: Array = np.ndarray(len(texts.values) + 1, np.uint64, values, strides=(1,))
    offsets = np.zeros(texts.size + 1, np.int64)
    _squeeze(texts.values, texts.offsets, _moves(), _WIDE_SPACES, values, word_at_each_byte, offsets)
    return Ragged(read_only(values[: offsets[-1]]), offsets)


@cache
def _moves() -> Array:
    table = [[0] * (_COUNT + 1) for _ in range(1 << _WORD_BYTES)]
    for pattern, row in enumerate(table):
        staying = [place for place in range(_WORD_BYTES) if pattern >> place & 1]
        row[_COUNT] = len(staying)
        for target, place in enumerate(staying):
            row[_STAYING] |= 0xFF << 8 * place
            for move in range(_MOVES):
                if (place - target) >> move & 1:
                    row[move] |= 0xFF << 8 * place
                    place -= 1 << move
    return np.array(table, np.uint64)


@kernel
def _squeeze(
    data: Array, offsets: Array, moves: Array, wide: Array, out: Array, out_words: Array, out_offsets: Array
) -> None:
    stays = np.empty(_BLOCK_BYTES, np.uint8)
    for document in range(len(offsets) - 1):
        text = data[offsets[document] : offsets[document + 1]]
        start = out_offsets[document]
        end = np.uint64(start)
        whole_words = text[: len(text) // _WORD_BYTES * _WORD_BYTES]
        for first in range(0, len(whole_words), _BLOCK_BYTES):
            end = _squeeze_block(whole_words[first : first + _BLOCK_BYTES], stays, moves, out_words, end)
        for byte in text[len(whole_words) :]:
            out[end] = byte
            end += np.uint64(not is_ascii_space(byte))
        kept = out[start : np.int64(end)]
        length = np.int64(len(kept)) if _is_ascii(kept) else _remove_wide_spaces(kept, wide)
        out_offsets[document + 1] = start + length


@kernel
def _squeeze_block(block: Array, stays: Array, moves: Array, out_words: Array, end: np.uint64) -> np.uint64:
    """Write from `end` on, and return the new end."""
    for i in range(len(block)):
        stays[i] = ~is_ascii_space(block[i])
    words = block.view(np.uint64)
    stays_by_word = stays.view(np.uint64)
    for i in range(len(words)):
        pattern = stays_by_word[i] * _GATHER_BITS >> _TOP_BYTE
        word = words[i] & moves[pattern, _STAYING]
        for move in range(_MOVES):
            moving = word & moves[pattern, move]
            word = (word ^ moving) | moving >> np.uint64(8 << move)
        out_words[end] = word
        end += moves[pattern, _COUNT]
    return end


@kernel
def _is_ascii(text: Array) -> np.bool_:
    all_bits = np.uint8(0)
    for i in range(len(text)):
        all_bits = np.uint8(all_bits | text[i])
    return all_bits <= LAST_ASCII


@kernel
def _remove_wide_spaces(text: Array, wide: Array) -> np.int64:
    """Close the gaps in place, and return the new length."""
    i = 0
    size = 0
    while i < len(text):
        byte = text[i]
        if byte == _TWO_BYTE_LEAD or _FIRST_THREE_BYTE_LEAD <= byte <= _LAST_THREE_BYTE_LEAD:
            width = 2 if byte == _TWO_BYTE_LEAD else 3
            character = 0
            for j in range(width):
                character = character << 8 | text[i + j]
            if character <= wide[-1] and character in wide:
                i += width
                continue
        text[size] = byte
        i += 1
        size += 1
    return np.int64(size)
