"""Picking snippets of a repository's other files that are related to the text before a cursor.

Files are cut into chunks of ten lines. A chunk's score is BM25 over identifiers, with the ten lines up to the cursor as
the query, and is multiplied by 1.5 in the cursor's own folder. This is CrossCodeEval's retriever with paths added.
How snippets are picked in training matters little (arXiv 2510.13697), so it stays simple.
"""

import posixpath
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from datakit.arrays.kernels import Array, kernel
from datakit.arrays.ragged import Ragged
from datakit.arrays.utf8 import FIRST_NON_ASCII
from datakit.examples.infill.spans import lines_after, lines_before

MOST_SNIPPETS = 5
NO_CHUNK = -1

_CHUNK_LINES = 10
_LONGEST_CHUNK = 2000  # Bytes. Longer ones are data or minified code, and are never picked.
_TERM_BITS = 18  # Identifiers are hashed to so many bits.
_SHORTEST_TERM = 3
_MOST_CHUNKS_FOR_TERM = 64  # A commoner identifier says little. Leaving it out limits the work for a query.
_SAME_FOLDER_FACTOR = 1.5
_BM25_K1 = 1.2
_BM25_B = 0.75
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_IS_WORD = np.array([byte >= FIRST_NON_ASCII or chr(byte).isalnum() or chr(byte) == "_" for byte in range(256)])


class Chunks(NamedTuple):
    documents: Array
    starts: Array  # Offsets into the batch's bytes.
    stops: Array


class _IndexedFiles(NamedTuple):
    texts: Ragged
    repositories: Array  # Each file's, as a number.
    folders: Array
    chunks: Chunks
    # The term `t` is in the chunks `listed[offsets[t]:offsets[t + 1]]`, and adds those `scores` to theirs.
    offsets: Array
    listed: Array
    scores: Array


class SnippetIndex:
    """An index of a batch of files. A file gets snippets only from those with the same number in `repositories`."""

    def __init__(self, texts: Ragged, paths: Sequence[str], repositories: Array, quotable: Array) -> None:
        """`quotable` tells which documents may be quoted."""
        numbers: dict[str, int] = {}
        folders = np.array([numbers.setdefault(posixpath.dirname(path), len(numbers)) for path in paths])
        self.chunks = cut_chunks(texts, quotable)
        postings = _index(texts.values, self.chunks)
        self._files = _IndexedFiles(texts, repositories.astype(np.int64), folders, self.chunks, *postings)

    def pick(self, documents: Array, starts: Array, stops: Array) -> Array:
        """For each span, `MOST_SNIPPETS` numbers of chunks, the best first, padded with NO_CHUNK."""
        return _pick(self._files, documents, starts, stops)


@kernel
def cut_chunks(texts: Ragged, wanted: Array) -> Chunks:
    data, offsets = texts
    chunks = []
    for document in np.flatnonzero(wanted):
        start = offsets[document]
        while start < offsets[document + 1]:
            stop = lines_after(data, start, offsets[document + 1], _CHUNK_LINES)
            if stop - start <= _LONGEST_CHUNK:
                chunks.append((document, start, stop))
            start = stop
    columns = np.array(chunks).T.copy()
    return Chunks(columns[0], columns[1], columns[2])


@kernel
def _terms(text: Array, out: Array) -> int:
    """Write the hash of each identifier to `out`, and return their number."""
    count = 0
    length = 0
    value = np.uint64(0)
    for at in range(len(text) + 1):
        if at < len(text) and _IS_WORD[text[at]]:
            value = (value + np.uint64(text[at])) * _HASH_MULTIPLIER
            length += 1
        elif length:
            out[count] = value >> np.uint64(64 - _TERM_BITS)
            count += length >= _SHORTEST_TERM
            length = 0
            value = np.uint64(0)
    return count


