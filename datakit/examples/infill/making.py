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
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pyarrow as pa

from datakit import documents
from datakit.arrays.copying import take
from datakit.arrays.kernels import Array
from datakit.arrays.ragged import Ragged, RaggedBuilder, from_column
from datakit.arrays.randomness import content_keys, seed_key
from datakit.arrays.tokens import Tokens
from datakit.arrays.utf8 import LONGEST_CHARACTER
from datakit.errors import UsageError
from datakit.examples import formats
from datakit.examples.formats import EDITOR_CONTEXT, Format
from datakit.examples.infill.assembly import CompiledFormat, assemble, compile_format, cut_segments, middle_labels
from datakit.examples.infill.reading import InfillReader
from datakit.examples.infill.spans import ChooseSpans, choose_spans
from datakit.examples.kind import Kind, Maker
from datakit.examples.pieces import SPAN_MARGIN, SplitRules, split_documents
from datakit.examples.reading import ExampleReader
from datakit.examples.settings import SYNTAX, InfillCommand, InfillSettings, MakingSettings
from datakit.filters.rules import filter_documents, token_failures
from datakit.shards.examples import IGNORED, Examples, id_dtype
from datakit.shards.ledger import Ledger
from datakit.tokenization.encoder import Encoder
from datakit.tokenization.tokenizer import vocabulary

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

    def maker(self, encoder: Encoder) -> Maker:
        return InfillMaker(encoder, self.settings, self.format)


def _choose_format(settings: InfillSettings, vocab: Collection[str], config: dict[str, Any]) -> Format:
    if settings.format:
        named = formats.named_format(settings.format)
        return formats.at_repo_level(named) if settings.repo_level else named
    if settings.preset and not settings.repo_level:
        return formats.servable_format(vocab, config)
    return formats.default_format(vocab, config, settings.repo_level)


class SplitBatch(NamedTuple):
    batch: pa.RecordBatch  # The documents that could not be split are marked as dropped.
    tokens: Tokens
    pieces: Array


