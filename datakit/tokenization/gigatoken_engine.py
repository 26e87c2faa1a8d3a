"""The fast engine: gigatoken, for a known config. The reference takes each word that has a risky character."""

import itertools
import string
import unicodedata
from functools import cache
from typing import Any

import msgspec
import numpy as np

from datakit import memory
from datakit.arrays.copying import concatenate, copy_ranges, take, take_ranges
from datakit.arrays.kernels import Array, kernel
from datakit.arrays.ragged import Ragged, offsets_of, replace_items
from datakit.arrays.utf8 import FIRST_NON_ASCII, FOUR_BYTE_LEAD, decode
from datakit.errors import DatakitError
from datakit.tokenization.engines import Reference
from datakit.tokenization.known_configs import overlaps, splits_digits
from datakit.tokenization.tokenizer import (
    BYTE_LETTERS,
    PLAIN_TOKEN,
    Json,
    Tokenizer,
    is_byte_level,
    missing_bytes,
    sequence,
    steps,
)

SEPARATOR = "\ufdd3"  # A noncharacter, so one of the risky ones. It stands between the texts of a batch.
_SEPARATOR_BYTES = SEPARATOR.encode()
_CALL_BYTES = 6 << 20
_CACHE_BYTES = 96 << 20
_BOUNDARY_SEARCH_BYTES = 4096

_ABOVE_BMP = 0x10000  # In a table of characters, this entry stands for all from here on.
_NEVER_USED = (0xC0, 0xC1)  # In UTF-8.

_BLOCK_BYTES = 256


