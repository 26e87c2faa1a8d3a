"""The fast engine: gigatoken, for a config that the guard knows."""

import itertools
from typing import Any

import msgspec
import numpy as np

from datakit import memory
from datakit.arrays.copying import concatenate, copy_ranges, take, take_ranges
from datakit.arrays.kernels import Array
from datakit.arrays.ragged import Ragged, offsets_of, replace_items
from datakit.errors import DatakitError
from datakit.tokenization import guard, risky
from datakit.tokenization.reference import Reference
from datakit.tokenization.tokenizer import Tokenizer

_SEPARATOR = guard.SEPARATOR.encode()
_CALL_BYTES = 6 << 20
_CACHE_BYTES = 96 << 20
_WALL_SEARCH_BYTES = 4096


class Gigatoken:
    """`walls` says where a text may be divided: between calls, and between this engine and the reference."""

    def __init__(self, tokenizer: Tokenizer, walls: Array) -> None:
        config = guard.for_gigatoken(tokenizer.spec)
        self._config = msgspec.json.encode(config)
        self._separator_id = config["added_tokens"][-1]["id"]
        self._risky_characters = risky.risky_characters(tokenizer.spec)
        self._reference = Reference(tokenizer)
        self._walls = walls
        self._restart()

    def _restart(self) -> None:
        import gigatoken

        self._engine: Any = None
        memory.release_freed()
        self._engine = gigatoken.Tokenizer.from_json(self._config)
        self._memory_at_start = memory.resident()
        self._growth_in_calls = 0

    def encode(self, texts: Ragged) -> Ragged:
        """Most batches take one call. The others:

        1. Divide the texts into parts at walls: around each risky stretch, and every few megabytes.
        2. Encode the safe parts with gigatoken, in calls that keep its memory bounded.
        3. Encode the risky parts with the reference, and join each text's parts again.
        """
        data, offsets = texts
        stretches = risky.risky_stretches(texts, self._risky_characters, self._walls)
        if len(stretches) == 0 and len(data) <= _CALL_BYTES:
            return self._call(data, offsets[:-1], texts.lengths)

        call_edges = {self._next_wall(data, place) for place in range(_CALL_BYTES, len(data), _CALL_BYTES)}
        call_edges |= {0, len(data)}
        parts = Ragged(data, np.array(sorted({*offsets.tolist(), *stretches.ravel().tolist(), *call_edges})))
        risky_parts = [i for first, stop in parts.offsets.searchsorted(stretches).tolist() for i in range(first, stop)]

        safe_lengths = parts.lengths
        safe_lengths[risky_parts] = 0
        calls = itertools.pairwise(parts.offsets.searchsorted(sorted(call_edges)))
        ids = concatenate(
            [self._call(data, parts.offsets[first:stop], safe_lengths[first:stop]) for first, stop in calls]
        )
        if risky_parts:
            exact = self._reference.encode(take(parts, np.array(risky_parts)))
            ids = replace_items(ids, {part: exact.item(i) for i, part in enumerate(risky_parts)})
        return Ragged(ids.values, ids.offsets[parts.offsets.searchsorted(offsets)])

    def _next_wall(self, data: Array, place: int) -> int:
        """The first wall from `place` on, or 0 if none is near."""
        near = data[place - 1 : place + _WALL_SEARCH_BYTES]
        found = np.flatnonzero(self._walls[near[:-1], near[1:]])
        return place + int(found[0]) if len(found) else 0

    def _call(self, data: Array, starts: Array, lengths: Array) -> Ragged:
        """Encode these ranges of `data` as one string, with a separator after each.

        gigatoken's own batch call would import awkward, which takes 0.2 s, and costs a millisecond each time.
        """
        places = offsets_of(lengths + len(_SEPARATOR))
        joined = np.empty(places[-1], np.uint8)
        copy_ranges(data, starts, lengths, joined, places[:-1])
        for i, byte in enumerate(_SEPARATOR):
            joined[places[:-1] + lengths + i] = byte
        ids = self._encode_in_bounded_memory(joined.tobytes())
        separators = np.flatnonzero(ids == self._separator_id)
        if len(separators) != len(starts):
            raise DatakitError("gigatoken lost the border between two texts. Run again with --engine tokenizers.")
        firsts = np.append(0, separators + 1)[:-1]
        return take_ranges(ids, firsts, separators - firsts)

    def _encode_in_bounded_memory(self, text: bytes) -> Array:
        """gigatoken's cache of words has no bound (seven times the input, on base64). Only a new instance frees it.

        Its size is estimated as the lesser of two growths. That during calls also counts buffers that are freed later,
        and that since the start also counts the caller's data.
        """
        before = memory.resident()
        ids: Array = self._engine.encode(text)
        after = memory.resident()
        self._growth_in_calls += after - before
        if min(self._growth_in_calls, after - self._memory_at_start) > _CACHE_BYTES:
            self._restart()
        return ids
