"""What to mask in a document. It depends on the text and the seed alone, so all models get the same spans."""

import bisect
import functools
import random
import re
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from datakit.arrays.ragged import from_texts
from datakit.evaluation.documents import Document
from datakit.infilling import syntax
from datakit.infilling.cursors import choose_cursors

Span = tuple[int, int]  # In bytes.

MOST_LINES = 8
_WORD = re.compile(rb"[0-9A-Za-z\x80-\xff]")  # A lone brace is too easy to tell models apart.
_CURSOR_DRAWS = 32  # Each gives a few cursors.


class Lines:
    """A document's lines. Line `n`, from 0, is the bytes from `edges[n]` to `edges[n + 1]`."""

    def __init__(self, text: bytes) -> None:
        line_ends = {match.end() for match in re.finditer(b"\n", text)}
        self.edges = sorted({0, *line_ends, len(text)})
        self.count = len(self.edges) - 1

    def line_of(self, byte: int) -> int:
        return bisect.bisect_right(self.edges, byte) - 1


class SpanDrawer:
    def __init__(self, document: Document) -> None:
        self.document = document
        self._text = document.text
        self._lines = Lines(document.text)

    @functools.cached_property
    def _tree(self) -> Any:
        document = self.document
        return syntax.parse(document.text, document.language, document.path) if document.language else None

    def spans(self, task: str) -> Iterator[Span]:
        """The task's spans in a random order, each once."""
        rng = random.Random(f"{self.document.key} {task}")
        if task == "syntax":
            nodes = sorted(set(self._syntax_nodes()))
            yield from rng.sample(nodes, len(nodes))
            return
        if task == "cursor":
            yield from self._cursor_spans(rng)
            return
        for first in rng.sample(range(self._lines.count), self._lines.count):
            if not self._is_code(first):
                continue
            candidates = [first] if task == "line" else range(first + 1, min(first + MOST_LINES, self._lines.count))
            last_lines = [line for line in candidates if not self._is_blank(line)]
            if last_lines:
                yield self._lines.edges[first], self._lines.edges[rng.choice(last_lines) + 1]

    def _cursor_spans(self, rng: random.Random) -> Iterator[Span]:
        """From a place where people stop typing to the end of its line, without the line's ending."""
        seen = set()
        for _ in range(_CURSOR_DRAWS):
            keys = np.array([rng.getrandbits(64)], np.uint64)
            cursors = choose_cursors(from_texts([self._text]), keys, np.ones(1, bool)).starts.tolist()
            for cursor in rng.sample(cursors, len(cursors)):
                line = self._lines.line_of(cursor)
                stop = cursor + len(self._text[cursor : self._lines.edges[line + 1]].rstrip(b"\r\n"))
                if cursor not in seen and self._is_code(line) and _WORD.search(self._text, cursor, stop):
                    seen.add(cursor)
                    yield cursor, stop

    def _is_blank(self, line: int) -> bool:
        return not self._text[self._lines.edges[line] : self._lines.edges[line + 1]].strip()

    def _is_code(self, line: int) -> bool:
        """Comments are known only where there is a tree. A licence header would be the easiest mask of all."""
        word = _WORD.search(self._text, self._lines.edges[line], self._lines.edges[line + 1])
        if word is None:
            return False
        node = self._tree.root_node.descendant_for_byte_range(*word.span()) if self._tree else None
        while node:
            if "comment" in node.type:
                return False
            node = node.parent
        return True

    def _syntax_nodes(self) -> Iterator[Span]:
        """Named nodes of several parts and at most MOST_LINES lines: expressions, statements, short definitions."""
        waiting = list(self._tree.root_node.named_children) if self._tree else []
        while waiting:
            node = waiting.pop()
            if "comment" in node.type:
                continue
            waiting += node.named_children
            start, stop = node.byte_range
            is_short = self._lines.line_of(stop - 1) - self._lines.line_of(start) < MOST_LINES
            if node.child_count > 1 and is_short and not node.has_error and _WORD.search(self._text, start, stop):
                yield start, stop


def spans_in_turn(drawers: list[SpanDrawer], task: str) -> Iterator[tuple[Document, Span]]:
    """One span from each document in turn, so that large files do not dominate."""
    turns = deque((drawer.document, drawer.spans(task)) for drawer in drawers)
    while turns:
        document, spans = turns.popleft()
        span = next(spans, None)
        if span is not None:
            turns.append((document, spans))
            yield document, span
