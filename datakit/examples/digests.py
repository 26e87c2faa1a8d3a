"""What `verify --source` remembers of the examples, to compare them with the sources afterwards.

A document's pieces lie scattered over the shards. Only each piece's length and hash is kept, 48 bytes in all. The
sources are then read once, and each document is checked against its pieces.
"""

import array
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np
import xxhash

from datakit.arrays.kernels import Array
from datakit.arrays.ragged import offsets_of

_ANCHOR_BYTES = 7


class PieceDigest(msgspec.Struct, gc=False):
    number: int
    length: int  # Of its text, in bytes.
    text: int  # A hash.
    repository: int  # A hash of its name, or 0 if that is not compared.
    anchor: int  # The bytes at its center, by which an excerpt is found in its document.


def digest(data: bytes | memoryview) -> int:
    """A hash of 63 bits, which fits an int64."""
    return xxhash.xxh3_64_intdigest(data) >> 1


def repository_digest(name: bytes) -> int:
    return digest(name) if name else 0


class DigestTables(NamedTuple):
    """All are of int64."""

    named: Array  # A row for each piece: the hash of its source, and then its `PieceDigest`.
    marks: Array  # A row for each mark: the hash of its source, and its value.
    unnamed: Array
    snippets: Array

    @classmethod
    def join(cls, parts: Sequence["DigestTables"]) -> "DigestTables":
        """Sorted for `DigestIndex`. Tables with rows are stored by column, so that the first can be searched."""
        named, marks, unnamed, snippets = (np.concatenate(own) for own in zip(*parts, strict=True))
        named = np.asfortranarray(named[np.lexsort((named[:, 1], named[:, 0]))])
        marks = np.asfortranarray(marks[np.argsort(marks[:, 0], kind="stable")])
        return cls(named, marks, np.sort(unnamed), np.unique(snippets))


class DigestWriter:
    """Collects the digests of one task's examples."""

    def __init__(self, has_moved: bool) -> None:
        # Sources that have moved may have other names, so then repositories are not compared.
        self._repository = (lambda name: 0) if has_moved else repository_digest
        self._named = array.array("q")
        self._marks = array.array("q")
        self._unnamed = array.array("q")
        self._snippets: set[int] = set()

    def add(self, source: str, number: int, text: bytes, repository: bytes = b"") -> None:
        center = len(text) // 2
        anchor = int.from_bytes(text[center : center + _ANCHOR_BYTES], "little")
        row = [digest(source.encode()), number, len(text), digest(text), self._repository(repository), anchor]
        self._named.fromlist(row)

    def add_marks(self, source: str, marks: list[int]) -> None:
        """Any numbers about this document. `DigestIndex.marks` gives them back."""
        key = digest(source.encode())
        for mark in marks:
            self._marks.extend((key, mark))

    def add_unnamed(self, text: bytes, repository: bytes) -> None:
        """A piece whose source the shard does not name. It can be found only by its text."""
        self._unnamed.append(digest(text) ^ self._repository(repository))

    def add_snippet(self, text: bytes) -> None:
        """A text that some document must hold. Unlike a piece, it may stand in any number of examples."""
        self._snippets.add(digest(text))

    def tables(self) -> DigestTables:
        named = np.array(self._named, np.int64).reshape(-1, 1 + len(PieceDigest.__struct_fields__))
        marks = np.array(self._marks, np.int64).reshape(-1, 2)
        return DigestTables(named, marks, np.array(self._unnamed, np.int64), np.array(list(self._snippets), np.int64))


class DigestIndex:
    """One task's look-ups in the joined tables. It lists the unnamed pieces and the snippets that it has found."""

    def __init__(self, tables: DigestTables) -> None:
        self.found_unnamed: list[int] = []
        self.found_snippets: list[int] = []
        self.has_snippets = len(tables.snippets) > 0
        self._tables = tables
        self._pieces: dict[str, list[PieceDigest]] = {}

    def look_up(self, sources: list[str]) -> None:
        """Find the pieces of a batch of documents at once, for `pieces` to give."""
        named = self._tables.named
        keys = np.array([digest(source.encode()) for source in sources], np.int64)
        firsts = named[:, 0].searchsorted(keys)
        counts = named[:, 0].searchsorted(keys, "right") - firsts
        edges = offsets_of(counts)
        rows = np.repeat(firsts - edges[:-1], counts) + np.arange(edges[-1])
        pieces = list(map(PieceDigest, *named[rows, 1:].T.tolist()))
        ranges = itertools.pairwise(edges.tolist())
        self._pieces = {source: pieces[first:stop] for source, (first, stop) in zip(sources, ranges, strict=True)}

    def pieces(self, source: str) -> list[PieceDigest]:
        """The pieces that name this source, sorted by their number."""
        return self._pieces[source]

    def marks(self, source: str) -> list[int]:
        sources, marks = self._tables.marks.T
        key = digest(source.encode())
        return list(marks[sources.searchsorted(key) : sources.searchsorted(key, "right")].tolist())

    def find_unnamed(self, text: bytes, repository: bytes) -> bool:
        key = digest(text) ^ repository_digest(repository)
        is_there = contains(self._tables.unnamed, key)
        if is_there:
            self.found_unnamed.append(key)
        return is_there

    def find_snippet(self, text: bytes) -> None:
        if contains(self._tables.snippets, digest(text)):
            self.found_snippets.append(digest(text))


def contains(sorted_keys: Array, key: int) -> bool:
    place = sorted_keys.searchsorted(key)
    return bool(place < len(sorted_keys) and sorted_keys[place] == key)


def pieces_match(pieces: list[PieceDigest], text: bytes, may_stop_early: bool = False) -> bool:
    """Whether the pieces are this text, in order and with nothing left out."""
    position = 0
    for number, piece in enumerate(pieces):
        if piece.number != number or digest(text[position : position + piece.length]) != piece.text:
            return False
        position += piece.length
    return bool(pieces) and (position == len(text) or may_stop_early)


def is_excerpt(piece: PieceDigest, text: bytes) -> bool:
    """Whether the piece stands anywhere in the text. It is tried at each place where the text has its anchor."""
    half = piece.length // 2
    anchor = piece.anchor.to_bytes(_ANCHOR_BYTES, "little")[: piece.length - half]
    whole = memoryview(text)
    center = text.find(anchor, half)
    while center >= 0 and digest(whole[center - half :][: piece.length]) != piece.text:
        center = text.find(anchor, center + 1)
    return center >= 0
