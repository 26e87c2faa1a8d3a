"""Splitting documents into pieces that fit one row, with room left for the sentinels of those to be infilled."""

from typing import NamedTuple

import numpy as np

from datakit.arrays.kernels import Array, kernel
from datakit.arrays.tokens import Tokens
from datakit.arrays.utf8 import starts_character
from datakit.infilling.choices import PSM, draw_mode, draw_order, draw_span_count, is_infilled, piece_key
from datakit.infilling.settings import CHAR, TOKEN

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
# A piece ends at a wall if there is one among this many tokens, so that its ids are also those of its text alone.
_WALL_SEARCH = 32


class Rules(NamedTuple):
    room: int  # The row's length, less BOS.
    rate: float
    spm_rate: float
    sentinels: Array  # [order, spans]: how many sentinels an infilled piece has, with end-of-text.
    mode_shares: Array
    prefer_walls: bool = True
    shortest_tail: int = 1  # 1 keeps the end-of-text token from being a piece of its own.


def plain_rules(room: int, shortest_tail: int = 1) -> Rules:
    """Rules that infill nothing, and fill each row to its last whole character."""
    return Rules(
        room=room,
        rate=0.0,
        spm_rate=0.0,
        sentinels=np.zeros((1, 1), np.int64),
        mode_shares=np.ones(1),
        prefer_walls=False,
        shortest_tail=shortest_tail,
    )


def split(tokens: Tokens, keys: Array, wanted: Array, rules: Rules) -> tuple[Array, Array]:
    """The pieces of the `wanted` documents, and the documents left out since a row's worth has no place to cut."""
    likely_enough = tokens.ids.size + 2 * len(tokens.ids.values) // rules.room
    pieces = np.empty(likely_enough, PIECE)
    stuck = np.zeros(tokens.ids.size, bool)
    count = _split(tokens, keys, wanted, rules, pieces, stuck)
    if count > len(pieces):
        pieces = np.empty(count, PIECE)
        _split(tokens, keys, wanted, rules, pieces, stuck)
    return pieces[:count], np.flatnonzero(stuck)


@kernel
def _split(tokens: Tokens, keys: Array, wanted: Array, rules: Rules, pieces: Array, stuck: Array) -> int:
    """Count the pieces, and write as many as fit in `pieces`. From each document's start:

    1. Draw whether the next piece is infilled. If so, draw its number of spans, its mode and its order, and end it
       where that leaves room for its sentinels.
    2. If it is not infilled, or has no place to end in that room, it is plain and may fill the row.
    3. If it has no place to end even then, the document is `stuck`, and its earlier pieces are taken back.
    """
    data = tokens.texts.values
    starts = tokens.starts
    walls = tokens.walls
    orders = rules.sentinels.shape[0]
    most_spans = rules.sentinels.shape[1] - 1
    count = 0
    for document in range(len(keys)):
        first = tokens.ids.offsets[document]
        last = tokens.ids.offsets[document + 1]
        text_end = tokens.texts.offsets[document + 1]
        number = 0
        needs_piece = wanted[document]
        while needs_piece:
            key = piece_key(keys[document], number)
            spans = 0
            order = PSM
            mode = CHAR
            stop = first
            if is_infilled(key, rules.rate):
                spans = draw_span_count(key, most_spans)
                mode = draw_mode(key, rules.mode_shares)
                order = draw_order(key, rules.spm_rate) if orders > 1 else PSM
                margin = 0 if mode == TOKEN else SPAN_MARGIN * spans
                limit = first + rules.room - rules.sentinels[order, spans] - margin
                stop = last if last <= limit else find_end(data, starts, walls, first, limit, rules.prefer_walls)
            if stop == first:
                spans = 0
                stop = _plain_end(data, starts, walls, rules, first, last)
            if stop == first < last:
                stuck[document] = True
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
def _plain_end(data: Array, starts: Array, walls: Array, rules: Rules, first: int, last: int) -> int:
    """Where a plain piece from `first` ends, in a document that ends at `last`. It is `first` if it cannot end."""
    if last - first < rules.room:  # The rest fits, with end-of-text.
        return last
    limit = min(first + rules.room, last - rules.shortest_tail)
    if limit == last:
        return last
    stop = find_end(data, starts, walls, first, limit, rules.prefer_walls)
    if stop == first and last - first == rules.room:  # No tail can be cut off, but the rest fits without end-of-text.
        return last
    return stop


@kernel
def find_end(data: Array, starts: Array, walls: Array, first: int, limit: int, prefer_walls: bool) -> int:
    """The token before which a piece from `first` ends, at most `limit`. It is `first` if there is no place to cut."""
    if prefer_walls:
        halfway = (first + limit) // 2
        for stop in range(limit, max(limit - _WALL_SEARCH, halfway), -1):
            if at_wall(data, starts, walls, stop):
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
def at_wall(data: Array, starts: Array, walls: Array, token: int) -> bool:
    """Whether a token, not its document's first, starts at a wall."""
    start = starts[token]
    return starts[token - 1] < start < len(data) and walls[data[start - 1], data[start]]
