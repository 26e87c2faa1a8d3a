"""Comparing what the examples spell with the sources: each document is in the shards, or listed as dropped."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from datakit.arrays.kernels import Array
from datakit.kinds.base import Document, Mismatch, Undoer
from datakit.kinds.digests import Digests, Tables, digest, holds
from datakit.kinds.repository.names import repositories_and_paths
from datakit.kinds.settings import MakingSettings
from datakit.shards.names import DROPPED
from datakit.sources.corpus import SourcePortion


class Comparison:
    """Of one draw with one task's documents, which come one by one."""

    def __init__(self, draw: int, tables: Tables, dropped: Array, any_group: bool) -> None:
        self.rebuilt = 0
        self.pieces_claimed = 0
        self.problems: list[str] = []
        self._draw = draw
        self._digests = Digests(tables, any_group)
        self._dropped = dropped

    def compare(self, document: Document, undoer: Undoer[Any], settings: MakingSettings) -> None:
        pieces = len(self._digests.pieces(document.source))
        self.pieces_claimed += pieces
        may_be_unsampled = self._draw > 0 and not undoer.keeps_all_text
        if not pieces and (may_be_unsampled or holds(self._dropped, digest(document.source.encode()))):
            return
        try:
            matches = undoer.matches(document, settings, self._digests)
        except Mismatch as mismatch:
            self._report(document.source, str(mismatch))
            return
        if matches:
            self.rebuilt += 1
        elif pieces:
            self._report(document.source, "differs from what the shards hold. Has it changed since they were made?")
        else:
            self._report(document.source, f"is in the sources, and neither in the shards nor in {DROPPED}.")

    def found(self) -> list[Array]:
        """The unnamed pieces, and the quotes."""
        return [np.array(self._digests.found_unnamed, np.int64), np.array(self._digests.found_quotes, np.int64)]

    def _report(self, subject: str, problem: str) -> None:
        self.problems.append(_worded(subject, self._draw, problem))


def unclaimed(folder: str, draw: int, tables: Tables, pieces_claimed: int, found: list[list[Array]]) -> list[str]:
    """The problems that show only once all documents are compared. `found` is that of each task."""
    problems = []
    if len(tables.named) > pieces_claimed:
        problems.append(f"{len(tables.named) - pieces_claimed:,} examples are from no document of the sources.")
    in_examples = Counter(tables.unnamed.tolist())
    in_sources = Counter(key for unnamed, _ in found for key in unnamed.tolist())
    quotes_left = np.setdiff1d(tables.quotes, np.concatenate([tables.quotes[:0], *(quotes for _, quotes in found)]))
    strangers = (in_examples - in_sources).total() + len(quotes_left)
    if strangers:
        problems.append(f"{strangers:,} files in its examples are not in the sources.")
    repeats = (in_sources - in_examples).total()
    if repeats:
        problems.append(f"{repeats:,} files are in the sources more often than in its examples.")
    return [_worded(folder, draw, problem) for problem in problems]


def _worded(subject: str, draw: int, problem: str) -> str:
    return f"{subject} (draw {draw}): {problem}" if draw else f"{subject}: {problem}"


def documents_of(portion: SourcePortion, prefix: str) -> Iterator[Document]:
    for batch in portion.read():
        sources = [prefix + source for source in batch["source"].to_pylist()]
        repositories, paths = repositories_and_paths(batch)
        yield from map(Document, sources, batch["content"].to_pylist(), repositories, paths)
