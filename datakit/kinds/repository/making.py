"""Documents, in their repositories' order, into examples.

The text is tokenized twice. The first time tells where to divide it. The second gives the ids of all that stands
between two sentinels, a path and its file for one, as the tokenizer has them for that whole text.
"""

import numpy as np
import pyarrow as pa

from datakit import documents
from datakit.arrays.copying import take
from datakit.arrays.kernels import Array
from datakit.arrays.ragged import Ragged, from_column, from_texts, offsets_of, to_numpy
from datakit.arrays.randomness import content_keys, seed_key
from datakit.arrays.tokens import Tokens
from datakit.arrays.utf8 import LONGEST_CHARACTER
from datakit.errors import UsageError
from datakit.infilling import choices
from datakit.infilling.formats import Format, M
from datakit.infilling.pieces import PIECE, SPAN_MARGIN
from datakit.infilling.repositories import Piece, group, path_line
from datakit.infilling.segments import ATTEMPTS
from datakit.infilling.settings import TOKEN
from datakit.infilling.spans import NO_CUT, ChooseSpans
from datakit.kinds.infill import choosing_spans
from datakit.kinds.pieces import drop_stuck, filter_by_tokens, in_groups, join_groups
from datakit.kinds.repository.drafts import Drafter, Files, byte_range, first_ids
from datakit.kinds.settings import InfillCommand
from datakit.shards.examples import Examples
from datakit.shards.ledger import Ledger
from datakit.shards.schema import IGNORED, id_dtype
from datakit.tokenization.encoder import Encoder

# All in tokens.
_EXAMPLE_SENTINELS = 2  # The opening one, and end-of-text.
_FILE_SENTINELS = 1
_JOINT_MARGIN = 1  # Kept free for each file, in case that it takes more tokens with its path than without.
_LEAST_ROOM = 20