class Gigatoken:
    """`boundaries` says where a text may be divided: between calls, and between this engine and the reference."""

    def __init__(self, tokenizer: Tokenizer, boundaries: Array) -> None:
        config = for_gigatoken(tokenizer.spec)
        self._config = msgspec.json.encode(config)
        self._separator_id = config["added_tokens"][-1]["id"]
        self._risky_characters = risky_characters(tokenizer.spec)
        self._reference = Reference(tokenizer)
        self._boundaries = boundaries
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

        1. Divide the texts into parts at boundaries: around each risky stretch, and every few megabytes.
        2. Encode the safe parts with gigatoken, in calls that keep its memory bounded.
        3. Encode the risky parts with the reference, and join each text's parts again.
        """
        data, offsets = texts
        stretches = _risky_stretches(data, offsets, self._risky_characters, self._boundaries)
        if len(stretches) == 0 and len(data) <= _CALL_BYTES:
            return self._call(data, offsets[:-1], texts.lengths)

        call_edges = {self._next_boundary(data, place) for place in range(_CALL_BYTES, len(data), _CALL_BYTES)}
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

    def _next_boundary(self, data: Array, place: int) -> int:
        """The first boundary from `place` on, or 0 if none is near."""
        near = data[place - 1 : place + _BOUNDARY_SEARCH_BYTES]
        found = np.flatnonzero(self._boundaries[near[:-1], near[1:]])
        return place + int(found[0]) if len(found) else 0

    def _call(self, data: Array, starts: Array, lengths: Array) -> Ragged:
        """Encode these ranges of `data` as one string, with a separator after each.

        gigatoken's own batch call would import awkward, which takes 0.2 s, and costs a millisecond each time.
        """
        places = offsets_of(lengths + len(_SEPARATOR_BYTES))
        joined = np.empty(places[-1], np.uint8)
        copy_ranges(data, starts, lengths, joined, places[:-1])
        for i, byte in enumerate(_SEPARATOR_BYTES):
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


def for_gigatoken(spec: Json) -> Json:
    """An equivalent config that gigatoken implements, for text without risky characters.

    Its last added token is `SEPARATOR`. Never load it in `tokenizers`, which would renumber the added tokens.
    """
    tokens = [token for token in spec["added_tokens"] if not token["special"]]  # It would match the special ones.
    vocab = spec["model"]["vocab"]
    splitters = steps(spec["pre_tokenizer"])
    free_ids = itertools.count(max([len(vocab), *(token["id"] + 1 for token in spec["added_tokens"])]))
    flags = PLAIN_TOKEN | {"special": False}
    if is_byte_level(spec) and missing_bytes(spec):  # It insists on all 256.
        vocab = vocab | {BYTE_LETTERS[byte]: next(free_ids) for byte in missing_bytes(spec)}
    if splits_digits(spec):  # Splitting at each digit is what ten added tokens do.
        tokens += [{"id": vocab[digit], "content": digit, **flags} for digit in string.digits]
        splitters = splitters[1:]
    for i, step in enumerate(splitters):
        if step.get("prepend_scheme") == "first":  # What follows a separator is the start of a text, too.
            splitters[i] = step | {"prepend_scheme": "always"}
    return spec | {
        "added_tokens": [*tokens, {"id": next(free_ids), "content": SEPARATOR, **flags}],
        "pre_tokenizer": sequence("pretokenizers", splitters),
        "model": spec["model"] | {"vocab": vocab},
    }


def risky_characters(spec: Json) -> Array:
    """For each code point, whether it goes to the reference.

    gigatoken's Unicode tables are newer than the reference's, so it treats recent characters differently.
    """
    points = np.arange(_ABOVE_BMP + 1, dtype=np.uint32)
    if not is_byte_level(spec):
        return points == ord(SEPARATOR)
    risky = _recent_characters().copy()
    if splits_digits(spec):  # gigatoken is told of the ASCII digits only.
        for point in np.flatnonzero(np.strings.isnumeric(points.view("U1"))):
            # Letters with a numeric value, such as 三, are no digits to the reference either.
            risky[point] |= point >= FIRST_NON_ASCII and unicodedata.category(chr(point)).startswith("N")
    for text in overlaps(spec):
        risky[min(ord(max(text)), _ABOVE_BMP)] = True
    for byte in missing_bytes(spec):
        if byte < FIRST_NON_ASCII:
            risky[byte] = True
        elif byte < FOUR_BYTE_LEAD and byte not in _NEVER_USED:
            risky[FIRST_NON_ASCII:] = True
    return risky


@cache
def _recent_characters() -> Array:
    """All that Unicode 3.2 lacked. Each Python has that version's table, and both engines' tables are later ones."""
    categories = map(unicodedata.ucd_3_2_0.category, map(chr, range(_ABOVE_BMP)))
    is_unassigned = np.fromiter(map("Cn".__eq__, categories), bool, _ABOVE_BMP)
    return np.append(is_unassigned, True)


@kernel
def _risky_stretches(data: Array, offsets: Array, risky: Array, boundaries: Array) -> Array:
    """The start and end of each stretch between two token boundaries that holds a risky character.

    1. Skip each block that is plain ASCII text.
    2. In any other, look up each character.
    3. Widen a risky one to the nearest boundaries, or to its text's edges.
    """
    edges = []
    text = 0
    at = 0
    while at < len(data):
        block_end = min(at + _BLOCK_BYTES, len(data))
        if _is_plain(data[at:block_end]):
            at = block_end
        while at < block_end:
            start = at
            point, width = decode(data, start)
            at += width
            if not risky[min(point, _ABOVE_BMP)]:
                continue
            while offsets[text + 1] <= start:
                text += 1
            while start > offsets[text] and not boundaries[data[start - 1], data[start]]:
                start -= 1
            while at < offsets[text + 1] and not boundaries[data[at - 1], data[at]]:
                at += 1
            edges.append(start)
            edges.append(at)
    return np.array(edges).reshape(-1, 2)


@kernel
def _is_plain(block: Array) -> bool:
    """Whether all bytes are ASCII, and none a control character but white space. No branch, so it is vectorized."""
    unusual = np.uint8(0)
    for i in range(len(block)):
        not_printable = np.uint8(block[i] - ord(" ")) > ord("~") - ord(" ")
        not_space = np.uint8(block[i] - ord("\t")) > ord("\r") - ord("\t")
        unusual = np.uint8(unusual | (np.uint8(not_printable) & np.uint8(not_space)))  # `|=` would widen it.
    return unusual == 0
