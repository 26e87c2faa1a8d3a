"""Reading editor examples back. Each must be a true excerpt of its document, and each snippet a part of another."""

import contextlib
import functools

import numpy as np
from msgspec.structs import replace

from datakit.arrays.ragged import from_texts
from datakit.errors import UsageError
from datakit.examples.digests import DigestIndex, DigestWriter, is_excerpt
from datakit.examples.editor.columns import RequestEncoder
from datakit.examples.editor.related import cut_chunks
from datakit.examples.editor.requests import UNNAMED_SNIPPET, RequestLayout, as_served
from datakit.examples.formats import MIDDLE, PREFIX, SUFFIX
from datakit.examples.infill.reading import InfillReader, has_valid_labels
from datakit.examples.reading import IndexedExample, OriginalDocument, ParsedExample, TextRange
from datakit.examples.settings import InfillCommand
from datakit.shards.examples import IGNORED


class ParsedRequest(ParsedExample):
    layout: RequestLayout
    snippets: list[TextRange]  # One for each, or one for all where no sentinel separates them.
    file_start: int  # The position after the snippets and the request's opening.


class EditorReader(InfillReader):
    keeps_all_text = False

    @functools.cached_property
    def _layouts(self) -> list[RequestLayout]:
        layouts = []
        for format in self.formats:
            with contextlib.suppress(UsageError):  # The format is that of other examples in a mix.
                layouts.append(RequestEncoder(self.encoder, format).layout)
        return layouts

    def read(self, example: IndexedExample) -> ParsedRequest | None:
        for layout in self._layouts:
            earlier = _earlier_middles(example, layout)
            plain = _without_earlier(example, earlier) if earlier else example
            parsed = self._parse_request(plain, layout)
            if parsed and (has_valid_labels(plain, parsed) or _trains_on_file(example, parsed)):
                return _with_earlier(parsed, earlier) if earlier else parsed
        return None

    def _parse_request(self, example: IndexedExample, layout: RequestLayout) -> ParsedRequest | None:
        """The file's part is found from the end, by its number of sentinels. The snippets are what lies before it."""
        ids = example.ids
        file_start = 0
        if layout.is_llama_cpp:
            own_sentinels = layout.fixed_length - len(layout.opening) - len(layout.before_file)
            if len(example.sentinels) < own_sentinels:
                return None
            file_start = example.sentinels[-own_sentinels]
        start = len(layout.opening)
        stop = file_start - len(layout.before_file)
        if (
            stop < start
            or [*ids[:start].tolist(), *ids[stop:file_start].tolist()] != layout.opening + layout.before_file
        ):
            return None
        parsed = self.parse(example, self.after_bos(example, file_start))
        snippets = _snippets(example, start, stop, layout)
        if parsed is None or snippets is None or not parsed.infilled:
            return None
        if parsed.ranges[-1].segments[-1] != SUFFIX:  # It has several spans.
            return None
        return ParsedRequest(parsed.ranges, True, layout, snippets, file_start)

    def roles(self, parsed: ParsedExample) -> dict[int, str]:
        assert isinstance(parsed, ParsedRequest)
        return super().roles(parsed) | {snippet.start: "snippet" for snippet in parsed.snippets}

    def record(self, example: IndexedExample, parsed: ParsedExample, digests: DigestWriter) -> None:
        assert isinstance(parsed, ParsedRequest)
        texts = [self._file_text(example, each, parsed.layout) for each in parsed.ranges]
        digests.add(example.source, example.piece, b"".join(texts))
        separator = as_served(UNNAMED_SNIPPET, self.encoder.leading_space).encode()
        for each in parsed.snippets:
            text = example.text([each])
            snippets = [text.partition(b"\n")[2]] if parsed.layout.names_snippets else text.split(separator)[1:]
            for snippet in snippets:
                digests.add_snippet(self._without_space(snippet))

    def _file_text(self, example: IndexedExample, part: TextRange, layout: RequestLayout) -> bytes:
        """Without the leading spaces that the server adds."""
        text = example.text([part])
        if part.segments == [MIDDLE]:
            return text
        text = self._without_space(text)
        if part.segments == [PREFIX] and layout.is_llama_cpp and b"\n" in text:
            lines, newline, line = text.rpartition(b"\n")
            return lines + newline + self._without_space(line)
        return text

    def _without_space(self, text: bytes) -> bytes:
        return text.removeprefix(b" ") if self.encoder.leading_space else text

    def matches(self, document: OriginalDocument, settings: InfillCommand, digests: DigestIndex) -> bool:
        pieces = digests.pieces(document.source)
        if not pieces or [piece.number for piece in pieces] != list(range(len(pieces))):
            return False
        text = document.text.encode()
        if not all(is_excerpt(piece, text) for piece in pieces):
            text = self.as_tokenized(document.text, follows_cut=True)
            if not all(is_excerpt(piece, text) for piece in pieces):
                return False
        if digests.has_snippets:
            chunks = cut_chunks(from_texts([text]), np.ones(1, bool))
            for start, stop in zip(chunks.starts.tolist(), chunks.stops.tolist(), strict=True):
                digests.find_snippet(text[start:stop])
        return True


