"""What the filters measure in each document: its characters and lines, its digits, its repeats and its encoded data."""

from functools import cache
from typing import NamedTuple

import numpy as np

from datakit.arrays.kernels import Array, kernel
from datakit.arrays.ragged import Ragged
from datakit.arrays.utf8 import (
    CARRIAGE_RETURN,
    LAST_ASCII,
    LINE_FEED,
    THREE_BYTE_LEAD,
    TWO_BYTE_LEAD,
    decode,
    starts_character,
)

LOWER_CASE_BIT = 0x20
_TAB = ord("\t")
_FILE_SEPARATOR = 0x1C  # Python counts the characters from here to the space as white space.
_SPACE = ord(" ")
_ZERO = ord("0")
_NINE = ord("9")
_LOWER_A = ord("a")
_LOWER_Z = ord("z")
_AFTER_LAST_LETTER = 0x33480
_BLOCK_BYTES = 1 << 15

# For prose.
_CODE_SYMBOLS = b"{}[]<>=;_|"
_MOST_SYMBOLS_IN_PROSE = 0.025
_MOST_DIGITS_IN_PROSE = 0.25
_LONGEST_MEAN_WORD = 15

# For the set of lines that have been seen.
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_HASH_BASE = np.uint64(257)
_SLOT_SHIFT = np.uint64(32)
_FREE = np.uint64(0)
_ONE = np.uint64(1)

# For encoded data.
_SHORTEST_LINE = 56
_SHORTEST_SERIES = 8

_PLUS = ord("+")
_SLASH = ord("/")
_BACKSLASH = ord("\\")
_COLON = ord(":")
_F = ord("f")
_U = ord("u")
_X = ord("x")


class Statistics(NamedTuple):
    """One number for each document. Lengths are in characters. A line ends at LF, CRLF or CR, which it excludes."""

    characters: Array
    alphanumeric: Array
    lines: Array
    line_characters: Array
    visible: Array  # Characters that are not white space.

    @property
    def mean_line(self) -> Array:
        return self.line_characters / np.maximum(self.lines, 1)


def is_prose(text: bytes) -> bool:
    """Whether a text is sentences: it has few brackets and digits, and has spaces or a script that needs none."""
    counts = np.bincount(np.frombuffer(text, np.uint8), minlength=256)
    characters = len(text) - counts[LAST_ASCII + 1 : TWO_BYTE_LEAD].sum()
    symbols = counts[list(_CODE_SYMBOLS)].sum()
    digits = counts[_ZERO : _NINE + 1].sum()
    word_ends = counts[_SPACE] + counts[THREE_BYTE_LEAD:].sum()
    is_plain = symbols <= _MOST_SYMBOLS_IN_PROSE * characters and digits <= _MOST_DIGITS_IN_PROSE * characters
    return bool(is_plain and word_ends * _LONGEST_MEAN_WORD >= characters)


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
    """Fill `table[statistic, document]`, in the order of `Statistics`."""
    for document in range(len(offsets) - 1):
        text = data[offsets[document] : offsets[document + 1]]
        alphanumeric, visible, continuations, endings, pairs = _count_bytes(text)
        for start in range(len(text) if continuations else 0):
            if text[start] >= TWO_BYTE_LEAD:
                point, _ = decode(text, start)
                is_listed = point < len(is_space)
                alphanumeric += is_listed and is_alphanumeric[point]
                visible += not (is_listed and is_space[point])
        has_open_line = len(text) > 0 and not _ends_line(text[-1])
        table[0, document] = len(text) - continuations
        table[1, document] = alphanumeric
        table[2, document] = endings - pairs + has_open_line
        table[3, document] = len(text) - continuations - endings
        table[4, document] = visible


@kernel
def _count_bytes(text: Array) -> tuple[int, int, int, int, int]:
    """The alphanumeric and the visible ASCII characters, the later bytes of others, the CRs and LFs, and the CRLFs.

    The inner loops have no branch and count in 16 bits, so that they are vectorized.
    """
    totals = np.zeros(5, np.int64)
    for start in range(0, len(text), _BLOCK_BYTES):
        block = text[start : start + _BLOCK_BYTES]
        alphanumeric = visible = continuations = endings = pairs = np.uint16(0)
        for i in range(len(block)):
            byte = block[i]
            alphanumeric = np.uint16(alphanumeric + _is_alphanumeric(byte))
            visible = np.uint16(visible + ((byte <= LAST_ASCII) & ~is_ascii_space(byte)))
            continuations = np.uint16(continuations + is_between(byte, LAST_ASCII + 1, TWO_BYTE_LEAD - 1))
            endings = np.uint16(endings + _ends_line(byte))
        following = text[start + 1 : start + 1 + _BLOCK_BYTES]
        for i in range(len(following)):
            pairs = np.uint16(pairs + ((block[i] == CARRIAGE_RETURN) & (following[i] == LINE_FEED)))
        for place, count in enumerate((alphanumeric, visible, continuations, endings, pairs)):
            totals[place] += count
    return totals[0], totals[1], totals[2], totals[3], totals[4]


