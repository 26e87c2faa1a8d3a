"""From cuts to examples: the ids of the segments between the cuts, put in a format's order with its sentinels.

Each segment must have the ids that it would have if it were tokenized alone. Between its first and its last safe
boundary (see `Tokens`), those are the ids that it had in the whole document: its *body*. Only the few bytes before and
after, its *head* and its *tail*, are tokenized again. That is why infilling costs little on top of tokenizing.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from datakit.arrays.copying import take_ranges
from datakit.arrays.kernels import Array, kernel
from datakit.arrays.ragged import Ragged, offsets_of
from datakit.examples.formats import Format
from datakit.examples.infill.spans import NO_CUT, ChooseSpans
from datakit.examples.pieces import at_boundary
from datakit.examples.settings import TOKEN
from datakit.shards.examples import IGNORED
from datakit.tokenization.tokenizer import Tokenizer
from datakit.tokenization.tokens import Tokens

# Takes texts, and which of them follow a cut. Gives their ids, and whether those decode to the whole text.
EncodeFragments = Callable[[Ragged, Array], tuple[Ragged, Array]]

# A cut inside a word adds tokens. If so many attempts overflow the row, a piece is cut between tokens instead.
ATTEMPTS = 8
HEAD, BODY, TAIL = range(3)
START, STOP = range(2)
_NO_BOS = -1


class Segments(NamedTuple):
    spans: Array  # How many spans each piece got; 0 if it stays plain.
    first: Array  # Each piece's first segment in `ranges`. It has two for each span, and one more.
    ranges: Array  # [segment, HEAD/BODY/TAIL, START/STOP]: the body in the documents' ids, the others in `fragments`.
    fragments: Array
    cut_between_tokens: int  # How many pieces fell back to cuts between tokens.


def _segment_lengths(ranges: Array) -> Array:
    """How many ids each segment has."""
    return (ranges[:, :, STOP] - ranges[:, :, START]).sum(axis=1)


def cut_segments(tokens: Tokens, pieces: Array, encode: EncodeFragments, choose: ChooseSpans) -> Segments:
    """Cut the pieces that are to be infilled.

    1. Choose the cuts of all pending pieces, and find each segment's head, body and tail.
    2. Tokenize all heads and tails in one call.
    3. A piece stays pending if it no longer fits its row, or if a normalizer removed text from a head or a tail.
    """
    spans = np.zeros(len(pieces), np.int64)
    first = np.zeros(len(pieces), np.int64)
    all_ranges = [np.zeros((0, 3, 2), np.int64)]
    all_fragments = [np.zeros(0, np.uint32)]
    pending = np.flatnonzero(pieces["spans"])
    cut_between_tokens = 0
    for attempt in range(ATTEMPTS + 1):
        if len(pending) == 0:
            break
        todo = pieces[pending]
        if attempt == ATTEMPTS:
            todo["mode"] = TOKEN
            cut_between_tokens = len(todo)
        cuts = choose(tokens, todo, attempt)
        spans[pending] = (cuts != NO_CUT).sum(axis=1) // 2
        segment_counts = 2 * spans[pending] + 1
        first_segments = offsets_of(segment_counts)[:-1]
        ranges = np.empty((segment_counts.sum(), 3, 2), np.int64)
        _find_ranges(tokens, todo, cuts, ranges)

        document_starts = np.repeat(tokens.texts.offsets[todo["document"]], segment_counts)
        fragments, is_intact = _encode_edges(tokens, ranges, document_starts, encode)
        offsets = fragments.offsets + sum(map(len, all_fragments))
        ranges[:, (HEAD, TAIL), START] = offsets[:-1].reshape(-1, 2)
        ranges[:, (HEAD, TAIL), STOP] = offsets[1:].reshape(-1, 2)
        first[pending] = first_segments + sum(map(len, all_ranges))
        all_ranges.append(ranges)
        all_fragments.append(fragments.values)

        fits = np.add.reduceat(_segment_lengths(ranges), first_segments) <= todo["room"]
        is_done = fits & np.logical_and.reduceat(is_intact, first_segments)
        pending = pending[~is_done & (spans[pending] > 0)]
    return Segments(spans, first, np.concatenate(all_ranges), np.concatenate(all_fragments), cut_between_tokens)


def _encode_edges(
    tokens: Tokens, ranges: Array, document_starts: Array, encode: EncodeFragments
) -> tuple[Ragged, Array]:
    """The ids of each segment's head and then its tail, and for each segment whether they decode to all of both."""
    starts = ranges[:, (HEAD, TAIL), START].ravel()
    stops = ranges[:, (HEAD, TAIL), STOP].ravel()
    texts = take_ranges(tokens.texts.values, starts, stops - starts)
    follows_cut = starts != np.repeat(document_starts, 2)
    ids, is_intact = encode(texts, follows_cut)
    return ids, is_intact[0::2] & is_intact[1::2]


