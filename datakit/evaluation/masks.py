"""A span as one model is asked for it: with as much of the text around it as fits the prompt."""

import bisect
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from datakit.evaluation.askers import Asker, Prompt
from datakit.evaluation.documents import Document
from datakit.evaluation.neighbours import Neighbours
from datakit.evaluation.spans import Lines, Span
from datakit.infilling.requests import SNIPPET_SHARE, Snippet

_FIRST_CONTEXT_LINES = 16


class Lengths(NamedTuple):
    """The most tokens in each."""

    prompt: int
    answer: int


class Mask(NamedTuple):
    document: Document
    line: int  # Where the middle starts, from 1.
    prefix: str
    middle: str
    suffix: str
    prompt: Prompt


class DrawnMasks(NamedTuple):
    by_asker: list[list[Mask]]  # All have the same spans.
    too_long: int  # Spans that were passed over.


def draw_masks(
    spans: Iterable[tuple[Document, Span]],
    count: int | None,
    askers: Sequence[Asker],
    lengths: Lengths,
    neighbours: Neighbours | None = None,
) -> DrawnMasks:
    """The first `count` spans that every asker can ask for."""
    by_asker: list[list[Mask]] = [[] for _ in askers]
    too_long = 0
    for document, span in spans:
        snippets = neighbours.snippets(document, *span) if neighbours else []
        surroundings = _Surroundings(document, span)
        masks = [surroundings.mask(asker, lengths, snippets) for asker in askers]
        fitting = [mask for mask in masks if mask]
        if len(fitting) < len(askers):
            too_long += 1
            continue
        for own, mask in zip(by_asker, fitting, strict=True):
            own.append(mask)
        if len(by_asker[0]) == count:
            break
    return DrawnMasks(by_asker, too_long)


class _Surroundings:
    def __init__(self, document: Document, span: Span) -> None:
        self._document = document
        self._start, self._stop = span
        self._lines = _lines_of(document.text)
        self._lines_before = self._lines.line_of(self._start)
        last_line = self._lines.line_of(max(self._stop - 1, self._start))
        self._lines_after = max(self._lines.count - 1 - last_line, 0)

    def mask(self, asker: Asker, lengths: Lengths, snippets: list[Snippet]) -> Mask | None:
        """With as many whole lines around it as fit in the prompt. None if the span or its own lines do not fit.

        The number of lines is doubled until the prompt is too long, which keeps a huge file from being tokenized
        whole. A binary search below that number then finds the most that fit.
        """
        middle = self._document.text[self._start : self._stop].decode()
        if len(asker.encode(middle)) >= lengths.answer:  # The stop token needs a place too.
            return None
        snippets = _fitting(snippets, asker, int(SNIPPET_SHARE * lengths.prompt))
        lines_after = self._lines_after if asker.sees_suffix else 0

        @functools.cache
        def with_context(lines: int) -> Mask:
            prefix, suffix = self._context(lines, lines_after)
            prompt = asker.prompt(prefix, suffix, snippets)
            return Mask(self._document, self._lines_before + 1, prefix, middle, suffix, prompt)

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


_lines_of = functools.lru_cache(maxsize=256)(Lines)


def _fitting(snippets: list[Snippet], asker: Asker, room: int) -> list[Snippet]:
    """The best that fit in `room` tokens, the very best last, as in training."""
    bare = len(asker.prompt("", "", []).ids)
    count = len(snippets)
    while count and len(asker.prompt("", "", snippets[:count]).ids) - bare > room:
        count -= 1
    return snippets[:count][::-1]