@kernel
def _index(data: Array, chunks: Chunks) -> tuple[Array, Array, Array]:
    """An inverted index.

    1. List each chunk's terms, and count in how many chunks each term is.
    2. Give each term that is rare enough its range of the postings.
    3. Fill in the chunks, with how often each has the term.
    4. Turn those counts into BM25 scores.
    """
    count = len(chunks.starts)
    terms = np.empty(len(data) // _SHORTEST_TERM + 2, np.int32)
    term_offsets = np.zeros(count + 1, np.int64)
    frequencies = np.zeros(1 << _TERM_BITS, np.int32)
    last_chunk = np.full(1 << _TERM_BITS, NO_CHUNK, np.int32)
    for chunk in range(count):
        first = term_offsets[chunk]
        term_offsets[chunk + 1] = first + _terms(data[chunks.starts[chunk] : chunks.stops[chunk]], terms[first:])
        for term in terms[first : term_offsets[chunk + 1]]:
            frequencies[term] += last_chunk[term] != chunk
            last_chunk[term] = chunk

    offsets = np.zeros(len(frequencies) + 1, np.int64)
    for term in range(len(frequencies)):
        offsets[term + 1] = offsets[term] + (frequencies[term] if frequencies[term] <= _MOST_CHUNKS_FOR_TERM else 0)

    listed = np.empty(offsets[-1], np.int32)
    scores = np.zeros(offsets[-1], np.float64)
    ends = offsets[:-1].copy()
    for chunk in range(count):
        for term in terms[term_offsets[chunk] : term_offsets[chunk + 1]]:
            if frequencies[term] > _MOST_CHUNKS_FOR_TERM:
                continue
            if ends[term] == offsets[term] or listed[ends[term] - 1] != chunk:
                listed[ends[term]] = chunk
                ends[term] += 1
            scores[ends[term] - 1] += 1

    mean_length = max(term_offsets[-1], 1) / max(count, 1)
    for term in np.flatnonzero(frequencies):
        rarity = np.log(1 + (count - frequencies[term] + 0.5) / (frequencies[term] + 0.5))
        for place in range(offsets[term], offsets[term + 1]):
            length = (term_offsets[listed[place] + 1] - term_offsets[listed[place]]) / mean_length
            times = scores[place]
            scores[place] = rarity * times * (_BM25_K1 + 1) / (times + _BM25_K1 * (1 - _BM25_B + _BM25_B * length))
    return offsets, listed, scores


@kernel
def _pick(files: _IndexedFiles, documents: Array, starts: Array, stops: Array) -> Array:
    """For each span: add up the scores of the chunks that share a term with its query, and keep the best."""
    data, offsets = files.texts
    chunks = files.chunks
    picked = np.full((len(documents), MOST_SNIPPETS), NO_CHUNK, np.int64)
    best = np.empty(MOST_SNIPPETS, np.float64)
    totals = np.zeros(len(chunks.starts), np.float64)
    touched = np.empty(len(chunks.starts), np.int64)
    terms = np.empty(_LONGEST_CHUNK, np.int32)
    last_span = np.full(1 << _TERM_BITS, -1, np.int32)  # The last to ask for each term, which counts once in a query.
    for span in range(len(documents)):
        own = documents[span]
        query = lines_before(data, starts[span], max(offsets[own], starts[span] - _LONGEST_CHUNK), _CHUNK_LINES)
        touched_count = 0
        for term in terms[: _terms(data[query : starts[span]], terms)]:
            if last_span[term] == span:
                continue
            last_span[term] = span
            for place in range(files.offsets[term], files.offsets[term + 1]):
                chunk = files.listed[place]
                if totals[chunk] == 0:
                    touched[touched_count] = chunk
                    touched_count += 1
                totals[chunk] += files.scores[place]

        best[:] = 0
        for chunk in touched[:touched_count]:
            other = chunks.documents[chunk]
            score = totals[chunk] * (_SAME_FOLDER_FACTOR if files.folders[other] == files.folders[own] else 1.0)
            totals[chunk] = 0
            if score <= best[-1] or other == own or files.repositories[other] != files.repositories[own]:
                continue
            if not _gives_answer_away(data, offsets, own, starts[span], stops[span], chunks, chunk):
                _insert(best, picked[span], score, chunk)
    return picked


@kernel
def _insert(scores: Array, items: Array, score: float, item: int) -> None:
    """Keep both in descending order of the scores. The last falls out."""
    place = len(scores) - 1
    while place > 0 and scores[place - 1] < score:
        scores[place] = scores[place - 1]
        items[place] = items[place - 1]
        place -= 1
    scores[place] = score
    items[place] = item


@kernel
def _gives_answer_away(
    data: Array, offsets: Array, own: int, start: int, stop: int, chunks: Chunks, chunk: int
) -> bool:
    """Whether the chunk has a line of the answer between that line's own neighbors, as a copy of the file would."""
    other = chunks.documents[chunk]
    line = lines_before(data, start, offsets[own], 1)
    while line <= stop and line < offsets[own + 1]:
        before = lines_before(data, line, offsets[own], 2)
        place = data[before : lines_after(data, line, offsets[own + 1], 2)]
        theirs = chunks.starts[chunk]
        while theirs < chunks.stops[chunk]:
            first = theirs - (line - before)
            if first >= offsets[other] and _starts_with(data[first : offsets[other + 1]], place):
                return True
            theirs = lines_after(data, theirs, chunks.stops[chunk], 1)
        line = lines_after(data, line, offsets[own + 1], 1)
    return False


@kernel
def _starts_with(text: Array, start: Array) -> bool:
    same = 0
    while same < min(len(start), len(text)) and text[same] == start[same]:
        same += 1
    return same == len(start)
