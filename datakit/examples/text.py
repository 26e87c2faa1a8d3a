"""Plain text: each example is a piece of a document, unchanged. It is made as infill is, with nothing infilled."""

import dataclasses
from typing import Any, Self

import numpy as np
import pyarrow as pa

from datakit.arrays.copying import copy_ranges
from datakit.arrays.ragged import Ragged, from_column, offsets_of, read_only
from datakit.errors import UsageError
from datakit.examples.digests import DigestIndex
from datakit.examples.infill.assembly import compile_format
from datakit.examples.infill.making import PieceMaker
from datakit.examples.infill.reading import PieceReader
from datakit.examples.kind import Kind, Maker
from datakit.examples.pieces import SplitRules
from datakit.examples.reading import IndexedExample, ParsedExample, SourceDocument
from datakit.examples.settings import TokenizeCommand
from datakit.shards.examples import Examples
from datakit.shards.ledger import Ledger
from datakit.tokenization.encoder import Encoder


class TextMaker(PieceMaker):
    def __init__(self, encoder: Encoder, settings: TokenizeCommand) -> None:
        self._suffix = settings.tokenize.suffix
        self._overflow = settings.tokenize.overflow
        format = compile_format(None, encoder.tokenizer)
        rules = SplitRules(
            room=settings.example.seq_len - format.bos_length,
            rate=0.0,
            spm_rate=0.0,
            sentinels=format.sentinels,
            mode_shares=np.ones(1),
            prefer_boundaries=False,  # Each row is filled to its last whole character.
            shortest_tail=1 if self._overflow == "split" else 0,
        )
        super().__init__(encoder, settings, format, rules)

    def make(self, batch: pa.RecordBatch, ledger: Ledger) -> Examples:
        texts = _with_suffix(from_column(batch["content"]), self._suffix)
        split = self.split(batch, texts, drop_long=self._overflow == "drop")
        if self._overflow == "truncate":
            lost = split.pieces[split.pieces["number"] > 0]
            ledger.add("documents.truncated", (lost["number"] == 1).sum())
            ledger.add("tokens.truncated", (lost["stop"] - lost["first"]).sum())
            split = split._replace(pieces=split.pieces[split.pieces["number"] == 0])
        return self.finish(split, ledger)


def _with_suffix(texts: Ragged, suffix: str) -> Ragged:
    if not suffix:
        return texts
    tail = np.frombuffer(suffix.encode(), np.uint8)
    offsets = offsets_of(texts.lengths + len(tail))
    joined = np.empty(offsets[-1], np.uint8)
    copy_ranges(texts.values, texts.offsets[:-1], texts.lengths, joined, offsets[:-1])
    tail_lengths = np.full(texts.size, len(tail))
    copy_ranges(tail, np.zeros_like(tail_lengths), tail_lengths, joined, offsets[1:] - len(tail))
    return Ragged(read_only(joined), offsets)


class PlainTextReader(PieceReader[TokenizeCommand]):
    def read(self, example: IndexedExample) -> ParsedExample | None:
        return self.parse(example, self.after_bos(example)) if example.is_all_trained else None

    def matches(self, document: SourceDocument, settings: TokenizeCommand, digests: DigestIndex) -> bool:
        pieces = digests.pieces(document.source)
        may_stop_early = settings.tokenize.overflow == "truncate"
        return self.pieces_give(pieces, document.text + settings.tokenize.suffix, may_stop_early)


class TextKind(Kind[TokenizeCommand]):
    reader = PlainTextReader

    @classmethod
    def from_settings(cls, settings: TokenizeCommand, spec: dict[str, Any], config: dict[str, Any]) -> Self:
        own = settings.tokenize
        if own.chat_template or own.chat_date:
            raise UsageError("--chat-template and --chat-date are for chats. Add --chat.")
        own = dataclasses.replace(own, overflow=own.overflow or "split")
        return cls(dataclasses.replace(settings, tokenize=own))

    def maker(self, encoder: Encoder) -> Maker:
        return TextMaker(encoder, self.settings)
