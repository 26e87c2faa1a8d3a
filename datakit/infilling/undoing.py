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


class Reader:
    """Parses the examples of an output, given its formats and its tokenizer."""

    def __init__(self, formats: Iterable[Format], tokenizer: Tokenizer) -> None:
        self._bos = tokenizer.bos_id
        self._is_control = tokenizer.is_control
        eos = tokenizer.eos_id
        # For each run of sentinels that an example may have, the ways in which its segments can lie around them.
        plain: Gaps = [[0]]
        self._layouts: dict[tuple[int, ...], list[Gaps]] = {(): [plain], (eos,): [[*plain, []]]}
        for format in formats:
            for order in format.orders:
                for spans in range(1, format.max_spans + 1):
                    sentinels, gaps = split_layout(format.layout(order, spans))
                    ids = (*(tokenizer.vocab[text] for text in sentinels), eos)
                    self._layouts.setdefault(ids, []).append([*gaps, []])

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
        stops = [*positions.tolist(), len(ids)]
        starts = [start, *(stop + 1 for stop in stops[:-1])]
        for gaps in self._layouts.get(sentinels, ()):
            stretches = list(map(Stretch._make, zip(starts, stops, gaps, strict=True)))
            if all(stretch.segments or stretch.start == stretch.stop for stretch in stretches):
                filled = [stretch for stretch in stretches if stretch.segments]
                return Reading(sorted(filled, key=lambda stretch: stretch.segments), infilled=len(sentinels) > 1)
        return None
