"""Building many editor examples at once. A column holds one part of every example, such as its suffix, as ids."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from datakit.arrays.copying import copy_ranges, take_ranges
from datakit.arrays.kernels import Array
from datakit.arrays.ragged import Ragged, from_texts, offsets_of, read_only, to_numpy
from datakit.examples.editor.cursors import Cursors, wants_snippets
from datakit.examples.editor.related import NO_CHUNK, SnippetIndex
from datakit.examples.editor.requests import UNNAMED_SNIPPET, as_served, request_layout
from datakit.examples.formats import Format
from datakit.shards.examples import IGNORED
from datakit.tokenization.encoder import Encoder
from datakit.tokenization.tokens import Tokens


class IdColumn(NamedTuple):
    """Example `i` has the `lengths[i]` ids from `ids[starts[i]]` on."""

    ids: Array  # uint32
    starts: Array
    lengths: Array
    is_exact: Array  # Whether they decode to the example's text. A normalizer might change it at its edges.
    is_constant: bool = False  # Each example has all of `ids`, or none.
    is_trained: bool = False

    def take(self, items: Array | slice, present: Array | bool = True) -> "IdColumn":
        """A column of these items, each left empty where it is not `present`."""
        is_exact = self.is_exact[items] | np.logical_not(present)
        return self._replace(starts=self.starts[items], lengths=self.lengths[items] * present, is_exact=is_exact)

    def trained(self) -> "IdColumn":
        return self._replace(is_trained=True)


def constant_column(ids: list[int], present: Array) -> IdColumn:
    starts = np.zeros(len(present), np.int64)
    lengths = present * np.int64(len(ids))
    return IdColumn(np.array(ids, np.uint32), starts, lengths, np.ones(len(present), bool), is_constant=True)


def join_columns(columns: list[IdColumn], dtype: np.dtype, has_labels: bool) -> tuple[Ragged, Array | None]:
    """Each example's parts end to end and, if wanted, labels that leave out the columns that are not trained."""
    offsets = offsets_of(np.sum([column.lengths for column in columns], axis=0))
    ids = np.empty(offsets[-1], np.uint32)
    labels = np.full(offsets[-1], IGNORED, np.int32) if has_labels else None
    places = offsets[:-1].copy()
    for column in columns:
        copy_ranges(column.ids, column.starts, column.lengths, ids, places)
        if labels is not None and column.is_trained:
            copy_ranges(column.ids, column.starts, column.lengths, labels, places)
        places += column.lengths
    return Ragged(ids.astype(dtype, copy=False), offsets), labels


class RequestEncoder:
    """Tokenizes the texts `data[starts[i]:stops[i]]` of many requests as the server does: each alone."""

    def __init__(self, encoder: Encoder, format: Format) -> None:
        self._encoder = encoder
        self.layout = request_layout(format, encoder.tokenizer, self._encode_one)

    def request_column(self, data: Array, starts: Array, stops: Array) -> IdColumn:
        """Texts that the editor sends. They get a leading space if the tokenizer adds one."""
        if not self._encoder.leading_space:
            return self.plain_column(data, starts, stops)
        spaces = (stops > starts).astype(np.int64)
        offsets = offsets_of(spaces + stops - starts)
        spaced = np.full(offsets[-1], ord(" "), np.uint8)
        copy_ranges(data, starts, stops - starts, spaced, offsets[:-1] + spaces)
        return self._column(Ragged(read_only(spaced), offsets))

    def plain_column(self, data: Array, starts: Array, stops: Array) -> IdColumn:
        """Texts that never get a leading space, such as those that the model writes."""
        return self._column(take_ranges(data, starts, stops - starts))

    def _column(self, texts: Ragged) -> IdColumn:
        ids, is_exact = self._encoder.encode_fragments(texts, np.ones(texts.size, bool))
        return IdColumn(ids.values, ids.offsets[:-1], ids.lengths, is_exact)

    def _encode_one(self, text: str) -> list[int]:
        served = from_texts([as_served(text, self._encoder.leading_space)])
        return list(self._encoder.encode(served, follows_cut=True).values.tolist())


class SnippetColumns(NamedTuple):
    columns: list[IdColumn]
    lengths: Array  # Each example's tokens in all these columns.
    quoted: Array  # [example, snippet]: the document that it comes from, or -1.


def snippet_columns(
    batch: pa.RecordBatch, tokens: Tokens, cursors: Cursors, encoder: RequestEncoder, room: int
) -> SnippetColumns:
    """The best snippets that fit `room` tokens. The best comes last, since a server that lacks room drops the first.

    Only a batch that was regrouped by repository, and so has the column `section`, gets any.
    """
    no_snippets = SnippetColumns([], np.zeros_like(cursors.starts), np.empty((len(cursors.starts), 0), np.int64))
    if "section" not in batch.schema.names:
        return no_snippets
    paths = [path or "" for path in batch["path"].to_pylist()]
    has_span = np.bincount(cursors.documents, minlength=len(batch)) > 0
    quotable = has_span & ~_looks_like_two_snippets(batch, paths, encoder)
    index = SnippetIndex(tokens.texts, paths, to_numpy(batch["section"]), quotable)
    if len(index.chunks.starts) == 0:
        return no_snippets
    picked = index.pick(cursors.documents, cursors.starts, cursors.stops)
    picked[~wants_snippets(cursors)] = NO_CHUNK

    # Each chunk and each path is tokenized once, however many examples quote it.
    used, places = np.unique(np.maximum(picked, 0), return_inverse=True)
    places = places.reshape(picked.shape)
    texts = encoder.request_column(tokens.texts.values, index.chunks.starts[used], index.chunks.stops[used])
    path_lines = from_texts(path + "\n" if encoder.layout.names_snippets else "" for path in paths)
    names = encoder.request_column(path_lines.values, path_lines.offsets[:-1], path_lines.offsets[1:])
    quoted = index.chunks.documents[used][places]

    costs = len(encoder.layout.before_snippet) + names.lengths[quoted] + texts.lengths[places]
    present = (picked != NO_CHUNK) & (np.cumsum(costs, axis=1) <= room)
    columns = []
    for rank in reversed(range(picked.shape[1])):
        columns.append(constant_column(encoder.layout.before_snippet, present[:, rank]))
        columns.append(names.take(quoted[:, rank], present[:, rank]))
        columns.append(texts.take(places[:, rank], present[:, rank]))
    return SnippetColumns(columns, (costs * present).sum(axis=1), np.where(present, quoted, -1))


def _looks_like_two_snippets(batch: pa.RecordBatch, paths: list[str], encoder: RequestEncoder) -> Array:
    """The documents whose path or text holds what separates snippets, so that they could not be read back."""
    if encoder.layout.names_snippets:
        return np.array(["\n" in path for path in paths], bool)
    separator = UNNAMED_SNIPPET.strip().encode()
    return np.array([separator in text.as_buffer().to_pybytes() for text in batch["content"]], bool)
