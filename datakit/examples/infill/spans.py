"""Choosing the spans of a piece: the parts of its text that become middles.

Spans are never empty, never touch each other, and never start or end inside a character.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from datakit.arrays.kernels import Array, kernel
from datakit.arrays.randomness import draw, uniform
from datakit.arrays.utf8 import CARRIAGE_RETURN, LINE_FEED, starts_character
from datakit.examples.formats import MAX_SPANS
from datakit.examples.pieces import FIRST_CUTS_COUNTER, can_cut
from datakit.examples.settings import LINE, TOKEN
from datakit.tokenization.tokens import Tokens

# Takes the batch, some of its pieces and the number of the attempt. Gives their cuts, as `choose_spans` does.
ChooseSpans = Callable[[Tokens, Array, int], Array]

NO_CUT = -1

_TRIES = 24  # For each cut. A short piece may not have room for all its spans, and then gets fewer.
_MOST_LINES = 8
_REST_OF_LINE_SHARE = 0.5

# The random choices of one try, as counters under its key.
_PLACE_COUNTER, _REST_OF_LINE_COUNTER, _LINE_COUNT_COUNTER = range(3)
_COUNTERS_PER_TRY = 3


def choose_spans(tokens: Tokens, pieces: Array, attempt: int) -> Array:
    """For each piece, a row of its cuts: the starts and ends of its spans as sorted byte offsets, then `NO_CUT`."""
    cuts = np.full((len(pieces), 2 * MAX_SPANS + 1), NO_CUT, np.int64)
    _choose(tokens.texts.values, tokens.starts, pieces, lowest_cuts(tokens, pieces), attempt, cuts)
    return cuts


def lowest_cuts(tokens: Tokens, pieces: Array) -> Array:
    """Each piece's first place for a cut. If the tokenizer adds a leading space, a prefix is never empty."""
    keeps_first = tokens.leading_space & (pieces["number"] == 0)
    return pieces["start"] + keeps_first


@kernel
def _choose(data: Array, starts: Array, pieces: Array, lowest: Array, attempt: int, cuts: Array) -> None:
    """Fill each piece's row of `cuts`. Until it has two for each span, or is out of tries:

    1. Draw a place: between two tokens in token mode, else between two characters.
    2. In line mode, widen it to a span, which gives two cuts. In the other modes it is one cut.
    3. Insert them in order, unless they touch an earlier cut.

    A cut that is left without a partner is removed.
    """
    for i in range(len(pieces)):
        piece = pieces[i]
        row = cuts[i]
        key = draw(piece.key, np.uint64(FIRST_CUTS_COUNTER + attempt))
        count = 0
        for turn in range(2 * _TRIES * piece.spans):
            counter = _COUNTERS_PER_TRY * turn
            begin = _draw_place(data, starts, piece, uniform(key, counter + _PLACE_COUNTER))
            if begin == NO_CUT:
                continue
            end = begin
            if piece.mode == LINE:
                begin, end = _draw_line_span(data, piece, begin, key, counter)
                if begin == end:
                    continue
            if begin < lowest[i]:
                continue
            count = _insert(row, count, begin, end)
            if count == 2 * piece.spans:
                break
        if count % 2:
            row[count - 1] = NO_CUT


@kernel
def _draw_place(data: Array, starts: Array, piece: Any, chance: float) -> int:
    """A place in the piece, its edges included. One inside a character gives `NO_CUT`, so all others stay as likely."""
    if piece.mode == TOKEN:
        token = piece.first + int(chance * (piece.stop - piece.first + 1))
        if token == piece.stop:
            return piece.end
        if token == piece.first or can_cut(data, starts, token):
            return starts[token]
        return NO_CUT
    place = piece.start + int(chance * (piece.end - piece.start + 1))
    if place == piece.end or starts_character(data[place]):
        return place
    return NO_CUT


@kernel
def _draw_line_span(data: Array, piece: Any, cursor: int, key: np.uint64, counter: int) -> tuple[int, int]:
    """The rest of the cursor's line without its ending, or whole lines with theirs. It may be empty."""
    if uniform(key, counter + _REST_OF_LINE_COUNTER) < _REST_OF_LINE_SHARE:
        return cursor, line_end(data[: piece.end], cursor)
    lines = 1 + int(_MOST_LINES * uniform(key, counter + _LINE_COUNT_COUNTER) ** 2)  # The square favors few lines.
    return lines_before(data, cursor, piece.start, 1), lines_after(data, cursor, piece.end, lines)


@kernel
def lines_before(text: Array, at: int, limit: int, lines: int) -> int:
    """The start of so many lines, of which the one that holds `at` is the last. It is at least `limit`."""
    while at > limit:
        lines -= text[at - 1] == LINE_FEED
        if lines == 0:
            break
        at -= 1
    return at


@kernel
def lines_after(text: Array, at: int, limit: int, lines: int) -> int:
    """The end of so many whole lines, of which the one that holds `at` is the first. It is at most `limit`."""
    while at < limit and lines:
        lines -= text[at] == LINE_FEED
        at += 1
    return at


@kernel
def line_end(text: Array, at: int) -> int:
    """The end of the line that holds `at`, before its LF or CRLF."""
    start = at
    while at < len(text) and text[at] != LINE_FEED:
        at += 1
    return at - 1 if start < at < len(text) and text[at - 1] == CARRIAGE_RETURN else at


@kernel
def _insert(row: Array, count: int, begin: int, end: int) -> int:
    """Add a span, or one cut if `begin == end`, to the `count` sorted cuts in `row`. Returns their new count."""
    added = 1 if begin == end else 2
    place = 0
    while place < count and row[place] < begin:
        place += 1
    touches_next = place < count and row[place] <= end
    is_inside_span = added == 2 and place % 2 == 1
    if touches_next or is_inside_span:
        return count
    for later in range(count - 1, place - 1, -1):
        row[later + added] = row[later]
    row[place] = begin
    row[place + added - 1] = end
    return count + added
