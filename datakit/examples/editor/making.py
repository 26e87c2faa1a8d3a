"""Making editor examples from a batch of documents.

1. Choose several cursors in each document, each with its middle.
2. With `--context related`, pick snippets of other files for each, within a share of the row.
3. Give each cursor the window of its file that the rest of the row holds.
4. With `--middles`, choose earlier middles in the window.
5. Tokenize every text alone, as the server does, and lay the ids out as it does.

Steps 2 and 3 count in the tokens of the uncut files, and leave a margin for the cuts. The rare example that is too long
all the same is left out, since these examples are only samples of their files.
"""

import numpy as np
import pyarrow as pa

from datakit import documents
from datakit.arrays.copying import take
from datakit.arrays.kernels import Array
from datakit.arrays.ragged import from_column, offsets_of
from datakit.errors import UsageError
from datakit.examples.editor.columns import IdColumn, RequestEncoder, constant_column, join_columns, snippet_columns
from datakit.examples.editor.cursors import (
    Cursors,
    EarlierMiddles,
    Windows,
    choose_cursors,
    choose_earlier,
    choose_windows,
    wants_earlier,
)
from datakit.examples.editor.reading import EditorReader
from datakit.examples.editor.requests import SNIPPET_SHARE, RequestField
from datakit.examples.formats import Format
from datakit.examples.infill.making import BaseMaker, InfillKind
from datakit.examples.kind import Maker
from datakit.examples.settings import InfillCommand
from datakit.shards.examples import Examples
from datakit.shards.ledger import Ledger
from datakit.tokenization.encoder import Encoder

_CUT_MARGIN = 6  # Tokens.
_EARLIER_MIDDLE_TOKENS = 4  # Its sentinel, and what the cuts at its line, its start and its end add.
_MOST_EARLIER_SHARE = 0.3  # Of the row. Lines have several tokens, so this is enough for a middle in every line.
_LEAST_ROOM = 16
_MIDDLE_BYTES_FOR_TOKEN = 2  # So that in a short row the middle leaves room for its context.


class EditorKind(InfillKind):
    reader = EditorReader

    def maker(self, encoder: Encoder) -> Maker:
        return EditorMaker(encoder, self.settings, self.format)


