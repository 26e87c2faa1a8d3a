"""Syntax spans: a whole node or a run of sibling nodes. They lie inside a piece, but the whole file is parsed."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tree_sitter import Node, Tree

from datakit.arrays.kernels import Array
from datakit.arrays.randomness import uniform
from datakit.examples.infill.parsing import is_small_error, parse_file
from datakit.examples.infill.spans import NO_CUT, choose_spans, lowest_cuts
from datakit.examples.pieces import SYNTAX_COUNTERS
from datakit.examples.settings import SYNTAX
from datakit.tokenization.tokens import Tokens

Span = tuple[int, int]
Random = Callable[[], float]

_TRIES = 16  # At one node. The second half of them takes a node of any length.
_TRIES_PER_SPAN = 4  # At a node that touches no earlier span.
_SHORTEST_LIMIT = 12  # The least of the limits that are drawn for a span's bytes. Nodes may be shorter still.
_DEEPEST = 64
_RUN_SHARE = 0.5
_BLOCK_BYTES = (1 << 18, 1 << 15, 1 << 12)


def parse(data: bytes, language: str | None, path: str | None = None) -> Tree | None:
    """None if the language has no grammar, or the file is mostly errors or too hard to parse."""
    found = parse_file(data, language, path)
    return None if isinstance(found, str) else found


def choose_nodes(root: Node, start: int, stop: int, random: Random, longest: int | None = None) -> Span | None:
    """The bytes of a named node or a run of siblings, free of errors and within `start:stop`; None if none is found.

    1. Draw a place, and a limit on the length that is as likely to be short as long on a log scale.
    2. Descend to the largest node at that place within the limit.
    3. Half the time, add the following siblings that also fit.
    """
    longest = max(longest or stop - start, _SHORTEST_LIMIT)
    for turn in range(_TRIES):
        place = start + int(random() * (stop - start))
        limit = stop - start
        if turn < _TRIES // 2:
            limit = int(_SHORTEST_LIMIT * (longest / _SHORTEST_LIMIT) ** random())
        wants_run = random() < _RUN_SHARE
        too_long = root.descendant_for_byte_range(place, min(place + limit + 1, root.end_byte)) or root
        cursor = too_long.walk()
        if not _descend(cursor, place, limit, start, stop):
            continue
        begin, end = cursor.node.byte_range  # type: ignore[union-attr]
        if wants_run:
            end = _end_of_run(cursor, min(stop, begin + limit))
        return begin, end
    return None


def _descend(cursor: Any, place: int, limit: int, start: int, stop: int) -> bool:
    """Move the cursor down to the first named node at or after `place` that can be a span. False if there is none."""
    node = cursor.node
    for _ in range(_DEEPEST):
        if is_small_error(node) or cursor.goto_first_child_for_byte(place) is None:
            return False
        while not cursor.node.is_named:
            if not cursor.goto_next_sibling():
                return False
        node = cursor.node
        begin, end = node.byte_range
        if start <= begin < end <= min(stop, begin + limit) and not node.has_error:
            return True
    return False


def _end_of_run(cursor: Any, stop: int) -> int:
    """Where the cursor's node and its following siblings end, as far as they have no errors and end by `stop`."""
    end: int = cursor.node.end_byte
    while cursor.goto_next_sibling():
        node = cursor.node
        if node.end_byte > stop or node.has_error:
            break
        if node.is_named:
            end = node.end_byte
    return end


class _NodeFinder:
    """Finds the smallest node around each of a file's pieces.

    A search from the root takes as long as the tree is deep, which for `a + b + ...` is as long as the file. So the
    nodes around blocks of falling sizes are kept, and each search starts at the node of the last larger block.
    """

    def __init__(self, tree: Tree) -> None:
        self._root = tree.root_node
        self._blocks: dict[Span, Node] = {}

    def around(self, start: int, stop: int) -> Node:
        node = self._root
        for size in _BLOCK_BYTES:
            block = (start - start % size, min(stop + -stop % size, self._root.end_byte))
            if block not in self._blocks:
                self._blocks[block] = node.descendant_for_byte_range(*block) or node
            if stop <= block[1]:
                node = self._blocks[block]
        return node.descendant_for_byte_range(start, stop) or node


def _choose_separate(above: Node, start: int, stop: int, count: int, random: Random) -> list[Span]:
    """Up to `count` spans that do not touch, in order."""
    spans: list[Span] = []
    for _ in range(_TRIES_PER_SPAN * count):
        span = choose_nodes(above, start, stop, random, (stop - start) // count)
        if span and all(span[1] < begin or end < span[0] for begin, end in spans):
            spans.append(span)
        if len(spans) == count or not spans:
            break
    return sorted(spans)


class SyntaxSpans:
    """Chooses the spans of one batch. It parses only documents with a piece in syntax mode.

    Trees are many times the size of their text, so none is kept. The few pieces that are drawn again are parsed again.
    """

    def __init__(self, languages: Sequence[str | None], paths: Sequence[str | None]) -> None:
        self._languages = languages
        self._paths = paths
        self._without_tree: dict[int, str] = {}  # Each such document's reason.
        self._without_node: set[tuple[int, int]] = set()  # Each such piece's document and number.

    def __call__(self, tokens: Tokens, pieces: Array, attempt: int) -> Array:
        cuts = choose_spans(tokens, pieces, attempt)  # A piece for which no node is found keeps these character spans.
        lowest = lowest_cuts(tokens, pieces).tolist()
        documents = pieces["document"].tolist()
        in_syntax_mode = np.flatnonzero(pieces["mode"] == SYNTAX).tolist()
        for document, indices in itertools.groupby(in_syntax_mode, documents.__getitem__):
            tree = self._parse(tokens, document)
            offset = int(tokens.texts.offsets[document])
            for i in indices:
                spans = self._spans(tree, pieces[i], lowest[i], offset, attempt)
                if spans:
                    cuts[i] = NO_CUT
                    cuts[i, : 2 * len(spans)] = [offset + cut for span in spans for cut in span]
            del tree  # The next tree can then use its memory.
        return cuts

    def _parse(self, tokens: Tokens, document: int) -> _NodeFinder | None:
        if document in self._without_tree:
            return None
        found = parse_file(tokens.texts.item(document).tobytes(), self._languages[document], self._paths[document])
        if isinstance(found, str):
            self._without_tree[document] = found
            return None
        return _NodeFinder(found)

    def _spans(self, tree: _NodeFinder | None, piece: Any, lowest: int, offset: int, attempt: int) -> list[Span]:
        """A piece's spans in the bytes of its document, which starts at `offset` in the batch."""
        spans = []
        if tree:
            draws = map(functools.partial(uniform, piece["key"]), itertools.count((attempt + 1) * SYNTAX_COUNTERS))
            start = lowest - offset
            stop = int(piece["end"]) - offset
            spans = _choose_separate(tree.around(start, stop), start, stop, int(piece["spans"]), draws.__next__)
        name = (int(piece["document"]), int(piece["number"]))
        if spans:
            self._without_node.discard(name)
        else:
            self._without_node.add(name)
        return spans

    def counts(self) -> dict[str, int]:
        reasons = Counter(f"documents.{reason}" for reason in self._without_tree.values())
        return {**reasons, "examples.syntax_fallback": len(self._without_node)}
