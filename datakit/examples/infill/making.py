"""Making infill examples from a batch of documents.

1. Tokenize each document once, as a whole.
2. Split it into pieces that fit a row, and decide which of them are infilled (`pieces`).
3. Choose the spans of those (`spans`, `syntax`).
4. Tokenize the few bytes around each cut again, and put the segments and sentinels in order (`assembly`).
"""

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Self

import numpy as np
import pyarrow as pa

from datakit import documents
from datakit.arrays.copying import take
from datakit.arrays.kernels import Array
from datakit.arrays.ragged import Ragged, RaggedBuilder, from_column
from datakit.arrays.randomness import content_keys, seed_key
from datakit.arrays.utf8 import LONGEST_CHARACTER
from datakit.errors import UsageError
from datakit.examples import formats
from datakit.examples.formats import EDITOR_CONTEXT, Format
from datakit.examples.infill.assembly import CompiledFormat, assemble, compile_format, cut_segments
from datakit.examples.infill.reading import InfillReader
from datakit.examples.infill.spans import ChooseSpans, choose_spans
from datakit.examples.kind import Kind, Maker
from datakit.examples.pieces import SPAN_MARGIN, SplitRules, split_documents
from datakit.examples.reading import ExampleReader, S
from datakit.examples.settings import SYNTAX, InfillCommand, InfillSettings
from datakit.filters.rules import filter_documents, token_failures
from datakit.runtime.run import DataRun
from datakit.shards.examples import IGNORED, Examples, id_dtype
from datakit.shards.ledger import Account, Ledger
from datakit.sources.corpus import Portion, SourcePortion
from datakit.tokenization.encoder import Encoder
from datakit.tokenization.tokenizer import vocabulary
from datakit.tokenization.tokens import Tokens

log = logging.getLogger("datakit")

# Examples are made in groups with about so many tokens. Only a very long document needs more than one group.
GROUP_TOKENS = 2 << 20


@dataclass(frozen=True)
class InfillKind(Kind[InfillCommand]):
    format: Format

    reader: ClassVar[type[ExampleReader[Any]]] = InfillReader

    @classmethod
    def from_settings(cls, settings: InfillCommand, spec: dict[str, Any], config: dict[str, Any]) -> Self:
        own = settings.infill
        format = _choose_format(own, vocabulary(spec), config)
        config.pop(EDITOR_CONTEXT, None)
        if own.is_editor:
            config[EDITOR_CONTEXT] = own.context
        config["infill_format"] = format.name
        if own.spm_rate not in (0, InfillSettings.spm_rate) and not format.spm:
            log.warning("--spm-rate has no effect: the format %s has only one order.", format.name)
        own = dataclasses.replace(own, format=own.format or format.name)
        return cls(dataclasses.replace(settings, infill=own), format)

    @property
    def has_labels(self) -> bool:
        return self.settings.infill.train_on != "all"

    @property
    def formats(self) -> list[Format]:
        return [self.format]

    def divide(
        self, run: DataRun, portions: list[SourcePortion], folder: str
    ) -> tuple[Sequence[Portion], list[Account]]:
        if not self.settings.infill.joins_files:
            return portions, []
        from datakit.examples.repository.regrouping import regroup

        return regroup(run, portions, self.settings, folder)

    def maker(self, encoder: Encoder) -> Maker:
        return InfillMaker(encoder, self.settings, self.format)


def _choose_format(settings: InfillSettings, vocab: Collection[str], config: dict[str, Any]) -> Format:
    if settings.format:
        named = formats.named_format(settings.format)
        return formats.at_repo_level(named) if settings.repo_level else named
    if settings.preset and not settings.repo_level:
        return formats.servable_format(vocab, config)
    return formats.default_format(vocab, config, settings.repo_level)