class RepositoryMaker:
    """Makes examples from the batches of a `RepositoryPortion`."""

    def __init__(self, encoder: Encoder, settings: InfillCommand, format: Format) -> None:
        self._encoder = encoder
        self._settings = settings
        self._drafter = Drafter(encoder, format)
        self._middle_id = encoder.tokenizer.vocab[str(format.psm[format.psm.index(M) - 1])]
        self._seq_len = settings.example.seq_len
        overhead = len(self._drafter.bos) + _EXAMPLE_SENTINELS
        if settings.infill.rate > 0:  # Any example may turn out to be infilled, so all leave room for that.
            overhead += sum(isinstance(item, str) for item in format.layout(format.psm, 1)) + SPAN_MARGIN
        self._room = self._seq_len - overhead
        if self._room < _LEAST_ROOM:
            least = overhead + _LEAST_ROOM
            raise UsageError(f"--seq-len {self._seq_len} leaves no room for a path and text. Give at least {least}.")

    def screen(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        return batch  # They were screened before they were put in order.

    def make(self, batch: pa.RecordBatch, ledger: Ledger) -> Examples:
        texts = from_column(batch["content"])
        repositories = self._tokenize(from_column(batch["repository"]))
        paths = self._tokenize(from_texts(map(path_line, batch["path"].to_pylist())))
        batch, tokens, examples = self._group(batch, self._tokenize(texts), repositories, paths)
        files = Files(tokens, repositories, paths, _last_in_repository(batch))
        targets = self._targets(tokens, examples, content_keys(*texts, seed_key(self._settings.run.seed)))
        groups = in_groups(tokens, np.array([pieces[0].first for pieces in examples], np.int64))
        with choosing_spans(batch, self._settings, ledger) as choose:
            ids = join_groups(self._ids(files, examples[group], targets[group], choose, ledger) for group in groups)

        ledger.settle(batch)
        ledger.add("documents.changed_by_tokenizer", (tokens.changed & documents.is_kept(batch)).sum())
        ledger.add("examples.total", len(examples))
        first_documents = np.array([pieces[0].document for pieces in examples], np.int64)
        first_numbers = np.array([pieces[0].number for pieces in examples], np.int32)
        labels = None
        if self._settings.infill.train_on == "middle":
            labels = self._middle_labels(ids)
            ledger.add("tokens.trained", np.count_nonzero(labels != IGNORED))
        return Examples(ids, take(from_column(batch["source"]), first_documents), first_numbers, labels)

    def _middle_labels(self, ids: Ragged) -> Array:
        """In both layouts the middle's sentinel comes last. An example without it is trained on whole."""
        labels = ids.values.astype(np.int32)
        sentinels = np.flatnonzero(ids.values == self._middle_id)
        starts = ids.offsets[ids.offsets.searchsorted(sentinels, "right") - 1]
        for start, sentinel in zip(starts.tolist(), sentinels.tolist(), strict=True):
            labels[start : sentinel + 1] = IGNORED
        return labels

    def _tokenize(self, texts: Ragged) -> Tokens:
        """All text follows a sentinel or a path, so none gets an implicit space."""
        return self._encoder.tokenize(texts, follows_cut=True)._replace(leading_space=False)

    def _group(
        self, batch: pa.RecordBatch, tokens: Tokens, repositories: Tokens, paths: Tokens
    ) -> tuple[pa.RecordBatch, Tokens, list[list[Piece]]]:
        """Divide the documents among examples. One with no place to cut is loosened once, and after that dropped."""
        rooms = self._room - repositories.ids.lengths
        costs = _FILE_SENTINELS + paths.ids.lengths + len(self._drafter.separator.ids) + _JOINT_MARGIN
        text_rooms = rooms - costs
        batch = filter_by_tokens(batch, tokens.ids.lengths, self._settings)
        batch = documents.drop(batch, text_rooms < LONGEST_CHARACTER, "path_too_long")
        runs = to_numpy(batch["run"])
        fills_rows = self._settings.infill.fill_rows
        loosened: set[int] = set()
        while True:
            examples, stuck = group(tokens, documents.is_kept(batch), runs, rooms, costs, fills_rows)
            if not stuck:
                return batch, tokens, examples
            untried = sorted(set(stuck) - loosened)
            if untried and not self._encoder.leading_space:
                characters = int(text_rooms[untried].min()) // LONGEST_CHARACTER
                tokens = self._encoder.loosen(tokens, np.array(untried), characters)
                loosened.update(untried)
            else:
                batch = drop_stuck(batch, stuck)

    def _targets(self, tokens: Tokens, examples: list[list[Piece]], keys: Array) -> Array:
        """Each example's last piece, as a `PIECE`. It is the one to infill, since it has all the others in view."""
        settings = self._settings.infill
        shares = np.array(settings.mode_shares())
        targets = np.zeros(len(examples), PIECE)
        for i, pieces in enumerate(examples):
            piece = pieces[-1]
            start, end = byte_range(tokens, piece)
            key = np.uint64(choices.piece_key(keys[piece.document], piece.number))
            spans = int(choices.is_infilled(key, float(settings.rate)))
            order = choices.draw_order(key, float(settings.spm_rate))
            mode = choices.draw_mode(key, shares)
            targets[i] = (*piece, start, end, key, spans, order, mode, self._room)
        return targets

    def _ids(
        self, files: Files, examples: list[list[Piece]], targets: Array, choose: ChooseSpans, ledger: Ledger
    ) -> Ragged:
        """Each example's ids. Cuts that do not fit the row are drawn again.

        The last resort is to cut between tokens and keep the ids of the first tokenization, which always fit.
        """
        done: dict[int, Array] = {}
        infilled = 0
        for attempt in range(ATTEMPTS + 1):
            pending = [i for i in range(len(examples)) if i not in done]
            if not pending:
                break
            todo = targets[pending]
            is_last_resort = attempt == ATTEMPTS
            if is_last_resort:
                todo["mode"] = TOKEN
                ledger.add("examples.cut_between_tokens", todo["spans"].sum())
            all_cuts = _middles(files.texts, todo, choose, attempt)
            drafts = [
                self._drafter.draft(files, examples[i], order, cuts)
                for i, order, cuts in zip(pending, todo["order"].tolist(), all_cuts, strict=True)
            ]
            found = map(first_ids, drafts) if is_last_resort else self._drafter.tokenize(drafts)
            for i, ids, cuts in zip(pending, found, all_cuts, strict=True):
                if ids is not None and len(ids) <= self._seq_len:
                    done[i] = ids
                    infilled += bool(cuts)
        ledger.add("examples.infilled", infilled)
        ledger.add("examples.spans", infilled)

        in_order = [done[i] for i in range(len(examples))]
        dtype = id_dtype(self._encoder.tokenizer.vocab_size)
        values = np.concatenate([np.zeros(0, dtype), *in_order], dtype=dtype, casting="unsafe")
        sentinels = np.isin(values, self._encoder.tokenizer.special_ids, kind="table").sum()
        ledger.add("tokens.source", len(values) - sentinels)
        ledger.add("tokens.sentinels", sentinels)
        return Ragged(values, offsets_of([len(ids) for ids in in_order]))


def _middles(tokens: Tokens, targets: Array, choose: ChooseSpans, attempt: int) -> list[list[int]]:
    """The start and end of each target's middle, or nothing if it stays plain."""
    cuts = np.full((len(targets), 2), NO_CUT)
    infilled = targets["spans"] > 0
    cuts[infilled] = choose(tokens, targets[infilled], attempt)[:, :2]
    return [[] if start == NO_CUT else [start, end] for start, end in cuts.tolist()]


def _last_in_repository(batch: pa.RecordBatch) -> set[int]:
    """The last kept document of each run that ends its repository."""
    kept = np.flatnonzero(documents.is_kept(batch))
    runs = to_numpy(batch["run"])[kept]
    last_in_run = kept[np.diff(runs, append=-1) != 0]
    ends_repository = to_numpy(batch["last_run"])[last_in_run] > 0
    return set(last_in_run[ends_repository].tolist())
