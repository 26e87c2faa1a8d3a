"""What plain text and file infill share: each document is split into pieces, and each piece is an example."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from datakit import documents
from datakit.arrays.copying import take
from datakit.arrays.kernels import Array
from datakit.arrays.ragged import Ragged, RaggedBuilder, from_column, from_texts
from datakit.arrays.randomness import content_keys, seed_key
from datakit.arrays.tokens import Tokens
from datakit.arrays.utf8 import LONGEST_CHARACTER
from datakit.filters.rules import filter_documents, token_failures
from datakit.infilling import pieces as splitting
from datakit.infilling.assembly import Layouts, assemble, middle_labels
from datakit.infilling.formats import Format
from datakit.infilling.segments import cut_segments
from datakit.infilling.spans import ChooseSpans, choose_spans
from datakit.infilling.undoing import Reader, Reading
from datakit.kinds.base import Undoer
from datakit.kinds.digests import PieceDigest, spell_text
from datakit.kinds.settings import MakingSettings
from datakit.shards.examples import Example, Examples
from datakit.shards.ledger import Ledger
from datakit.shards.schema import IGNORED, id_dtype
from datakit.tokenization.encoder import Encoder
from datakit.tokenization.tokenizer import Tokenizer

S = TypeVar("S", bound=MakingSettings)

# Examples are made in groups with about so many tokens. Only a very long document needs more than one.
GROUP_TOKENS = 2 << 20


class SplitBatch(NamedTuple):
    batch: pa.RecordBatch  # With the reasons of the documents that could not be split.
    tokens: Tokens
    pieces: Array


class PieceMaker:
    """Splits documents into pieces, and makes an example of each."""

    trains_on_middles = False

    def __init__(self, encoder: Encoder, settings: MakingSettings, layouts: Layouts, rules: splitting.Rules) -> None:
        self.encoder = encoder
        self._settings = settings
        self._layouts = layouts
        self._rules = rules

    def screen(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        return filter_documents(batch, self._settings.filters)

    def split(self, batch: pa.RecordBatch, texts: Ragged, drop_long: bool = False) -> SplitBatch:
        """Tokenize the batch's texts, and split those that pass the token filters into pieces that fit a row."""
        tokens = self.encoder.tokenize(texts)
        lengths = tokens.ids.lengths
        batch = filter_by_tokens(batch, lengths, self._settings)
        if drop_long:
            batch = documents.drop(batch, lengths >= self._rules.room, "too_long")

        keys = content_keys(*texts, seed_key(self._settings.run.seed))
        wanted = documents.is_kept(batch)
        pieces, stuck = splitting.split(tokens, keys, wanted, self._rules)
        if len(stuck):  # A row's worth of their tokens has no edge between two characters.
            characters = max(1, (self._rules.room - 1) // LONGEST_CHARACTER)
            tokens = self.encoder.loosen(tokens, stuck, characters)
            pieces, stuck = splitting.split(tokens, keys, wanted, self._rules)
        return SplitBatch(drop_stuck(batch, stuck), tokens, pieces)

    def finish(self, split: SplitBatch, ledger: Ledger, choose: ChooseSpans | None = None) -> Examples:
        """Make each piece's example, and settle the batch. Without `choose`, all pieces are plain."""
        batch, tokens, pieces = split
        groups = in_groups(tokens, pieces["first"])
        labels: list[Array] = []
        ids = join_groups(self._examples(tokens, pieces[group], ledger, choose, labels) for group in groups)
        ledger.settle(batch)
        ledger.add("documents.changed_by_tokenizer", (tokens.changed & documents.is_kept(batch)).sum())
        ledger.add("examples.total", len(pieces))
        sources = take(from_column(batch["source"]), pieces["document"])
        return Examples(ids, sources, pieces["number"].astype(np.int32), np.concatenate(labels) if labels else None)

    def _examples(
        self, tokens: Tokens, pieces: Array, ledger: Ledger, choose: ChooseSpans | None, labels: list[Array]
    ) -> Ragged:
        """The ids of one group's examples. If they have labels, those are appended to `labels`."""
        segments = cut_segments(tokens, pieces, self.encoder.encode_fragments, choose or choose_spans)
        if choose:
            ledger.add("examples.infilled", np.count_nonzero(segments.spans))
            ledger.add("examples.spans", segments.spans.sum())
            ledger.add("examples.cut_between_tokens", segments.token_cut)
        dtype = id_dtype(self.encoder.tokenizer.vocab_size)
        ids, sentinels = assemble(tokens, pieces, segments, self._layouts, self._settings.example.seq_len, dtype)
        ledger.add("tokens.source", len(ids.values) - sentinels)
        ledger.add("tokens.sentinels", sentinels)
        if self.trains_on_middles:
            labels.append(middle_labels(ids, pieces, segments, self._layouts))
            ledger.add("tokens.trained", np.count_nonzero(labels[-1] != IGNORED))
        return ids


def in_groups(tokens: Tokens, firsts: Array) -> Iterator[slice]:
    """Consecutive examples with about `GROUP_TOKENS` tokens, given each one's first token. There is always a group.

    When the next group is asked for, the tokens before it are discarded.
    """
    done = 0
    for edge in (np.flatnonzero(np.diff(firsts // GROUP_TOKENS)) + 1).tolist():
        yield slice(done, edge)
        tokens.discard_before(firsts[edge])
        done = edge
    yield slice(done, len(firsts))


def join_groups(groups: Iterator[Ragged]) -> Ragged:
    """The examples of all groups. A single one is not copied."""
    first = next(groups)
    second = next(groups, None)
    if second is None:
        return first
    joined = RaggedBuilder(first.values.dtype)
    for group in itertools.chain([first, second], groups):
        joined.add_items(group)
    return joined.finish()


def filter_by_tokens(batch: pa.RecordBatch, lengths: Array, settings: MakingSettings) -> pa.RecordBatch:
    """Mark the documents that are dropped for their number of tokens."""
    batch = documents.drop(batch, lengths == 0, "untokenizable")
    for reason, failed in token_failures(lengths, settings.token_filters):
        batch = documents.drop(batch, failed, reason)
    return batch


def drop_stuck(batch: pa.RecordBatch, stuck: Array | list[int]) -> pa.RecordBatch:
    """Mark the documents, given by their positions, that have no place to cut where they need one."""
    is_stuck = np.zeros(len(batch), bool)
    is_stuck[stuck] = True
    return documents.drop(batch, is_stuck, "character_too_long")


class PieceUndoer(Undoer[S]):
    def __init__(self, formats: Sequence[Format], tokenizer: Tokenizer) -> None:
        super().__init__(formats, tokenizer)
        self.reader = Reader(formats, tokenizer)

    def read(self, example: Example) -> Reading | None:
        return self.reader.read(example.ids) if example.is_all_trained else None

    def spells(self, pieces: list[PieceDigest], text: str, may_stop_early: bool = False) -> bool:
        """Whether they spell the text, or what the tokenizer makes of it: with a leading space, or normalized."""
        if spell_text(pieces, text.encode(), may_stop_early):
            return True
        if self.encoder.leading_space and spell_text(pieces, b" " + text.encode(), may_stop_early):
            return True
        return spell_text(pieces, self.spell(self.encoder.encode(from_texts([text])).values), may_stop_early)
