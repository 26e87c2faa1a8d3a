"""Reading editor examples back. Each must be a true excerpt of its document, and each snippet a part of another."""

import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from datakit.arrays.kernels import Array
from datakit.arrays.ragged import from_texts
from datakit.errors import UsageError
from datakit.infilling.formats import MIDDLE, PREFIX, SUFFIX
from datakit.infilling.related import cut_chunks
from datakit.infilling.requests import UNNAMED_SNIPPET, RequestLayout, as_served
from datakit.infilling.undoing import Reading, Stretch
from datakit.kinds.base import Document
from datakit.kinds.digests import Digests, Notes, is_excerpt
from datakit.kinds.editor.serving import ServedEncoder
from datakit.kinds.infill import InfillUndoer, has_sound_labels
from datakit.kinds.settings import InfillCommand
from datakit.shards.examples import Example
from datakit.shards.schema import IGNORED


@dataclass(frozen=True)
class EditorReading(Reading):
    layout: RequestLayout
    snippets: list[Stretch]  # One for each, or one for all where no sentinel parts them.


class EditorUndoer(InfillUndoer):
    keeps_all_text = False

    @functools.cached_property
    def _layouts(self) -> list[RequestLayout]:
        layouts = []
        for format in self.formats:
            try:
                layouts.append(ServedEncoder(self.encoder, format).layout)
            except UsageError:  # The format is that of other examples in a mix.
                continue
        return layouts

    def read(self, example: Example) -> EditorReading | None:
        for layout in self._layouts:
            earlier = _earlier_middles(example, layout)
            plain = _without(example, earlier) if earlier else example
            reading = self._read_as(plain.ids, layout)
            if reading and has_sound_labels(plain, reading):
                return _with_earlier(reading, earlier) if earlier else reading
        return None

    def _read_as(self, ids: Array, layout: RequestLayout) -> EditorReading | None:
        """The prompt is found from the end, by its number of sentinels. The snippets are what lies before it."""
        prompt = 0
        if layout.is_llama_cpp:
            own_sentinels = layout.fixed_length - len(layout.opening) - len(layout.before_file)
            positions = self.reader.sentinel_positions(ids, 0)
            if len(positions) < own_sentinels:
                return None
            prompt = int(positions[-own_sentinels])
        start = len(layout.opening)
        stop = prompt - len(layout.before_file)
        if stop < start or ids[:start].tolist() != layout.opening or ids[stop:prompt].tolist() != layout.before_file:
            return None
        text_start = self.reader.text_start(ids[prompt:])
        reading = None if text_start is None else self.reader.read_from(ids, prompt + text_start)
        snippets = self._snippets(ids[:stop], start, layout)
        if reading is None or snippets is None or not reading.infilled:
            return None
        if reading.stretches[-1].segments[-1] != SUFFIX:  # It has several spans.
            return None
        return EditorReading(reading.stretches, True, layout, snippets)

    def _snippets(self, ids: Array, start: int, layout: RequestLayout) -> list[Stretch] | None:
        if start == len(ids):
            return []
        sentinels = self.reader.sentinel_positions(ids, start).tolist()
        if ids[start : start + len(layout.before_snippet)].tolist() != layout.before_snippet:
            return None
        if not layout.names_snippets:
            return None if sentinels else [Stretch(start, len(ids), [])]
        if (ids[sentinels] != layout.before_snippet[0]).any():
            return None
        return [Stretch(first + 1, stop, []) for first, stop in zip(sentinels, [*sentinels[1:], len(ids)], strict=True)]

    def roles(self, reading: Reading) -> dict[int, str]:
        assert isinstance(reading, EditorReading)
        return super().roles(reading) | {snippet.start: "snippet" for snippet in reading.snippets}

    def note(self, example: Example, reading: Reading, notes: Notes) -> None:
        assert isinstance(reading, EditorReading)
        texts = [self._own_text(example.ids, stretch, reading.layout) for stretch in reading.stretches]
        notes.add(example.source, example.piece, b"".join(texts))
        for snippet in self._snippet_texts(example.ids, reading):
            notes.add_quote(snippet)

    def _own_text(self, ids: Array, stretch: Stretch, layout: RequestLayout) -> bytes:
        """Without the spaces that the server adds."""
        text = self.spell(ids[stretch.start : stretch.stop])
        if stretch.segments == [MIDDLE]:
            return text
        text = self._without_space(text)
        if stretch.segments == [PREFIX] and layout.is_llama_cpp and b"\n" in text:
            lines, newline, line = text.rpartition(b"\n")
            return lines + newline + self._without_space(line)
        return text

    def _snippet_texts(self, ids: Array, reading: EditorReading) -> Iterator[bytes]:
        marker = as_served(UNNAMED_SNIPPET, self.encoder.leading_space).encode()
        for stretch in reading.snippets:
            text = self.spell(ids[stretch.start : stretch.stop])
            texts = [text.partition(b"\n")[2]] if reading.layout.names_snippets else text.split(marker)[1:]
            yield from map(self._without_space, texts)

    def _without_space(self, text: bytes) -> bytes:
        return text.removeprefix(b" ") if self.encoder.leading_space else text

    def matches(self, document: Document, settings: InfillCommand, digests: Digests) -> bool:
        pieces = digests.pieces(document.source)
        if not pieces or [piece.number for piece in pieces] != list(range(len(pieces))):
            return False
        for text in self._texts(document.text):
            if all(is_excerpt(piece, text) for piece in pieces):
                self._claim_snippets(text, digests)
                return True
        return False

    def _texts(self, text: str) -> Iterator[bytes]:
        """The text, and then what the tokenizer makes of it."""
        yield text.encode()
        yield self.spell(self.encoder.encode(from_texts([text]), follows_cut=True).values)

    def _claim_snippets(self, text: bytes, digests: Digests) -> None:
        if not digests.has_quotes:
            return
        chunks = cut_chunks(from_texts([text]), np.ones(1, bool))
        for start, stop in zip(chunks.starts.tolist(), chunks.stops.tolist(), strict=True):
            digests.find_quote(text[start:stop])


def _earlier_middles(example: Example, layout: RequestLayout) -> list[Stretch]:
    """The trained tokens after each of the middle's sentinels but the last."""
    if example.labels is None or not layout.is_llama_cpp:
        return []
    starts = (np.flatnonzero(example.ids == layout.prompt[-1]) + 1).tolist()
    is_ignored = example.labels == IGNORED
    return [Stretch(start, start + int(is_ignored[start:].argmax()), [MIDDLE]) for start in starts[:-1]]


def _with_earlier(reading: EditorReading, earlier: list[Stretch]) -> EditorReading | None:
    """The reading with its prefix divided. None unless the earlier middles lie in it, and none is empty."""
    prefix, *others = reading.stretches
    stretches = []
    done = prefix.start
    for middle in earlier:
        if not done < middle.start < middle.stop <= prefix.stop:
            return None
        stretches += [Stretch(done, middle.start - 1, [PREFIX]), middle]
        done = middle.stop
    return dataclasses.replace(reading, stretches=[*stretches, Stretch(done, prefix.stop, [PREFIX]), *others])


def _without(example: Example, earlier: list[Stretch]) -> Example:
    """The example as if its earlier middles, and their sentinels, were plain text of the prefix."""
    assert example.labels is not None
    ids = example.ids.copy()
    labels = example.labels.copy()
    for start, stop, _ in earlier:
        ids[start - 1] = ids[start]
        labels[start:stop] = IGNORED
    return example._replace(ids=ids, labels=labels)