class EditorMaker(BaseMaker[InfillCommand]):
    def __init__(self, encoder: Encoder, settings: InfillCommand, format: Format) -> None:
        super().__init__(encoder, settings)
        self._requests = RequestEncoder(encoder, format)
        overhead = self._requests.layout.fixed_length + _CUT_MARGIN
        self.check_seq_len(overhead + _LEAST_ROOM)
        if settings.infill.context == "related" and not self._requests.layout.is_llama_cpp:
            raise UsageError(
                f"--context related follows llama.cpp, which cannot send the format {format.name}. "
                "Add --preset editor, or choose a format with three sentinels, such as qwen."
            )
        if settings.infill.middles > 1 and not (format.has_three_sentinels and format.is_suffix_first):
            raise UsageError(
                f"--middles needs a format that puts the suffix first, and {format.name} does not. "
                "For a model that already infills, leave it out."
            )
        self._room = settings.example.seq_len - overhead
        self._earlier_count = settings.infill.middles - 1
        self._earlier_room = min(_EARLIER_MIDDLE_TOKENS * self._earlier_count, int(_MOST_EARLIER_SHARE * self._room))

    def make(self, batch: pa.RecordBatch, ledger: Ledger) -> Examples:
        tokens = self.encoder.tokenize(from_column(batch["content"]), follows_cut=True)
        batch = self.filter_by_tokens(batch, tokens)
        most_bytes = _MIDDLE_BYTES_FOR_TOKEN * self._room
        cursors = choose_cursors(tokens.texts, self.keys(tokens.texts), documents.is_kept(batch), most_bytes)
        snippets = snippet_columns(batch, tokens, cursors, self._requests, int(SNIPPET_SHARE * self._room))
        rooms = self._room - snippets.lengths - self._earlier_room * wants_earlier(cursors)
        windows = choose_windows(tokens, cursors, rooms)
        earlier = choose_earlier(tokens.texts.values, cursors, windows, self._earlier_count)
        columns = self._columns(tokens.texts.values, cursors, windows, snippets.columns, earlier)

        fits = np.sum([column.lengths for column in columns], axis=0) <= self.seq_len
        fits &= np.all([column.is_exact for column in columns], axis=0)
        kept = np.flatnonzero(_without_dropped_quotes(fits, cursors.documents, snippets.quoted, len(batch)))
        columns = [column.take(kept) for column in columns]
        ids, labels = join_columns(columns, self.dtype, has_labels=self.settings.infill.train_on != "all")

        owners = cursors.documents[kept]
        example_counts = np.bincount(owners, minlength=len(batch))
        batch = documents.drop(batch, example_counts == 0, "no_span")
        self.record(ledger, batch, tokens, owners, ids.lengths)
        self.count(ledger, ids, labels, self._count_sentinels(columns))
        ledger.add("coverage.bytes", tokens.texts.lengths[example_counts > 0].sum())
        _count_spans(ledger, cursors, windows, earlier, kept)
        if self.settings.infill.context == "related":
            ledger.add("examples.with_snippets", np.count_nonzero(snippets.lengths[kept]))
        numbers = np.arange(len(kept)) - offsets_of(example_counts)[owners]
        return Examples(ids, take(from_column(batch["source"]), owners), numbers.astype(np.int32), labels)

    def _columns(
        self, data: Array, cursors: Cursors, windows: Windows, snippets: list[IdColumn], earlier: EarlierMiddles
    ) -> list[IdColumn]:
        """The parts of every cursor's example, in the order of the request's layout."""
        layout = self._requests.layout
        last_line = windows.lines if layout.is_llama_cpp else cursors.starts
        line_starts = np.column_stack([earlier.lines, last_line])  # Of each line that has a middle.
        bounds = {
            RequestField.PREFIX: (windows.starts, line_starts[:, 0]),
            RequestField.LINE: (last_line, cursors.starts),
            RequestField.SUFFIX: (cursors.stops, windows.stops),
        }
        always = np.ones(len(cursors.starts), bool)
        own_file = []
        for item in layout.prompt:
            if item is RequestField.LINE and self._earlier_count:
                own_file += self._earlier_columns(data, earlier, line_starts[:, 1:])
            if isinstance(item, RequestField):
                own_file.append(self._requests.request_column(data, *bounds[item]))
            else:
                own_file.append(constant_column([item], always))
        own_file.append(self._requests.plain_column(data, cursors.starts, cursors.stops).trained())
        own_file.append(constant_column(layout.ending[:1], always).trained())
        own_file.append(constant_column(layout.ending[1:], always))
        if self.settings.infill.train_on == "file":
            own_file = [column.trained() for column in own_file]
        opening = constant_column(layout.opening, always)
        return [opening, *snippets, constant_column(layout.before_file, always), *own_file]

    def _earlier_columns(self, data: Array, earlier: EarlierMiddles, next_lines: Array) -> list[IdColumn]:
        """For each earlier middle: its line up to the cursor, the sentinel, itself, and the text up to the next."""
        sentinel = self._requests.layout.prompt[-1]
        assert isinstance(sentinel, int)
        parts = [
            self._requests.request_column(data, earlier.lines.ravel(), earlier.starts.ravel()),
            constant_column([sentinel], (earlier.stops > earlier.starts).ravel()),
            self._requests.plain_column(data, earlier.starts.ravel(), earlier.stops.ravel()).trained(),
            self._requests.plain_column(data, earlier.stops.ravel(), next_lines.ravel()),
        ]
        count = self._earlier_count
        return [part.take(slice(middle, None, count)) for middle in range(count) for part in parts]

    def _count_sentinels(self, columns: list[IdColumn]) -> int:
        is_control = self.encoder.tokenizer.is_control
        constant = [column for column in columns if column.is_constant]
        return sum(int(is_control[column.ids].sum() * np.count_nonzero(column.lengths)) for column in constant)


def _without_dropped_quotes(wanted: Array, owners: Array, quoted: Array, document_count: int) -> Array:
    """Leave out the examples that quote a document which has no example itself, and so counts as dropped."""
    while True:
        is_kept = np.append(np.bincount(owners[wanted], minlength=document_count) > 0, True)  # The last is for -1.
        allowed = wanted & is_kept[quoted].all(axis=1)
        if (allowed == wanted).all():
            return allowed
        wanted = allowed


def _count_spans(ledger: Ledger, cursors: Cursors, windows: Windows, earlier: EarlierMiddles, kept: Array) -> None:
    """Count the middles of the `kept` examples, and the bytes that their windows and their middles cover."""
    ledger.add("examples.infilled", len(kept))
    ledger.add("examples.spans", len(kept) + np.count_nonzero((earlier.stops > earlier.starts)[kept]))
    ledger.add("coverage.shown", _union_length(windows.starts[kept], windows.stops[kept]))
    starts = np.append(cursors.starts[kept], earlier.starts[kept])
    stops = np.append(cursors.stops[kept], earlier.stops[kept])
    ledger.add("coverage.middles", _union_length(starts, stops))


def _union_length(starts: Array, stops: Array) -> int:
    order = np.argsort(starts, kind="stable")
    reach = np.maximum.accumulate(stops[order])
    reach_before = np.concatenate([[0], reach])[:-1]
    return int(np.maximum(reach - np.maximum(starts[order], reach_before), 0).sum())
