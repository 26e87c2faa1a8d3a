"""The order of the rows: which row of which source is at each place of the endless training stream.

It is all arithmetic on the place, so there is no index in memory and any place is found in constant time. Stored
checkpoints depend on this order, so it never changes.
"""

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import numpy as np

from datakit.arrays.kernels import Array, kernel
from datakit.arrays.ragged import offsets_of
from datakit.arrays.randomness import draw, seed_key

LAST_PLACE = 2**62  # The kernels count in 64 bits.

_FEISTEL_ROUNDS = 8
_FEWEST_HALF_BITS = 4  # Narrower halves mix badly, and leave some orders of a small set far likelier than others.

_Count = Annotated[int, msgspec.Meta(ge=0, le=LAST_PLACE)]


class SourceOrder(msgspec.Struct, array_like=True, frozen=True):
    """How one stage of training reads one source."""

    fingerprint: str
    share: _Count  # Of the stream's places. It is 0 for a source that only earlier stages read.
    start: _Count  # How many of its rows the earlier stages read.
    key: int  # Shuffles its epochs. Later stages keep it, whatever their seed, so that they finish the same epoch.


class RowOrder:
    """The order of one stage. `sources` begins with those of its mix, in the mix's order."""

    def __init__(self, sources: Sequence[SourceOrder]) -> None:
        self.sources = list(sources)
        mixed = [source for source in sources if source.share]
        self._shares = offsets_of([source.share for source in mixed])
        self._starts = np.array([source.start for source in mixed], np.int64)
        self._keys = np.array([seed_key(source.key) for source in mixed], np.uint64)

    @classmethod
    def first(cls, fingerprints: Sequence[str], shares: Sequence[int], seed: int) -> "RowOrder":
        """The order of a stage that follows no other."""
        sources = []
        for number, (fingerprint, share) in enumerate(zip(fingerprints, shares, strict=True)):
            key = int(draw(seed_key(seed), np.uint64(number)))
            sources.append(SourceOrder(fingerprint, share, 0, key))
        return cls(sources)

    def following(self, earlier: "RowOrder", places: int) -> "RowOrder":
        """This mix, going on in each source where `earlier` was after so many places."""
        counts = earlier.rows_read(places)
        stopped = [
            SourceOrder(source.fingerprint, 0, count, source.key)
            for source, count in zip(earlier.sources, counts, strict=True)
        ]
        sources = []
        for source in self.sources:
            same = next((each for each in stopped if each.fingerprint == source.fingerprint), None)
            if same is None:
                sources.append(source)
                continue
            stopped.remove(same)
            sources.append(SourceOrder(source.fingerprint, source.share, same.start, same.key))
        return RowOrder(sources + stopped)

    def rows(self, start: int, count: int, source_draws: Array, draw_rows: Array) -> Array:
        """The rows at `count` places from `start`. They are numbered through all sources, as a RowReader's are."""
        return _stream_rows(start, count, self._shares, self._starts, self._keys, source_draws, draw_rows)

    def rows_read(self, places: int) -> list[int]:
        """For each source, its rows among the first `places`, plus those that earlier stages read."""
        counts = [source.start for source in self.sources]
        for number in range(len(self._starts)):
            counts[number] += int(_places_dealt(number, places, self._shares))
        return counts


@kernel
def _stream_rows(start: int, count: int, shares: Array, starts: Array, keys: Array, draws: Array, rows: Array) -> Array:
    """Source i has the share `shares[i + 1] - shares[i]`, and the draws `draws[i]:draws[i + 1]`.

    That is one draw unless it was made with --draws. Draw j has the rows `rows[j]:rows[j + 1]`. For each place:

    1. Find the source that the place is dealt to, and how many of that source's rows were read before.
    2. The source's epochs take its draws in turn. Find the epoch, and the index in that epoch's draw.
    3. Permute the index, with a key made from the source's key and the epoch.
    """
    found = np.empty(count, np.int64)
    for i in range(count):
        source, earlier = _deal(start + i, shares)
        edges = rows[draws[source] : draws[source + 1] + 1]
        passes, position = divmod(starts[source] + earlier, edges[-1] - edges[0])  # A pass goes through all the draws.
        row = edges[0] + position
        turn = np.searchsorted(edges, row, side="right") - 1
        epoch = passes * (len(edges) - 1) + turn
        key = draw(keys[source], np.uint64(epoch))
        found[i] = edges[turn] + permute(row - edges[turn], edges[turn + 1] - edges[turn], key)
    return found


@kernel
def _deal(place: int, shares: Array) -> tuple[int, int]:
    """The source that gets this place, and how many earlier places it got.

    The sources are halved until one is left. Each halving deals the places out evenly between its two halves, so every
    `shares[-1]` places hold the exact mix.
    """
    low = 0
    high = len(shares) - 1
    while high - low > 1:
        middle = (low + high) // 2
        first_share = shares[middle] - shares[low]
        total = shares[high] - shares[low]
        dealt_to_first = _portion(place, first_share, total)
        if _portion(place + 1, first_share, total) > dealt_to_first:
            place = dealt_to_first
            high = middle
        else:
            place -= dealt_to_first
            low = middle
    return low, place


@kernel
def _places_dealt(source: int, places: int, shares: Array) -> int:
    """How many of the first `places` go to this source, by the same halvings as in `_deal`."""
    low = 0
    high = len(shares) - 1
    while high - low > 1:
        middle = (low + high) // 2
        dealt_to_first = _portion(places, shares[middle] - shares[low], shares[high] - shares[low])
        if source < middle:
            places = dealt_to_first
            high = middle
        else:
            places -= dealt_to_first
            low = middle
    return places


@kernel
def _portion(count: int, share: int, total: int) -> int:
    """count * share / total to the nearest whole number, without overflow."""
    return count // total * share + (count % total * share + total // 2) // total


@kernel
def permute(index: Any, size: int, key: np.uint64) -> int:
    """The image of `index` under a keyed permutation of range(size).

    A Feistel network permutes the next power of four, and is applied again until the result is in range.
    """
    half_bits = _FEWEST_HALF_BITS
    while 1 << (2 * half_bits) < size:
        half_bits += 1
    mask = (1 << half_bits) - 1
    while True:
        left = index >> half_bits
        right = index & mask
        for turn in range(_FEISTEL_ROUNDS):
            noise = np.int64(draw(key, np.uint64(right * _FEISTEL_ROUNDS + turn))) & mask
            mixed = left ^ noise
            left = right
            right = mixed
        index = (left << half_bits) | right
        if index < size:
            return index