class PieceMaker:
    """Splits documents into pieces, and makes an example of each. Plain text uses it too, with nothing infilled."""

    trains_on_middles = False

    def __init__(self, encoder: Encoder, settings: MakingSettings, format: CompiledFormat, rules: SplitRules) -> None:
        self._encoder = encoder
        self._settings = settings
        self._format = format
        self._rules = rules

    def screen(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        return filter_documents(batch, self._settings.filters)

    def split(self, batch: pa.RecordBatch, texts: Ragged, drop_long: bool = False) -> SplitBatch:
        """Tokenize the batch's texts, and split those that pass the token filters into pieces that fit a row."""
        tokens = self._encoder.tokenize(texts)
        lengths = tokens.ids.lengths
        batch = filter_by_tokens(batch, lengths, self._settings)
        if drop_long:
            batch = documents.drop(batch, lengths >= self._rules.room, "too_long")

        keys = content_keys(*texts, seed_key(self._settings.run.seed))
        wanted = documents.is_kept(batch)
        pieces, unsplittable = split_documents(tokens, keys, wanted, self._rules)
        if len(unsplittable):  # For a whole row, each of their tokens starts inside a character.
            characters = max(1, (self._rules.room - 1) // LONGEST_CHARACTER)
            tokens = self._encoder.loosen(tokens, unsplittable, characters)
            pieces, unsplittable = split_documents(tokens, keys, wanted, self._rules)
        return SplitBatch(drop_unsplittable(batch, unsplittable), tokens, pieces)

    def finish(self, split: SplitBatch, ledger: Ledger, choose: ChooseSpans | None = None) -> Examples:
        """Make each piece's example, and record the batch in the ledger. Without `choose`, all pieces are plain."""
        batch, tokens, pieces = split
        groups = in_groups(tokens, pieces["first"])
        all_labels: list[Array] = []
        ids = join_groups(self._examples(tokens, pieces[group], ledger, choose, all_labels) for group in groups)
        labels = np.concatenate(all_labels) if all_labels else None
        record_batch(ledger, batch, tokens, pieces["document"], ids.lengths)
        return counted_examples(ledger, batch, ids, labels, pieces["document"], pieces["number"])

    def _examples(
        self, tokens: Tokens, pieces: Array, ledger: Ledger, choose: ChooseSpans | None, labels: list[Array]
    ) -> Ragged:
        """The ids of one group's examples. If they have labels, those are appended to `labels`."""
        segments = cut_segments(tokens, pieces, self._encoder.encode_fragments, choose or choose_spans)
        if choose:
            ledger.add("examples.infilled", np.count_nonzero(segments.spans))
            ledger.add("examples.spans", segments.spans.sum())
            ledger.add("examples.cut_between_tokens", segments.cut_between_tokens)
        dtype = id_dtype(self._encoder.tokenizer.vocab_size)
        ids, sentinels = assemble(tokens, pieces, segments, self._format, self._settings.example.seq_len, dtype)
        count_tokens(ledger, ids, sentinels)
        if self.trains_on_middles:
            labels.append(middle_labels(ids, pieces, segments, self._format))
        return ids


class InfillMaker(PieceMaker):
    def __init__(self, encoder: Encoder, settings: InfillCommand, format: Format) -> None:
        compiled = compile_format(format, encoder.tokenizer)
        super().__init__(encoder, settings, compiled, _infill_rules(compiled, settings))
        self._command = settings
        self.trains_on_middles = settings.infill.train_on == "middle"

    def make(self, batch: pa.RecordBatch, ledger: Ledger) -> Examples:
        split = self.split(batch, from_column(batch["content"]))
        with choosing_spans(split.batch, self._command, ledger) as choose:
            return self.finish(split, ledger, choose)


def _infill_rules(format: CompiledFormat, settings: InfillCommand) -> SplitRules:
    room = settings.example.seq_len - format.bos_length
    span_counts = np.arange(format.sentinels.shape[1])
    overhead = format.sentinels.max(axis=0) + SPAN_MARGIN * span_counts
    check_seq_len(settings, format.bos_length + overhead[1] + LONGEST_CHARACTER)
    # In short rows the number of spans is limited, so that half of the row is left for the text.
    most_spans = max(1, int((overhead[1:] <= room // 2).sum()))
    sentinels = np.ascontiguousarray(format.sentinels[:, : most_spans + 1])
    own = settings.infill
    return SplitRules(room, float(own.rate), float(own.spm_rate), sentinels, np.array(own.mode_shares()))


# The steps below are shared with editor examples and repository examples.


def check_seq_len(settings: MakingSettings, least: int) -> None:
    seq_len = settings.example.seq_len
    if seq_len < least:
        raise UsageError(f"--seq-len {seq_len} leaves no room for text between the sentinels. Give at least {least}.")


def filter_by_tokens(batch: pa.RecordBatch, lengths: Array, settings: MakingSettings) -> pa.RecordBatch:
    """Mark the documents that are dropped for their number of tokens."""
    batch = documents.drop(batch, lengths == 0, "untokenizable")
    for reason, failed in token_failures(lengths, settings.token_filters):
        batch = documents.drop(batch, failed, reason)
    return batch


def drop_unsplittable(batch: pa.RecordBatch, positions: Array | list[int]) -> pa.RecordBatch:
    is_unsplittable = np.zeros(len(batch), bool)
    is_unsplittable[positions] = True
    return documents.drop(batch, is_unsplittable, "character_too_long")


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


def count_tokens(ledger: Ledger, ids: Ragged, sentinels: int) -> None:
    ledger.add("tokens.source", len(ids.values) - sentinels)
    ledger.add("tokens.sentinels", sentinels)


def record_batch(ledger: Ledger, batch: pa.RecordBatch, tokens: Tokens, owners: Array, lengths: Array) -> None:
    """Record each document's fate. The document `owners[i]` has `lengths[i]` of the output's tokens."""
    ledger.settle(batch, np.bincount(owners, lengths, len(batch)).astype(np.int64))
    ledger.add("documents.changed_by_tokenizer", (tokens.changed & documents.is_kept(batch)).sum())


def counted_examples(
    ledger: Ledger, batch: pa.RecordBatch, ids: Ragged, labels: Array | None, owners: Array, numbers: Array
) -> Examples:
    """Count the examples, and give each the source of its document in `owners` and its number in that document."""
    ledger.add("examples.total", ids.size)
    if labels is not None:
        ledger.add("tokens.trained", np.count_nonzero(labels != IGNORED))
    return Examples(ids, take(from_column(batch["source"]), owners), numbers.astype(np.int32), labels)
