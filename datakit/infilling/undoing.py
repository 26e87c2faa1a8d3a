"""Reading an example back: which of its ids are sentinels, and in what order its text belongs."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from datakit.infilling.formats import REPOSITORY_LAYOUTS, Format, RepositoryLayout, split_layout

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
    # At repository level `stretches` are the last file, with its path. These are the name and then the other files.
    context: tuple[Stretch, ...] = ()
    separator: str = ""  # The text with which each of those ends.


class Reader:
    """Parses the examples of an output, given its formats and its tokenizer's vocabulary and control ids."""

    def __init__(
        self, formats: Iterable[Format], vocab: Mapping[str, int], controls: list[int], bos: int | None, eos: int
    ) -> None:
        self._bos, self._eos = bos, eos
        self._is_control = np.zeros(max(vocab.values()) + 1, bool)
        self._is_control[controls] = True
        self._gaps: dict[tuple[int, ...], list[list[list[int]]]] = {(): [[[0]]], (eos,): [[[0], []]]}
        self._repositories: dict[int, tuple[int, RepositoryLayout]] = {}
        for format in formats:
            if format.repo_level:
                layout = REPOSITORY_LAYOUTS[format.name]
                self._repositories[vocab[layout.opening]] = vocab[layout.file], layout
            for order in format.orders:
                for spans in range(1, format.max_spans + 1):
                    sentinels, gaps = split_layout(format.layout(order, spans))
                    self._gaps.setdefault((*(vocab[text] for text in sentinels), eos), []).append([*gaps, []])

    def read(self, ids: Array) -> Reading | None:
        """None if the sentinels are in no order that the formats allow."""
        skip = int(self._bos is not None)
        if skip and (len(ids) == 0 or ids[0] != self._bos):
            return None
        if self._repositories and len(ids) > skip and int(ids[skip]) in self._repositories:
            return self._read_repository(ids, skip)
        return self._read_piece(ids, skip)

    def _read_repository(self, ids: Array, skip: int) -> Reading | None:
        file, layout = self._repositories[int(ids[skip])]
        places = (np.flatnonzero(self._is_control[ids[skip:]]) + skip).tolist()
        files = int((ids[places] == file).sum())
        if files == 0 or (ids[places[1 : files + 1]] != file).any():
            return None
        context = tuple(Stretch(places[i] + 1, places[i + 1], [0]) for i in range(files))
        start = text = places[files] + 1
        if len(places) > files + 2 and not layout.path_in_prefix:
            text = places[files + 1]
        if not (reading := self._read_piece(ids, text)):
            return None
        path = [Stretch(start, text, [])] if start < text else []
        return reading._replace(stretches=path + reading.stretches, context=context, separator=layout.separator)

    def _read_piece(self, ids: Array, skip: int) -> Reading | None:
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
