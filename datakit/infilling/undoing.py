"""Reading an example back: which of its ids are sentinels, and in what order its text belongs."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from datakit.infilling.formats import Format, split_layout

Array = NDArray[Any]  # Not from `kernels`, so that `datakit inspect` need not wait for numba.


class Stretch(NamedTuple):
    """Ids of text between two sentinels. It holds several segments where a format has no sentinel between them."""

    start: int
    stop: int
    segments: list[int]  # Even ones are context, odd ones spans. A plain piece is segment 0.


class Reading(NamedTuple):
    stretches: list[Stretch]  # In the order of the original text.
    infilled: bool
    ends: bool  # With the end-of-text token.


class Reader:
    """Parses the examples of an output, given its formats and its tokenizer's vocabulary and control ids."""

    def __init__(
        self, formats: Iterable[Format], vocab: Mapping[str, int], controls: list[int], bos: int | None, eos: int
    ) -> None:
        self._bos, self._eos = bos, eos
        self._is_control = np.zeros(max(vocab.values()) + 1, bool)
        self._is_control[controls] = True
        self._gaps: dict[tuple[int, ...], list[list[list[int]]]] = {(): [[[0]]], (eos,): [[[0], []]]}
        for format in formats:
            for order in format.orders:
                for spans in range(1, format.max_spans + 1):
                    sentinels, gaps = split_layout(format.layout(order, spans))
                    self._gaps.setdefault((*(vocab[text] for text in sentinels), eos), []).append([*gaps, []])

    def read(self, ids: Array) -> Reading | None:
        """None if the sentinels are in no order that the formats allow."""
        skip = int(self._bos is not None)
        if skip and (len(ids) == 0 or ids[0] != self._bos):
            return None
        places = np.flatnonzero(self._is_control[ids[skip:]]) + skip
        sentinels = tuple(ids[places].tolist())
        bounds = list(zip([skip, *(places + 1).tolist()], [*places.tolist(), len(ids)], strict=True))
        for gaps in self._gaps.get(sentinels, ()):
            if all(gap or start == stop for gap, (start, stop) in zip(gaps, bounds, strict=True)):
                stretches = [Stretch(*bound, gap) for gap, bound in zip(gaps, bounds, strict=True) if gap]
                return Reading(sorted(stretches, key=lambda s: s.segments), len(sentinels) > 1, bool(sentinels))
        return None


def text_ids(ids: Array, reading: Reading) -> Array:
    """The example's text, with the infill undone."""
    return np.concatenate([ids[stretch.start : stretch.stop] for stretch in reading.stretches])
