"""What `verify --source` remembers of the examples, to compare them with the sources afterwards.

A document's pieces lie scattered over the shards. Only each piece's length and hash is kept, 48 bytes in all. The
sources are then read once, and each document is checked against its pieces.
"""

import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from datakit.arrays.kernels import Array

_ANCHOR_BYTES = 7


class PieceDigest(NamedTuple):
    number: int
    length: int  # Of its text, in bytes.
    text: int  # A hash, as is `group`.
    group: int
    anchor: int  # The bytes at its centre, by which an excerpt is found in its document.


def _anchor(text: bytes) -> int:
    centre = len(text) // 2
    return int.from_bytes(text[centre : centre + _ANCHOR_BYTES], "little")


def digest(data: bytes | memoryview) -> int:
    """63 bits, which fit an int64."""
    return xxhash.xxh3_64_intdigest(data) >> 1


def _key(text: bytes, group: bytes, any_group: bool) -> int:
    return digest(text) ^ _group_digest(group, any_group)


def _group_digest(group: bytes, any_group: bool) -> int:
    return 0 if any_group else digest(group)


class Tables(NamedTuple):
    """All are of int64."""

    named: Array  # A row for each piece: the hash of its source, and then its `PieceDigest`.
    marks: Array  # A row for each mark: the hash of its source, and its value.
    unnamed: Array
    quotes: Array

    @classmethod
    def join(cls, parts: Sequence["Tables"]) -> "Tables":
        """Sorted for `Digests`. The two with rows are stored by column, so that the first can be searched in place."""
        named, marks, unnamed, quotes = (np.concatenate(own) for own in zip(*parts, strict=True))
        named = np.asfortranarray(named[np.lexsort((named[:, 1], named[:, 0]))])
        marks = np.asfortranarray(marks[np.argsort(marks[:, 0], kind="stable")])
        return cls(named, marks, np.sort(unnamed), np.unique(quotes))


class Notes:
    """What one task notes of its examples.

    A piece may belong to a `group`, such as a repository. With `any_group` that is not compared, for sources that
    have moved and so may have another name.
    """

    def __init__(self, any_group: bool) -> None:
        self._any_group = any_group
        self._named = array.array("q")
        self._marks = array.array("q")
        self._unnamed = array.array("q")
        self._quotes: set[int] = set()

    def add(self, source: str, number: int, text: bytes, group: bytes = b"") -> None:
        own_group = _group_digest(group, self._any_group)
        self._named.extend((digest(source.encode()), number, len(text), digest(text), own_group, _anchor(text)))

    def add_marks(self, source: str, marks: list[int]) -> None:
        """Numbers that `Digests.marks` gives back."""
        key = digest(source.encode())
        for mark in marks:
            self._marks.extend((key, mark))

    def add_unnamed(self, text: bytes, group: bytes) -> None:
        """A piece whose source no column names. It can be found only by its text."""
        self._unnamed.append(_key(text, group, self._any_group))

    def add_quote(self, text: bytes) -> None:
        """A text that some document must hold. Unlike a piece, it may stand in any number of examples."""
        self._quotes.add(digest(text))

    def tables(self) -> Tables:
        named = np.array(self._named, np.int64).reshape(-1, 1 + len(PieceDigest._fields))
        marks = np.array(self._marks, np.int64).reshape(-1, 2)
        return Tables(named, marks, np.array(self._unnamed, np.int64), np.array(sorted(self._quotes), np.int64))


class Digests:
    """One task's look-ups in the joined tables. It lists the unnamed pieces and the quotes that it has found."""

    def __init__(self, tables: Tables, any_group: bool) -> None:
        self.found_unnamed: list[int] = []
        self.found_quotes: list[int] = []
        self.has_quotes = len(tables.quotes) > 0
        self._tables = tables
        self._any_group = any_group
        self._sources = tables.named[:, 0]
        self._last_source: str | None = None
        self._last_pieces: list[PieceDigest] = []

    def group_digest(self, group: bytes) -> int:
        return _group_digest(group, self._any_group)

    def pieces(self, source: str) -> list[PieceDigest]:
        """The pieces that name this source, by their number."""
        if source != self._last_source:
            rows = self._tables.named[_equal_range(self._sources, digest(source.encode())), 1:]
            self._last_source = source
            self._last_pieces = list(map(PieceDigest._make, rows.tolist()))
        return self._last_pieces

    def marks(self, source: str) -> list[int]:
        marks = self._tables.marks
        return list(marks[_equal_range(marks[:, 0], digest(source.encode())), 1].tolist())

    def find_unnamed(self, text: bytes, group: bytes) -> bool:
        key = _key(text, group, self._any_group)
        is_there = holds(self._tables.unnamed, key)
        if is_there:
            self.found_unnamed.append(key)
        return is_there

    def find_quote(self, text: bytes) -> None:
        if holds(self._tables.quotes, digest(text)):
            self.found_quotes.append(digest(text))


def _equal_range(keys: Array, key: int) -> slice:
    return slice(keys.searchsorted(key), keys.searchsorted(key, "right"))


def holds(sorted_keys: Array, key: int) -> bool:
    place = sorted_keys.searchsorted(key)
    return bool(place < len(sorted_keys) and sorted_keys[place] == key)


def spell_text(pieces: list[PieceDigest], text: bytes, may_stop_early: bool = False) -> bool:
    """Whether the pieces are this text, in order and with nothing left out."""
    position = 0
    for number, piece in enumerate(pieces):
        if piece.number != number or digest(text[position : position + piece.length]) != piece.text:
            return False
        position += piece.length
    return bool(pieces) and (position == len(text) or may_stop_early)


def is_excerpt(piece: PieceDigest, text: bytes) -> bool:
    """Whether the piece stands anywhere in the text."""
    half = piece.length // 2
    anchor = piece.anchor.to_bytes(_ANCHOR_BYTES, "little")[: piece.length - half]
    whole = memoryview(text)
    centre = text.find(anchor, half)
    while centre >= 0 and digest(whole[centre - half :][: piece.length]) != piece.text:
        centre = text.find(anchor, centre + 1)
    return centre >= 0
