"""Splitting documents into pieces that fit one row, and drawing for each whether and how it is infilled."""

import math
from typing import NamedTuple

import numpy as np

from datakit.arrays.kernels import Array, kernel
from datakit.arrays.randomness import draw, uniform
from datakit.arrays.utf8 import starts_character
from datakit.examples.settings import CHAR, TOKEN
from datakit.tokenization.tokens import Tokens

PIECE = np.dtype(
    [
        ("document", np.int64),
        ("number", np.int64),  # 0, 1, 2... within the document.
        ("first", np.int64),  # Its tokens are ids[first:stop] of the batch,
        ("stop", np.int64),
        ("start", np.int64),  # and its text is data[start:end].
        ("end", np.int64),
        ("key", np.uint64),  # For all its random choices.
        ("spans", np.int64),  # 0 for a plain piece.
        ("order", np.int64),  # Which of the format's orders.
        ("mode", np.int64),  # CHAR, TOKEN, LINE or SYNTAX.
        ("room", np.int64),  # How many tokens of text it may have once it is cut.
    ]
)

# A cut inside a word costs tokens. This many are kept free for each span; cuts that cost more are drawn again.
SPAN_MARGIN = 2
# A piece ends at a safe boundary if its last so many tokens have one. Its ids are then those of its text alone.
_BOUNDARY_SEARCH = 32

# Each random choice about a piece has its own counter under the piece's key, so that none disturbs another.
_INFILL_COUNTER, _SPAN_COUNT_COUNTER, _ORDER_COUNTER, _MODE_COUNTER = np.arange(4)
FIRST_CUTS_COUNTER = 16  # Each attempt at the cuts takes the next one.
SYNTAX_COUNTERS = 1 << 32  # Each attempt at syntax spans takes so many, after as many for the choices above.

PSM, SPM = range(2)  # Places in `Format.orders`.


class SplitRules(NamedTuple):
    room: int  # The row's length, less BOS.
    rate: float
    spm_rate: float
    sentinels: Array  # [order, spans]: how many sentinels an infilled piece has, with end-of-text.
    mode_shares: Array
    prefer_boundaries: bool = True
    shortest_tail: int = 1  # The fewest tokens of text in a document's last piece. With 0 it may be end-of-text alone.


def split_documents(tokens: Tokens, keys: Array, wanted: Array, rules: SplitRules) -> tuple[Array, Array]:
    """The pieces of the `wanted` documents, and the documents that have no place to cut within a whole row."""
    likely_enough = tokens.ids.size + 2 * len(tokens.ids.values) // rules.room
    pieces = np.empty(likely_enough, PIECE)
    unsplittable = np.zeros(tokens.ids.size, bool)
    count = _split(tokens, keys, wanted, rules, pieces, unsplittable)
    if count > len(pieces):
        pieces = np.empty(count, PIECE)
        _split(tokens, keys, wanted, rules, pieces, unsplittable)
    return pieces[:count], np.flatnonzero(unsplittable)