def _snippets(example: IndexedExample, start: int, stop: int, layout: RequestLayout) -> list[TextRange] | None:
    """The snippets in `ids[start:stop]`. None if that holds anything else."""
    if start == stop:
        return []
    sentinels = [position for position in example.sentinels if start <= position < stop]
    if example.ids[start:stop][: len(layout.before_snippet)].tolist() != layout.before_snippet:
        return None
    if not layout.names_snippets:
        return None if sentinels else [TextRange(start, stop, [])]
    if (example.ids[sentinels] != layout.before_snippet[0]).any():
        return None
    return [TextRange(first + 1, last, []) for first, last in zip(sentinels, [*sentinels[1:], stop], strict=True)]


def _trains_on_file(example: IndexedExample, parsed: ParsedRequest) -> bool:
    """Whether the labels are those of --train-on file."""
    assert example.labels is not None
    is_ignored = example.labels == IGNORED
    return bool(is_ignored[: parsed.file_start].all() and not is_ignored[parsed.file_start :].any())


def _earlier_middles(example: IndexedExample, layout: RequestLayout) -> list[TextRange]:
    """The trained tokens after each of the middle's sentinels but the last."""
    if example.labels is None or not layout.is_llama_cpp:
        return []
    starts = (np.flatnonzero(example.ids == layout.prompt[-1]) + 1).tolist()
    is_ignored = example.labels == IGNORED
    return [TextRange(start, start + int(is_ignored[start:].argmax()), [MIDDLE]) for start in starts[:-1]]


def _without_earlier(example: IndexedExample, earlier: list[TextRange]) -> IndexedExample:
    """The example as if its earlier middles, and their sentinels, were plain text of the prefix."""
    assert example.labels is not None
    labels = example.labels.copy()
    for middle in earlier:
        labels[middle.start : middle.stop] = IGNORED
    sentinels = sorted(set(example.sentinels) - {middle.start - 1 for middle in earlier})
    return replace(example, labels=labels, sentinels=sentinels, sentinel_ids=example.ids[sentinels].tolist())


def _with_earlier(parsed: ParsedRequest, earlier: list[TextRange]) -> ParsedRequest | None:
    """With the prefix divided at the earlier middles. None unless they lie in it, and none is empty."""
    prefix, *others = parsed.ranges
    ranges = []
    done = prefix.start
    for middle in earlier:
        if not done < middle.start < middle.stop <= prefix.stop:
            return None
        ranges += [TextRange(done, middle.start - 1, [PREFIX]), middle]
        done = middle.stop
    return replace(parsed, ranges=[*ranges, TextRange(done, prefix.stop, [PREFIX]), *others])