@kernel
def has_longer_line(texts: Ragged, limit: int) -> Array:
    """Whether each text has a line of more than `limit` characters.

    It looks `limit` bytes ahead, and goes back from there to the last line end. So it reads few bytes of most texts.
    """
    result = np.zeros(len(texts.offsets) - 1, np.bool_)
    for document in range(len(result)):
        text = texts.values[texts.offsets[document] : texts.offsets[document + 1]]
        start = 0
        while len(text) - start > limit and not result[document]:
            end = start + limit
            while end >= start and not _ends_line(text[end]):
                end -= 1
            if end < start:  # The line has that many bytes, and perhaps fewer characters.
                characters = 0
                end = start
                while end < len(text) and not _ends_line(text[end]):
                    characters += starts_character(text[end])
                    end += 1
                result[document] = characters > limit
            start = end + 1
    return result


@kernel
def count_digits(texts: Ragged) -> Array:
    data, offsets = texts
    counts = np.zeros(len(offsets) - 1, np.int64)
    for document in range(len(counts)):
        text = data[offsets[document] : offsets[document + 1]]
        count = np.int32(0)
        for i in range(len(text)):
            count = np.int32(count + is_ascii_digit(text[i]))
        counts[document] = count
    return counts


@kernel
def repeats_more_than(share: float, texts: Ragged, lines: Array) -> Array:
    """Whether more than this share of each text is in lines that it has had before. `lines` counts each text's lines.

    The share is of bytes, without indentation and line ends, so that lines such as `}` weigh little.
    """
    data, offsets = texts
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
            while at < size and not _ends_line(text[at]):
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


@kernel
def encoded_bytes(texts: Ragged, wanted: Array) -> Array:
    """How many bytes are encoded data, for each text under the mask `wanted`. A regular expression is too slow.

    The text is read as *words*: runs of base64's characters that start with a letter or a digit. Two things count:

    1. A word as long as a line of base64 or of bare hex. A line of slashes is none.
    2. A series of hex items with what lies between them. An item is `0x1F`, `\\x1f`, `\\u001f` or a dump's `1f`.
    """
    data, offsets = texts
    counts = np.zeros(len(wanted), np.int64)
    for document in range(len(wanted)):
        if wanted[document]:
            counts[document] = _count_encoded(data[offsets[document] : offsets[document + 1]])
    return counts


@kernel
def _count_encoded(text: Array) -> int:
    encoded = 0
    items = 0
    counted_to = 0  # The series is counted up to here.
    at = 0
    while at < len(text):
        if not _is_alphanumeric(text[at]):
            at += 1
            continue
        start = at
        slashes = 0
        while at < len(text) and (_is_alphanumeric(text[at]) | (text[at] == _PLUS) | (text[at] == _SLASH)):
            slashes += text[at] == _SLASH
            at += 1
        if at - start - slashes >= _SHORTEST_LINE:
            encoded += at - start
            items = 0
        elif _is_hex_item(text, start, at):
            if items == 0:
                counted_to = start
            items += 1
            if items >= _SHORTEST_SERIES:
                encoded += at - counted_to
                counted_to = at
        else:
            items = 0
    return encoded


@kernel
def _is_hex_item(text: Array, start: int, stop: int) -> bool:
    if stop - start == 2:
        is_in_dump = stop < len(text) and (text[stop] == _SPACE or text[stop] == _COLON)
        return bool(is_in_dump and _is_hex(text[start]) and _is_hex(text[start + 1]))
    if stop - start < 3 or not _is_hex(text[start + 2]):
        return False
    letter = text[start] | LOWER_CASE_BIT
    is_escape = start > 0 and text[start - 1] == _BACKSLASH and letter in (_X, _U)
    return bool(is_escape or (text[start] == _ZERO and text[start + 1] | LOWER_CASE_BIT == _X))


@kernel
def _ends_line(byte: int) -> np.bool_:
    return np.bool_((byte == LINE_FEED) | (byte == CARRIAGE_RETURN))


@kernel
def _is_alphanumeric(byte: int) -> np.bool_:
    return is_ascii_letter(byte) | is_ascii_digit(byte)


@kernel
def _is_hex(byte: int) -> np.bool_:
    return is_ascii_digit(byte) | is_between(byte | LOWER_CASE_BIT, _LOWER_A, _F)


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
