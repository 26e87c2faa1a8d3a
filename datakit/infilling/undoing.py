"""Reading an example back: which of its ids are sentinels, and in what order its text belongs."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from datakit.arrays.kernels import Array
from datakit.infilling.formats import Format, Gaps, split_layout
from datakit.tokenization.tokenizer import Tokenizer


class Stretch(NamedTuple):
    """Ids of text between two sentinels. It holds several segments where a format has no sentinel between them."""

    start: int
    stop: int
    segments: list[int]  # Even ones are context, odd ones spans. A plain piece is segment 0.


@dataclass(frozen=True)
class Reading:
    stretches: list[Stretch]  # In the order of the original text.
    infilled: bool

    def text_ids(self, ids: Array) -> Array:
        """The example's text, with the infill undone."""
        return np.concatenate([ids[stretch.start : stretch.stop] for stretch in self.stretches])


class _Layout(NamedTuple):
    """How an example's text lies in the gaps before, between and after its sentinels, which are numbered from 0."""

    filled: list[tuple[int, list[int]]]  # Each gap that has segments, with them, in the order of the original text.
    empty: list[int]

    @classmethod
    def of(cls, gaps: Gaps) -> "_Layout":
        filled = [(gap, segments) for gap, segments in enumerate(gaps) if segments]
        empty = [gap for gap, segments in enumerate(gaps) if not segments]
        return cls(sorted(filled, key=lambda pair: pair[1]), empty)


class Reader:
    """Parses the examples of an output, given its formats and its tokenizer."""

    def __init__(self, formats: Iterable[Format], tokenizer: Tokenizer) -> None:
        self._bos = tokenizer.bos_id
        self._is_control = tokenizer.is_control
        eos = tokenizer.eos_id
        # For each run of sentinels that an example may have, the ways in which its segments can lie around them.
        self._layouts: dict[tuple[int, ...], list[_Layout]] = {(): [_Layout.of([[0]])], (eos,): [_Layout.of([[0], []])]}
        for format in formats:
            for order in format.orders:
                for spans in range(1, format.max_spans + 1):
                    sentinels, gaps = split_layout(format.layout(order, spans))
                    ids = (*(tokenizer.vocab[text] for text in sentinels), eos)
                    self._layouts.setdefault(ids, []).append(_Layout.of([*gaps, []]))

    def read(self, ids: Array) -> Reading | None:
        """None if the sentinels are in no order that the formats allow."""
        start = self.text_start(ids)
        return None if start is None else self.read_from(ids, start)

    def text_start(self, ids: Array) -> int | None:
        """The position after the BOS, or None if the example lacks a BOS that it needs."""
        if self._bos is None:
            return 0
        return 1 if len(ids) and ids[0] == self._bos else None

    def sentinel_positions(self, ids: Array, start: int) -> Array:
        return self._is_control.take(ids[start:]).nonzero()[0] + start

    def read_from(self, ids: Array, start: int) -> Reading | None:
        positions = self.sentinel_positions(ids, start)
        sentinels = tuple(ids[positions].tolist())
        edges = [start - 1, *positions.tolist(), len(ids)]  # Gap `n` lies between edges `n` and `n + 1`.
        for filled, empty in self._layouts.get(sentinels, ()):
            if all(edges[gap] + 1 == edges[gap + 1] for gap in empty):
                stretches = [Stretch(edges[gap] + 1, edges[gap + 1], segments) for gap, segments in filled]
                return Reading(stretches, infilled=len(sentinels) > 1)
        return None