@kernel
def _split(tokens: Tokens, keys: Array, wanted: Array, rules: SplitRules, pieces: Array, unsplittable: Array) -> int:
    """Count the pieces, and write as many as fit in `pieces`. From each document's start:

    1. Draw whether the next piece is infilled. If so, draw its number of spans, its mode and its order, and end it
       where that leaves room for its sentinels.
    2. If it is not infilled, or has no place to end in that room, it is plain and may fill the row.
    3. If it has no place to end even then, the document is `unsplittable`, and its earlier pieces are removed.
    """
    data = tokens.texts.values
    starts = tokens.starts
    boundaries = tokens.boundaries
    count = 0
    for document in range(len(keys)):
        first = tokens.ids.offsets[document]
        last = tokens.ids.offsets[document + 1]
        text_end = tokens.texts.offsets[document + 1]
        number = 0
        needs_piece = wanted[document]
        while needs_piece:
            key = draw(keys[document], np.uint64(number))
            spans, order, mode = draw_infill(key, rules)
            stop = first
            if spans:
                margin = 0 if mode == TOKEN else SPAN_MARGIN * spans
                limit = first + rules.room - rules.sentinels[order, spans] - margin
                stop = last
                if last > limit:
                    stop = find_end(data, starts, boundaries, first, limit, rules.prefer_boundaries)
            if stop == first:
                spans = 0
                stop = _plain_end(data, starts, boundaries, rules, first, last)
            if stop == first < last:
                unsplittable[document] = True
                count -= number
                break

            if count < len(pieces):
                piece = pieces[count]
                piece.document = document
                piece.number = number
                piece.first = first
                piece.stop = stop
                piece.start = starts[first] if first < last else text_end
                piece.end = starts[stop] if stop < last else text_end
                piece.key = key
                piece.spans = spans
                piece.order = order
                piece.mode = mode
                piece.room = rules.room - rules.sentinels[order, spans]
            # A plain piece that ends the document and fills its row leaves end-of-text to one more piece.
            needs_piece = stop < last or (spans == 0 and stop - first == rules.room)
            first = stop
            number += 1
            count += 1
    return count


@kernel
def _plain_end(data: Array, starts: Array, boundaries: Array, rules: SplitRules, first: int, last: int) -> int:
    """Where a plain piece from `first` ends, in a document that ends at `last`. It is `first` if it cannot end."""
    if last - first < rules.room:  # The rest fits, with end-of-text.
        return last
    limit = min(first + rules.room, last - rules.shortest_tail)
    if limit == last:
        return last
    stop = find_end(data, starts, boundaries, first, limit, rules.prefer_boundaries)
    if stop == first and last - first == rules.room:  # No tail can be cut off, but the rest fits without end-of-text.
        return last
    return stop


@kernel
def find_end(data: Array, starts: Array, boundaries: Array, first: int, limit: int, prefer_boundaries: bool) -> int:
    """The token before which a piece from `first` ends, at most `limit`. It is `first` if there is no place to cut."""
    if prefer_boundaries:
        halfway = (first + limit) // 2
        for stop in range(limit, max(limit - _BOUNDARY_SEARCH, halfway), -1):
            if at_boundary(data, starts, boundaries, stop):
                return stop
    for stop in range(limit, first, -1):
        if can_cut(data, starts, stop):
            return stop
    return first


@kernel
def can_cut(data: Array, starts: Array, token: int) -> bool:
    """Whether a token, not its document's first, starts a new character."""
    start = starts[token]
    return starts[token - 1] < start < len(data) and starts_character(data[start])


@kernel
def at_boundary(data: Array, starts: Array, boundaries: Array, token: int) -> bool:
    """Whether a token, not its document's first, starts at a safe boundary (see `Tokens`)."""
    start = starts[token]
    return starts[token - 1] < start < len(data) and boundaries[data[start - 1], data[start]]


@kernel
def draw_infill(key: np.uint64, rules: SplitRules) -> tuple[int, int, int]:
    """A piece's number of spans, its order and its span mode. A plain piece has no spans."""
    if uniform(key, _INFILL_COUNTER) >= rules.rate:
        return 0, PSM, CHAR
    orders, span_counts = rules.sentinels.shape
    order = SPM if orders > 1 and uniform(key, _ORDER_COUNTER) < rules.spm_rate else PSM

    # The spans are Poisson(1) + 1. Each count's probability is subtracted from a uniform number, while that lasts.
    left = uniform(key, _SPAN_COUNT_COUNTER)
    spans = 1
    chance = math.exp(-1)
    while spans < span_counts - 1 and left >= chance:
        left -= chance
        chance /= spans
        spans += 1

    # The same for the mode. One with a share of 0 is never drawn, however the sum is rounded.
    left = uniform(key, _MODE_COUNTER)
    mode = CHAR
    for candidate, share in enumerate(rules.mode_shares):
        if share > 0 and left >= 0:
            left -= share
            mode = candidate
    return spans, order, mode
