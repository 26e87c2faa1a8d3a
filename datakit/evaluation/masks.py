"""What to mask in a document, and how much of the text around it goes into each model's prompt."""

import bisect
import functools
import random
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from datakit.arrays.ragged import from_texts
from datakit.evaluation.documents import RelatedFiles, SourceFile, Span
from datakit.evaluation.prompts import InfillPrompting, Prompt, Prompting
from datakit.examples.editor.cursors import choose_cursors
from datakit.examples.editor.requests import SNIPPET_SHARE, Snippet
from datakit.examples.infill import syntax

_MOST_LINES = 8
_WORD = re.compile(rb"[0-9A-Za-z\x80-\xff]")  # A mask needs one: a lone brace is too easy to tell models apart.
_CURSOR_DRAWS = 32  # Each gives a few cursors.
_FIRST_CONTEXT_LINES = 16


class Lengths(NamedTuple):
    """The most tokens in a prompt and in an answer."""

    prompt: int
    answer: int


class Mask(NamedTuple):
    """A span, as one model is prompted for it."""

    task: str
    document: SourceFile
    line: int  # Where the middle starts, from 1.
    prefix: str
    middle: str
    suffix: str
    prompt: Prompt


class _LineIndex:
    """A document's lines. Line `n`, from 0, is the bytes from `edges[n]` to `edges[n + 1]`."""

    def __init__(self, text: bytes) -> None:
        line_ends = {match.end() for match in re.finditer(b"\n", text)}
        self.edges = sorted({0, *line_ends, len(text)})
        self.count = len(self.edges) - 1

    def line_of(self, byte: int) -> int:
        return bisect.bisect_right(self.edges, byte) - 1


class SpanDrawer:
    """The spans of one document. They depend on its text and the seed alone, so all models get the same."""

    def __init__(self, document: SourceFile) -> None:
        self.document = document
        self._text = document.text
        self._lines = _LineIndex(document.text)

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
            candidates = [first] if task == "line" else range(first + 1, min(first + _MOST_LINES, self._lines.count))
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
        """Comments are known only where there is a tree. A license header would be the easiest mask of all."""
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
        """Named nodes of several parts and at most _MOST_LINES lines: expressions, statements, short definitions."""
        waiting = list(self._tree.root_node.named_children) if self._tree else []
        while waiting:
            node = waiting.pop()
            if "comment" in node.type:
                continue
            waiting += node.named_children
            start, stop = node.byte_range
            is_short = self._lines.line_of(stop - 1) - self._lines.line_of(start) < _MOST_LINES
            if node.child_count > 1 and is_short and not node.has_error and _WORD.search(self._text, start, stop):
                yield start, stop


def spans_in_turn(drawers: list[SpanDrawer], task: str) -> Iterator[tuple[SourceFile, Span]]:
    """One span from each document in turn, so that large files do not dominate."""
    turns = deque((drawer.document, drawer.spans(task)) for drawer in drawers)
    while turns:
        document, spans = turns.popleft()
        span = next(spans, None)
        if span is not None:
            turns.append((document, spans))
            yield document, span


def draw_masks(
    task: str,
    spans: Iterable[tuple[SourceFile, Span]],
    count: int | None,
    promptings: Sequence[Prompting],
    lengths: Lengths,
    related: RelatedFiles | None = None,
) -> tuple[list[list[Mask]], int]:
    """The first `count` spans that fit every model, each as a mask for each model, and how many were too long."""
    drawn = []
    too_long = 0
    for document, span in spans:
        snippets = related.snippets(document, span) if related else []
        surroundings = _Surroundings(task, document, span)
        masks = [surroundings.mask(prompting, lengths, snippets) for prompting in promptings]
        fitting = [mask for mask in masks if mask]
        if len(fitting) < len(promptings):
            too_long += 1
            continue
        drawn.append(fitting)
        if len(drawn) == count:
            break
    return drawn, too_long


class _Surroundings:
    def __init__(self, task: str, document: SourceFile, span: Span) -> None:
        self._task = task
        self._document = document
        self._start, self._stop = span
        self._lines = _lines_of(document.text)
        self._lines_before = self._lines.line_of(self._start)
        last_line = self._lines.line_of(max(self._stop - 1, self._start))
        self._lines_after = max(self._lines.count - 1 - last_line, 0)

    def mask(self, prompting: Prompting, lengths: Lengths, snippets: list[Snippet]) -> Mask | None:
        """The mask, with as many whole lines around it as fit. None if the span or its own lines do not fit.

        The number of lines is doubled until the prompt is too long, which keeps a huge file from being tokenized
        whole. A binary search below that number then finds the most that fit.
        """
        middle = self._document.text[self._start : self._stop].decode()
        if len(prompting.prompter.encode(middle)) >= lengths.answer:  # The stop token needs a place too.
            return None
        snippets = _fitting_snippets(snippets, prompting, int(SNIPPET_SHARE * lengths.prompt))
        lines_after = self._lines_after if isinstance(prompting, InfillPrompting) else 0

        @functools.cache
        def with_context(lines: int) -> Mask:
            prefix, suffix = self._context(lines, lines_after)
            prompt = prompting.prompt(prefix, suffix, snippets)
            return Mask(self._task, self._document, self._lines_before + 1, prefix, middle, suffix, prompt)

        def is_too_long(lines: int) -> bool:
            return len(with_context(lines).prompt.ids) > lengths.prompt

        if is_too_long(0):
            return None
        available = self._lines_before + lines_after
        limit = _FIRST_CONTEXT_LINES
        while limit <= available and not is_too_long(limit):
            limit *= 2
        fewest_too_long = bisect.bisect_left(range(min(limit, available + 1)), True, key=is_too_long)
        return with_context(fewest_too_long - 1)

    def _context(self, lines: int, most_after: int) -> tuple[str, str]:
        """The prefix and the suffix: two lines before for each one after, and all on one side once the other ends."""
        after = min(max(lines // 3, lines - self._lines_before), most_after)
        before = min(lines - after, self._lines_before)
        prefix_start = self._lines.edges[self._lines_before - before]
        suffix_stop = self._lines.edges[self._lines.count - self._lines_after + after]
        text = self._document.text
        return text[prefix_start : self._start].decode(), text[self._stop : suffix_stop].decode()


_lines_of = functools.lru_cache(maxsize=256)(_LineIndex)


def _fitting_snippets(snippets: list[Snippet], prompting: Prompting, room: int) -> list[Snippet]:
    """The best snippets that fit in `room` tokens, the very best last, as in training."""
    bare = len(prompting.prompt("", "", []).ids)
    count = len(snippets)
    while count and len(prompting.prompt("", "", snippets[:count]).ids) - bare > room:
        count -= 1
    return snippets[:count][::-1]
