"""Documents into editor examples.

1. Choose several spans in each document.
2. With `--context related`, pick snippets of other files for each, within a share of the row.
3. Give each span the window of its file that the rest of the row holds.
4. With `--middles`, choose earlier middles in the window.
5. Tokenize every text alone, as the server does, and lay the ids out as it does.

Steps 2 and 3 count in the tokens of the uncut files, and leave a margin for the cuts. The rare example that is too long
all the same is left out: it is only a sample.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from datakit import documents
from datakit.arrays.copying import take
from datakit.arrays.kernels import Array
from datakit.arrays.ragged import Ragged, from_column, offsets_of
from datakit.arrays.randomness import content_keys, seed_key
from datakit.arrays.tokens import Tokens
from datakit.errors import UsageError
from datakit.filters.rules import filter_documents
from datakit.infilling.cursors import MOST_MIDDLE_BYTES, Cursors, choose_cursors
from datakit.infilling.earlier import EarlierMiddles, choose_earlier, wants_earlier
from datakit.infilling.formats import Format
from datakit.infilling.requests import SNIPPET_SHARE, Field
from datakit.infilling.windows import Windows, choose_windows
from datakit.kinds.editor.columns import Column, constant_column, join_columns
from datakit.kinds.editor.serving import ServedEncoder
from datakit.kinds.editor.snippets import Snippets, no_snippets, related_snippets
from datakit.kinds.pieces import filter_by_tokens
from datakit.kinds.settings import InfillCommand
from datakit.shards.examples import Examples
from datakit.shards.ledger import Ledger
from datakit.shards.schema import id_dtype
from datakit.tokenization.encoder import Encoder

NO_SPAN = "no_span"

_CUT_MARGIN = 6  # Tokens.
_EARLIER_MIDDLE_TOKENS = 4  # Its sentinel, and what the cuts at its line, its start and its end add.
_MOST_EARLIER_SHARE = 0.3  # Of the row. Lines have several tokens, so this is enough for one in every line.
_LEAST_ROOM = 16
_MIDDLE_BYTES_FOR_TOKEN = 2  # So that in a short row the middle leaves room for its context.


class _Drafts(NamedTuple):
    columns: list[Column]
    fit: Array  # Whether each example fits the row, and its ids spell its texts.


class EditorMaker:
    def __init__(self, encoder: Encoder, settings: InfillCommand, format: Format) -> None:
        self._encoder = encoder
        self._served = ServedEncoder(encoder, format)
        self._settings = settings
        seq_len = settings.example.seq_len
        self._room = seq_len - self._served.layout.fixed_length - _CUT_MARGIN
        if self._room < _LEAST_ROOM:
            least = seq_len - self._room + _LEAST_ROOM
            raise UsageError(
                f"--seq-len {seq_len} leaves no room for text between the sentinels. Give at least {least}."
            )
        if settings.infill.context == "related" and not self._served.layout.is_llama_cpp:
            raise UsageError(
                f"--context related follows llama.cpp, which cannot send the format {format.name}. "
                "Add --preset editor, or choose a format with three sentinels, such as qwen."
            )
        if settings.infill.middles > 1 and not (format.has_three_sentinels and format.is_suffix_first):
            raise UsageError(
                f"--middles needs the middle's sentinel right after the prefix, which the format {format.name} lacks. "
                "For a model that already infills, leave it out."
            )
        self._earlier_count = settings.infill.middles - 1
        self._earlier_room = min(_EARLIER_MIDDLE_TOKENS * self._earlier_count, int(_MOST_EARLIER_SHARE * self._room))

    def screen(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        if self._settings.infill.context == "related":
            return batch  # They were screened before they were regrouped.
        return filter_documents(batch, self._settings.filters)

    def make(self, batch: pa.RecordBatch, ledger: Ledger) -> Examples:
        tokens = self._encoder.tokenize(from_column(batch["content"]), follows_cut=True)
        batch = filter_by_tokens(batch, tokens.ids.lengths, self._settings)

        keys = content_keys(*tokens.texts, seed_key(self._settings.run.seed))
        most_bytes = min(MOST_MIDDLE_BYTES, _MIDDLE_BYTES_FOR_TOKEN * self._room)
        cursors = choose_cursors(tokens.texts, keys, documents.is_kept(batch), most_bytes)
        if "run" in batch.schema.names:
            snippets = related_snippets(batch, tokens, cursors, self._served, int(SNIPPET_SHARE * self._room))
        else:
            snippets = no_snippets(len(cursors.starts))
        rooms = self._room - snippets.lengths
        if self._earlier_count:
            rooms -= self._earlier_room * wants_earlier(cursors.keys)
        windows = choose_windows(tokens, cursors, rooms)
        earlier = choose_earlier(tokens.texts.values, cursors, windows, self._earlier_count)
        drafts = self._draft(tokens.texts, cursors, windows, snippets, earlier)
        kept = np.flatnonzero(_with_kept_lenders(drafts.fit, cursors.documents, snippets.lenders, len(batch)))

        has_labels = self._settings.infill.train_on == "middle"
        dtype = id_dtype(self._encoder.tokenizer.vocab_size)
        ids, labels = join_columns(drafts.columns, kept, dtype, has_labels)
        examples_by_document = np.bincount(cursors.documents[kept], minlength=len(batch))
        batch = documents.drop(batch, examples_by_document == 0, NO_SPAN)
        ledger.settle(batch)
        self._count_tokens(ledger, drafts.columns, kept, has_labels)
        _count_coverage(ledger, tokens, examples_by_document > 0, cursors, windows, earlier, kept)
        ledger.add("examples.spans", len(kept) + np.count_nonzero((earlier.stops > earlier.starts)[kept]))
        if self._settings.infill.context == "related":
            ledger.add("examples.with_snippets", np.count_nonzero(snippets.lengths[kept]))
        sources = take(from_column(batch["source"]), cursors.documents[kept])
        numbers = np.arange(len(kept)) - offsets_of(examples_by_document)[cursors.documents[kept]]
        return Examples(ids, sources, numbers.astype(np.int32), labels)

    def _draft(
        self, texts: Ragged, cursors: Cursors, windows: Windows, snippets: Snippets, earlier: EarlierMiddles
    ) -> _Drafts:
        """Every span's example, as the columns of its layout."""
        layout = self._served.layout
        line_starts = windows.lines if layout.is_llama_cpp else cursors.starts
        asking_lines = np.column_stack([earlier.lines, line_starts])
        bounds = {
            Field.PREFIX: (windows.starts, asking_lines[:, 0]),
            Field.LINE: (line_starts, cursors.starts),
            Field.SUFFIX: (cursors.stops, windows.stops),
        }
        everywhere = np.ones(len(cursors.starts), bool)
        columns = [constant_column(layout.opening, everywhere), *snippets.columns]
        columns.append(constant_column(layout.before_file, everywhere))
        for item in layout.prompt:
            if item is Field.LINE and self._earlier_count:
                columns += self._earlier_columns(texts.values, earlier, asking_lines[:, 1:])
            if isinstance(item, Field):
                columns.append(self._served.request_column(texts.values, *bounds[item]))
            else:
                columns.append(constant_column([item], everywhere))
        columns.append(self._served.answer_column(texts.values, cursors.starts, cursors.stops))
        columns.append(constant_column(layout.ending[:1], everywhere)._replace(is_answer=True))
        columns.append(constant_column(layout.ending[1:], everywhere))

        fit = np.sum([column.lengths for column in columns], axis=0) <= self._settings.example.seq_len
        for column in columns:
            fit &= column.is_exact
        return _Drafts(columns, fit)

    def _earlier_columns(self, data: Array, earlier: EarlierMiddles, next_lines: Array) -> list[Column]:
        """For each earlier middle: its line up to the cursor, the sentinel, itself, and the text up to the next."""
        sentinel = self._served.layout.prompt[-1]
        assert isinstance(sentinel, int)
        lines = self._served.request_column(data, earlier.lines.ravel(), earlier.starts.ravel())
        sentinels = constant_column([sentinel], (earlier.stops > earlier.starts).ravel())
        middles = self._served.answer_column(data, earlier.starts.ravel(), earlier.stops.ravel())
        between = self._served.plain_column(data, earlier.stops.ravel(), next_lines.ravel())
        count = self._earlier_count
        return [column.every(first, count) for first in range(count) for column in (lines, sentinels, middles, between)]

    def _count_tokens(self, ledger: Ledger, columns: list[Column], kept: Array, has_labels: bool) -> None:
        special_ids = self._encoder.tokenizer.special_ids
        total = sum(int(column.lengths[kept].sum()) for column in columns)
        sentinels = 0
        for column in columns:
            if column.is_constant:
                sentinels += np.isin(column.ids, special_ids).sum() * np.count_nonzero(column.lengths[kept])
        ledger.add("examples.total", len(kept))
        ledger.add("examples.infilled", len(kept))
        ledger.add("tokens.source", total - sentinels)
        ledger.add("tokens.sentinels", sentinels)
        if has_labels:
            ledger.add("tokens.trained", sum(int(column.lengths[kept].sum()) for column in columns if column.is_answer))


