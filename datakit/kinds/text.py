"""Plain text: each example is a piece of a document, as it stands."""

import dataclasses
from typing import Any, Self

import numpy as np
import pyarrow as pa

from datakit.arrays.copying import copy_ranges
from datakit.arrays.ragged import Ragged, from_column, offsets_of, read_only
from datakit.errors import UsageError
from datakit.infilling.assembly import compile_layouts
from datakit.infilling.pieces import plain_rules
from datakit.kinds.base import Document, Kind, Maker
from datakit.kinds.digests import Digests
from datakit.kinds.pieces import PieceMaker, PieceUndoer
from datakit.kinds.settings import TokenizeCommand
from datakit.shards.examples import Examples
from datakit.shards.ledger import Ledger
from datakit.tokenization.encoder import Encoder


class TextMaker(PieceMaker):
    def __init__(self, encoder: Encoder, settings: TokenizeCommand) -> None:
        tokenizer = encoder.tokenizer
        self._suffix = settings.tokenize.suffix
        self._overflow = settings.tokenize.overflow
        layouts = compile_layouts(None, tokenizer.vocab, tokenizer.bos_id, tokenizer.eos_id)
        room = settings.example.seq_len - layouts.bos_length
        shortest_tail = 1 if self._overflow == "split" else 0
        super().__init__(encoder, settings, layouts, plain_rules(room, shortest_tail))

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


class TextUndoer(PieceUndoer[TokenizeCommand]):
    def matches(self, document: Document, settings: TokenizeCommand, digests: Digests) -> bool:
        pieces = digests.pieces(document.source)
        may_stop_early = settings.tokenize.overflow == "truncate"
        return self.spells(pieces, document.text + settings.tokenize.suffix, may_stop_early)


class TextKind(Kind[TokenizeCommand]):
    undoer = TextUndoer

    @classmethod
    def settle(cls, settings: TokenizeCommand, spec: dict[str, Any], config: dict[str, Any]) -> Self:
        own = settings.tokenize
        if own.chat_template or own.chat_date:
            raise UsageError("--chat-template and --chat-date are for chats. Add --chat.")
        own = dataclasses.replace(own, overflow=own.overflow or "split")
        return cls(dataclasses.replace(settings, tokenize=own))

    def maker(self, encoder: Encoder) -> Maker:
        return TextMaker(encoder, self.settings)