class BaseMaker(Generic[S]):
    """The steps that plain text and the three kinds of infill share."""

    def __init__(self, encoder: Encoder, settings: S) -> None:
        self.encoder = encoder
        self.settings = settings
        self.seq_len = settings.example.seq_len
        self.dtype = id_dtype(encoder.tokenizer.vocab_size)

    def check_seq_len(self, least: int) -> None:
        if self.seq_len < least:
            raise UsageError(f"--seq-len {self.seq_len} leaves no room for text. Give at least {least}.")

    def screen(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        if isinstance(self.settings, InfillCommand) and self.settings.infill.joins_files:
            return batch  # They were filtered before they were regrouped.
        return filter_documents(batch, self.settings.filters)

    def filter_by_tokens(self, batch: pa.RecordBatch, tokens: Tokens) -> pa.RecordBatch:
        batch = documents.drop(batch, tokens.ids.lengths == 0, "untokenizable")
        for reason, failed in token_failures(tokens.ids.lengths, self.settings.token_filters):
            batch = documents.drop(batch, failed, reason)
        return batch

    def drop_unsplittable(self, batch: pa.RecordBatch, positions: Array | list[int]) -> pa.RecordBatch:
        return documents.drop(batch, np.isin(np.arange(len(batch)), positions), "character_too_long")

    def keys(self, texts: Ragged) -> Array:
        """Every random choice about a document follows from its key."""
        return content_keys(*texts, seed_key(self.settings.run.seed))

    def record(self, ledger: Ledger, batch: pa.RecordBatch, tokens: Tokens, owners: Array, lengths: Array) -> None:
        """Record each document's fate. The document `owners[i]` has `lengths[i]` of the output's tokens."""
        ledger.settle(batch, np.bincount(owners, lengths, len(batch)).astype(np.int64))
        ledger.add("documents.changed_by_tokenizer", (tokens.changed & documents.is_kept(batch)).sum())

    def count(self, ledger: Ledger, ids: Ragged, labels: Array | None, sentinels: int) -> None:
        ledger.add("examples.total", ids.size)
        ledger.add("tokens.source", len(ids.values) - sentinels)
        ledger.add("tokens.sentinels", sentinels)
        if labels is not None:
            ledger.add("tokens.trained", np.count_nonzero(labels != IGNORED))


class PieceMaker(BaseMaker[S]):
    """Splits documents into pieces, and makes an example of each. Plain text uses it too, with nothing infilled."""

    format: CompiledFormat
    rules: SplitRules
    has_labels = False

    def split(self, batch: pa.RecordBatch, texts: Ragged, drop_long: bool) -> tuple[pa.RecordBatch, Tokens, Array]:
        """Tokenize the batch's texts, and split those that pass the token filters into pieces that fit a row."""
        tokens = self.encoder.tokenize(texts)
        batch = self.filter_by_tokens(batch, tokens)
        if drop_long:
            batch = documents.drop(batch, tokens.ids.lengths >= self.rules.room, "too_long")
        keys = self.keys(texts)
        wanted = documents.is_kept(batch)
        pieces, unsplittable = split_documents(tokens, keys, wanted, self.rules)
        if len(unsplittable):  # For a whole row, each of their tokens starts inside a character.
            characters = max(1, (self.rules.room - 1) // LONGEST_CHARACTER)
            tokens = self.encoder.loosen(tokens, unsplittable, characters)
            pieces, unsplittable = split_documents(tokens, keys, wanted, self.rules)
        return self.drop_unsplittable(batch, unsplittable), tokens, pieces

    def finish(
        self, batch: pa.RecordBatch, tokens: Tokens, pieces: Array, ledger: Ledger, choose: ChooseSpans | None
    ) -> Examples:
        """Make each piece's example, and record the batch in the ledger. Without `choose`, all pieces are plain."""
        groups = in_groups(tokens, pieces["first"])
        labels: list[Array] = []
        ids = join_groups(self._examples(tokens, pieces[group], ledger, choose, labels) for group in groups)
        self.record(ledger, batch, tokens, pieces["document"], ids.lengths)
        sources = take(from_column(batch["source"]), pieces["document"])
        return Examples(ids, sources, pieces["number"].astype(np.int32), np.concatenate(labels) if labels else None)

    def _examples(
        self, tokens: Tokens, pieces: Array, ledger: Ledger, choose: ChooseSpans | None, all_labels: list[Array]
    ) -> Ragged:
        """The ids of one group's examples. If they have labels, those are appended to `all_labels`."""
        segments = cut_segments(tokens, pieces, self.encoder.encode_fragments, choose or choose_spans)
        if choose:
            ledger.add("examples.infilled", np.count_nonzero(segments.spans))
            ledger.add("examples.spans", segments.spans.sum())
            ledger.add("examples.cut_between_tokens", segments.cut_between_tokens)
        ids, labels, sentinels = assemble(tokens, pieces, segments, self.format, self.dtype, self.has_labels)
        self.count(ledger, ids, labels, sentinels)
        if labels is not None:
            all_labels.append(labels)
        return ids


class InfillMaker(PieceMaker[InfillCommand]):
    def __init__(self, encoder: Encoder, settings: InfillCommand, format: Format) -> None:
        super().__init__(encoder, settings)
        self.format = compile_format(format, encoder.tokenizer, self.seq_len)
        self.has_labels = settings.infill.train_on == "middle"
        room = self.format.room
        overhead = self.format.sentinels.max(axis=0) + SPAN_MARGIN * np.arange(format.max_spans + 1)
        self.check_seq_len(self.seq_len - room + overhead[1] + LONGEST_CHARACTER)
        # In short rows the number of spans is limited, so that half of the row is left for the text.
        most_spans = max(1, int((overhead[1:] <= room // 2).sum()))
        self.rules = infill_rules(settings.infill, room, self.format.sentinels[:, : most_spans + 1])

    def make(self, batch: pa.RecordBatch, ledger: Ledger) -> Examples:
        batch, tokens, pieces = self.split(batch, from_column(batch["content"]), drop_long=False)
        with choosing_spans(batch, self.settings, ledger) as choose:
            return self.finish(batch, tokens, pieces, ledger, choose)


def infill_rules(settings: InfillSettings, room: int, sentinels: Array) -> SplitRules:
    shares = np.array(settings.mode_shares())
    return SplitRules(room, float(settings.rate), float(settings.spm_rate), np.ascontiguousarray(sentinels), shares)


@contextlib.contextmanager
def choosing_spans(batch: pa.RecordBatch, settings: InfillCommand, ledger: Ledger) -> Iterator[ChooseSpans]:
    """The function that chooses this batch's spans. Afterwards, the pieces that got no syntax span are counted."""
    if not settings.infill.mode_shares()[SYNTAX]:
        yield choose_spans
        return
    from datakit.examples.infill.syntax import SyntaxSpans

    # A document of unknown language is taken to be in the one that --lang names.
    assumed = settings.source.lang[0] if len(settings.source.lang) == 1 else None
    languages = [language or assumed for language in batch["language"].to_pylist()]
    choose = SyntaxSpans(languages, batch["path"].to_pylist())
    yield choose
    for name, count in choose.counts().items():
        ledger.add(name, count)


def in_groups(tokens: Tokens, firsts: Array) -> Iterator[slice]:
    """Consecutive examples with about `GROUP_TOKENS` tokens, given each one's first token. There is always a group.

    When the next group is asked for, the memory of the tokens before it is freed.
    """
    done = 0
    for edge in (np.flatnonzero(np.diff(firsts // GROUP_TOKENS)) + 1).tolist():
        yield slice(done, edge)
        tokens.discard_before(firsts[edge])
        done = edge
    yield slice(done, len(firsts))


def join_groups(groups: Iterator[Ragged]) -> Ragged:
    """The examples of all groups. A single group is not copied."""
    first = next(groups)
    second = next(groups, None)
    if second is None:
        return first
    joined = RaggedBuilder(first.values.dtype)
    for group in itertools.chain([first, second], groups):
        joined.add_items(group)
    return joined.finish()
