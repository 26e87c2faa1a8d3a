"""Rebuilding documents from their examples, to compare them with the sources.

A document's pieces lie scattered over the shards. Only each piece's length and hash is kept, 32 bytes in all, and the
sources are then read once and checked stretch by stretch.
"""

import array
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
import xxhash

from datakit import storage
from datakit.errors import DatakitError, UsageError
from datakit.infilling.undoing import Reading, text_ids
from datakit.kernels import Array
from datakit.ragged import from_texts
from datakit.settings import build, fields, resolve
from datakit.shards.manifest import DROPPED, Output
from datakit.sources.parts import iter_documents
from datakit.sources.settings import SourceSettings
from datakit.tokenization.encoder import Encoder
from datakit.tokenization.tokenizer import Tokenizer

_SOURCE, _PIECE, _LENGTH, _DIGEST = range(4)


def _hash(data: bytes) -> int:
    return xxhash.xxh3_64_intdigest(data) >> 1


class Rebuilder:
    def __init__(self, output: Output, tokenizer: Tokenizer) -> None:
        self._output, self._encoder = output, Encoder(tokenizer, "tokenizers")
        if self._encoder.spellings is None:
            raise DatakitError(
                f"{output.folder}: the ids of its tokenizer do not spell the text, so no document can be rebuilt. "
                "Leave out --source."
            )
        self._pieces = array.array("q")
        self._renderers: dict[str | None, Any] = {}

    def add(self, source: str, piece: int, ids: Array, reading: Reading | None) -> None:
        """Note one example. A chat has no `reading`: its control tokens are part of its text."""
        text = self._encoder.spell(text_ids(ids, reading) if reading else ids)
        self._pieces.extend((_hash(source.encode()), piece, len(text), _hash(text)))

    def compare(self, moved: list[str]) -> tuple[int, list[str]]:
        """How many documents were rebuilt, and the problems."""
        table = np.frombuffer(self._pieces, np.int64).reshape(-1, 4)
        table = table[np.lexsort((table[:, _PIECE], table[:, _SOURCE]))]
        names, dropped = table[:, _SOURCE].copy(), self._dropped()
        rebuilt, matched, problems = 0, 0, []
        for source, text, settings in self._documents(moved):
            name = _hash(source.encode())
            pieces = table[names.searchsorted(name) : names.searchsorted(name, "right")].tolist()
            matched += len(pieces)
            if not pieces:
                if name not in dropped:
                    problems.append(f"{source}: is in the sources, and neither in the shards nor in {DROPPED}.")
            elif any(_spells(pieces, form, settings) for form in self._forms(text, settings)):
                rebuilt += 1
            else:
                problems.append(f"{source}: differs from what the shards hold. Has it changed since they were made?")
        if matched < len(table):
            problems.append(
                f"{self._output.folder}: {len(table) - matched:,} examples are from no document of the sources."
            )
        return rebuilt, problems

    def _dropped(self) -> set[int]:
        import pyarrow.parquet as pq

        with storage.open_read(self._output.path(DROPPED)) as file:
            batches = pq.ParquetFile(file).iter_batches(columns=["source"], use_threads=False)
            return {_hash(source.encode()) for batch in batches for source in batch["source"].to_pylist()}

    def _documents(self, moved: list[str]) -> Iterator[tuple[str, str, dict[str, Any]]]:
        inputs = self._output.manifest["inputs"]
        if moved and len(inputs) > 1:
            raise UsageError(
                f"{self._output.folder}: was packed from several inputs. Verify each with its own sources."
            )
        for entry in inputs:
            settings = entry.get("settings", self._output.manifest["settings"])
            own = {name: value for name, value in settings.items() if name in fields([SourceSettings])}
            reading = build(SourceSettings, resolve([SourceSettings], own))
            for batch in iter_documents(moved or entry["sources"], reading, self._output.folder):
                for source, text in zip(batch["source"].to_pylist(), batch["content"].to_pylist(), strict=True):
                    yield entry.get("prefix", "") + source, text, settings

    def _forms(self, text: str, settings: dict[str, Any]) -> Iterator[bytes]:
        """The document, and then what the tokenizer itself makes of it: normalized, or with a leading space."""
        if settings["chat"]:
            yield self._chat_text(text, settings["chat_date"])
            return
        text += settings.get("suffix", "")
        yield text.encode()
        if self._encoder.leading_space:
            yield b" " + text.encode()
        yield self._encoder.spell(self._encoder.encode(from_texts([text])).values)

    def _chat_text(self, raw: str, date: str | None) -> bytes:
        from datakit.tokenization.chat import encode_chats
        from datakit.tokenization.rendering import Renderer

        if date not in self._renderers:
            self._renderers[date] = Renderer(self._encoder.tokenizer, date)
        try:
            chat = msgspec.json.decode(raw)
            rendered = self._renderers[date].render(chat["messages"], chat.get("tools"), raw)
        except Exception:  # It was kept once, so it has changed.
            return b""
        return self._encoder.spell(encode_chats(self._encoder, [rendered])[0].values)


def _spells(pieces: list[list[int]], text: bytes, settings: dict[str, Any]) -> bool:
    at = 0
    for number, piece in enumerate(pieces):
        if piece[_PIECE] != number or _hash(text[at : at + piece[_LENGTH]]) != piece[_DIGEST]:
            return False
        at += piece[_LENGTH]
    return at == len(text) or settings.get("overflow") == "truncate"
