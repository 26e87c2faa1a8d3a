"""Plain text: each example is a piece of a document, unchanged. It is made as infill is, with nothing infilled."""

import dataclasses
from typing import Any, Self

import numpy as np
import pyarrow as pa

from datakit.arrays.ragged import from_column, from_texts
from datakit.errors import UsageError
from datakit.examples.digests import DigestIndex
from datakit.examples.infill.assembly import compile_format
from datakit.examples.infill.making import PieceMaker
from datakit.examples.infill.reading import PieceReader
from datakit.examples.kind import Kind, Maker
from datakit.examples.pieces import SplitRules
from datakit.examples.reading import IndexedExample, OriginalDocument, ParsedExample
from datakit.examples.settings import TokenizeCommand
from datakit.shards.examples import Examples
from datakit.shards.ledger import Ledger
from datakit.tokenization.encoder import Encoder


class TextMaker(PieceMaker[TokenizeCommand]):
    def __init__(self, encoder: Encoder, settings: TokenizeCommand) -> None:
        super().__init__(encoder, settings)
        self.format = compile_format(None, encoder.tokenizer, self.seq_len)
        self.rules = SplitRules(
            room=self.format.room,
            rate=0.0,
            spm_rate=0.0,
            sentinels=self.format.sentinels,
            mode_shares=np.ones(1),
            prefer_boundaries=False,  # Each row is filled to its last whole character.
            shortest_tail=1 if settings.tokenize.overflow == "split" else 0,
        )

    def make(self, batch: pa.RecordBatch, ledger: Ledger) -> Examples:
        own = self.settings.tokenize
        texts = from_column(batch["content"])
        if own.suffix:
            texts = from_texts(texts.item(i).tobytes() + own.suffix.encode() for i in range(texts.size))
        batch, tokens, pieces = self.split(batch, texts, drop_long=own.overflow == "drop")
        if own.overflow == "truncate":
            lost = pieces[pieces["number"] > 0]
            ledger.add("documents.truncated", (lost["number"] == 1).sum())
            ledger.add("tokens.truncated", (lost["stop"] - lost["first"]).sum())
            pieces = pieces[pieces["number"] == 0]
        return self.finish(batch, tokens, pieces, ledger, choose=None)


class PlainTextReader(PieceReader[TokenizeCommand]):
    def read(self, example: IndexedExample) -> ParsedExample | None:
        return self.parse(example, self.after_bos(example)) if example.is_all_trained else None

    def matches(self, document: OriginalDocument, settings: TokenizeCommand, digests: DigestIndex) -> bool:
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