@kernel
def _find_ranges(tokens: Tokens, pieces: Array, cuts: Array, ranges: Array) -> None:
    """Fill `ranges`, segment after segment: the body as tokens, the head and the tail as bytes.

    1. The body starts as all tokens that start in the segment. With cuts between tokens, that is all.
    2. Its start moves on to the first safe boundary, unless it starts the document. The bytes before are the head.
    3. Its end moves back to the last one, unless it ends the document. The bytes after are the tail.
    """
    data = tokens.texts.values
    starts = tokens.starts
    boundaries = tokens.boundaries
    segment = 0
    for i in range(len(pieces)):
        piece = pieces[i]
        document_start = tokens.texts.offsets[piece.document]
        document_end = tokens.texts.offsets[piece.document + 1]
        begin = piece.start
        begin_token = piece.first
        for cut in cuts[i]:
            end = piece.end if cut == NO_CUT else cut
            end_token = piece.stop if end == piece.end else _bisect(starts, end, begin_token, piece.stop)
            first = begin_token
            stop = end_token
            body_begin = begin
            body_end = end
            if piece.mode != TOKEN and begin != document_start:
                while first < stop and not at_boundary(data, starts, boundaries, first):
                    first += 1
                body_begin = starts[first] if first < stop else end
            if piece.mode != TOKEN and end != document_end and first < stop:
                while stop > first and not (starts[stop] <= end and at_boundary(data, starts, boundaries, stop)):
                    stop -= 1
                body_end = starts[stop] if stop > first else body_begin

            ranges[segment, HEAD, START] = begin
            ranges[segment, HEAD, STOP] = body_begin
            ranges[segment, BODY, START] = first
            ranges[segment, BODY, STOP] = stop
            ranges[segment, TAIL, START] = body_end
            ranges[segment, TAIL, STOP] = end
            segment += 1
            if cut == NO_CUT:
                break
            begin = end
            begin_token = end_token


@kernel
def _bisect(values: Array, wanted: int, low: int, high: int) -> int:
    """`bisect_left`. With np.searchsorted, loading the kernel would import SciPy, which takes 0.1 s."""
    while low < high:
        middle = (low + high) // 2
        if values[middle] < wanted:
            low = middle + 1
        else:
            high = middle
    return low


class CompiledFormat(NamedTuple):
    """A format in one tokenizer's ids, for each order and number of spans."""

    items: Array  # [order, spans, place]: a sentinel's id, or the negative number ~n for segment n.
    sentinels: Array  # [order, spans]: how many of the items are sentinels. A layout has 2 * spans + 1 more items.
    bos: int
    eos: int
    room: int  # The row's length, less BOS.