def _with_kept_lenders(wanted: Array, owners: Array, lenders: Array, document_count: int) -> Array:
    """Leave out the examples that quote a document which has no example itself, and so counts as dropped."""
    while True:
        is_kept = np.append(np.bincount(owners[wanted], minlength=document_count) > 0, True)  # The last is for -1.
        sound = wanted & is_kept[lenders].all(axis=1)
        if (sound == wanted).all():
            return sound
        wanted = sound


def _count_coverage(
    ledger: Ledger,
    tokens: Tokens,
    is_kept: Array,
    cursors: Cursors,
    windows: Windows,
    earlier: EarlierMiddles,
    kept: Array,
) -> None:
    ledger.add("documents.changed_by_tokenizer", (tokens.changed & is_kept).sum())
    ledger.add("coverage.bytes", tokens.texts.lengths[is_kept].sum())
    ledger.add("coverage.shown", _union_length(windows.starts[kept], windows.stops[kept]))
    starts = np.append(cursors.starts[kept], earlier.starts[kept])
    stops = np.append(cursors.stops[kept], earlier.stops[kept])
    ledger.add("coverage.middles", _union_length(starts, stops))


def _union_length(starts: Array, stops: Array) -> int:
    order = np.argsort(starts, kind="stable")
    reach = np.maximum.accumulate(stops[order])
    reach_before = np.concatenate([[0], reach])[:-1]
    return int(np.maximum(reach - np.maximum(starts[order], reach_before), 0).sum())
