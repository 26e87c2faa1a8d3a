"""The steps of `clean` that look at one document at a time: e-mail addresses, filters and contamination."""

import functools
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from datakit import documents, storage
from datakit.arrays.kernels import Array
from datakit.arrays.ragged import Ragged, from_column, from_texts, with_texts
from datakit.chats.values import chat_text, rewrite
from datakit.cleaning.contamination import NOT_FOUND, SavedStrings, StringIndex
from datakit.credentials.scrubbing import redact_emails
from datakit.filters.rules import filter_documents
from datakit.filters.settings import FilterSettings


@dataclass(frozen=True)
class Screen:
    filters: FilterSettings
    redact: bool
    benchmarks: SavedStrings | None
    chat: bool  # Whether each document's content is the JSON of a chat.

    def apply(self, batch: pa.RecordBatch) -> tuple[pa.RecordBatch, Array]:
        """The batch with its reasons and placeholders, and the number of e-mail addresses replaced in each document.

        The filters run after the addresses are replaced, since their details quote the text. Benchmarks are compared
        with the original text.
        """
        original_texts = self._texts(batch)
        emails = np.zeros(len(batch), np.int64)
        if self.redact:
            batch, emails = redact_emails(batch, self.chat)
        batch = filter_documents(batch, self.filters, self._texts(batch) if emails.any() else original_texts)
        if self.benchmarks:
            batch = _drop_contaminated(batch, original_texts, self.benchmarks)
        return batch, emails

    def _texts(self, batch: pa.RecordBatch) -> Ragged:
        if self.chat:
            return from_texts(map(chat_text, batch["content"].to_pylist()))
        return from_column(batch["content"])

    def compared_texts(self, batch: pa.RecordBatch) -> tuple[Ragged, Ragged]:
        """The texts that are compared to find exact duplicates, and those to find near ones."""
        if not self.chat:
            texts = from_column(batch["content"])
            return texts, texts
        chats = batch["content"].to_pylist()
        # In JSON a line break is an escape, so white space has to go from each string.
        whole = from_texts(rewrite(chat, lambda text: "".join(text.split())) for chat in chats)
        # A long system prompt would make all the chats that share it alike.
        return whole, from_texts(chat_text(chat, with_system=False) for chat in chats)


def _drop_contaminated(batch: pa.RecordBatch, texts: Ragged, benchmarks: SavedStrings) -> pa.RecordBatch:
    index, places = _load(benchmarks)
    found = index.find(texts)
    is_contaminated = (found != NOT_FOUND) & documents.is_kept(batch)
    details = {row: places[found[row]] for row in np.flatnonzero(is_contaminated).tolist()}
    batch = documents.drop(batch, is_contaminated, "contaminated")
    return documents.with_column(batch, "detail", with_texts(batch["detail"], details))


@functools.lru_cache(maxsize=1)
def _load(benchmarks: SavedStrings) -> tuple[StringIndex, list[bytes]]:
    """An index of the strings, and where each one is from."""
    strings = storage.read_json(benchmarks.path)
    return StringIndex(strings), [place.encode(errors="replace") for place in strings.values()]