def compile_format(format: Format | None, tokenizer: Tokenizer, seq_len: int) -> CompiledFormat:
    """With no format, the result serves plain pieces only."""
    bos = _NO_BOS if tokenizer.bos_id is None else tokenizer.bos_id
    eos = tokenizer.eos_id
    room = seq_len - (bos != _NO_BOS)
    if format is None:
        return CompiledFormat(np.zeros((1, 1, 1), np.int64), np.zeros((1, 1), np.int64), bos, eos, room)
    widest = max(len(format.layout(order, format.max_spans)) for order in format.orders) + 1
    sentinels = np.zeros((len(format.orders), format.max_spans + 1), np.int64)
    items = np.zeros((*sentinels.shape, widest), np.int64)
    for i, order in enumerate(format.orders):
        for spans in range(1, format.max_spans + 1):
            layout = [tokenizer.vocab[item] if isinstance(item, str) else ~item for item in format.layout(order, spans)]
            layout.append(eos)
            items[i, spans, : len(layout)] = layout
            sentinels[i, spans] = sum(item >= 0 for item in layout)
    return CompiledFormat(items, sentinels, bos, eos, room)


def assemble(
    tokens: Tokens, pieces: Array, segments: Segments, format: CompiledFormat, dtype: np.dtype, has_labels: bool
) -> tuple[Ragged, Array | None, int]:
    """One example for each piece, their labels, and how many of all their ids are sentinels, BOS or end-of-text.

    The labels train on each middle and the token after it, and on all of a plain piece.
    """
    infilled = segments.spans > 0
    text_lengths = pieces["stop"] - pieces["first"]
    ends_document = pieces["stop"] == tokens.ids.offsets[pieces["document"] + 1]
    plain_with_eos = ~infilled & ends_document & (text_lengths < format.room)

    segment_offsets = offsets_of(_segment_lengths(segments.ranges))
    first = segments.first[infilled]
    stop = first + 2 * segments.spans[infilled] + 1
    text_lengths[infilled] = segment_offsets[stop] - segment_offsets[first]

    sentinels = format.sentinels[pieces["order"], segments.spans] + plain_with_eos + (format.bos != _NO_BOS)
    offsets = offsets_of(text_lengths + sentinels)
    out = np.empty(offsets[-1], dtype)
    is_trained = np.zeros(len(out) if has_labels else 0, bool)
    _assemble(tokens.ids.values, pieces, segments, format, plain_with_eos, out, is_trained)
    labels = np.where(is_trained, out.astype(np.int32), IGNORED) if has_labels else None
    return Ragged(out, offsets), labels, int(sentinels.sum())


@kernel
def _assemble(
    ids: Array, pieces: Array, segments: Segments, format: CompiledFormat, with_eos: Array, out: Array, trained: Array
) -> None:
    """Write the examples end to end into `out`, and mark the tokens with a loss in `trained`, which may be empty."""
    at: Any = np.int64(0)
    for i in range(len(pieces)):
        piece = pieces[i]
        spans = segments.spans[i]
        start = at
        if format.bos != _NO_BOS:
            out[at] = format.bos
            at += 1
        if spans == 0:
            at = _append(out, at, ids[piece.first : piece.stop])
            if with_eos[i]:
                out[at] = format.eos
                at += 1
            trained[start:at] = True
            continue
        item_count = format.sentinels[piece.order, spans] + 2 * spans + 1
        for item in format.items[piece.order, spans, :item_count]:
            if item >= 0:
                out[at] = item
                at += 1
            else:
                start = at
                own = segments.ranges[segments.first[i] + ~item]
                at = _append(out, at, segments.fragments[own[HEAD, START] : own[HEAD, STOP]])
                at = _append(out, at, ids[own[BODY, START] : own[BODY, STOP]])
                at = _append(out, at, segments.fragments[own[TAIL, START] : own[TAIL, STOP]])
                if ~item % 2 == 1:  # A middle.
                    trained[start : at + 1] = True


@kernel
def _append(out: Array, at: int, ids: Array) -> int:
    place = out[at : at + len(ids)]
    for i in range(len(ids)):
        place[i] = ids[i]
    return at + len(ids)
