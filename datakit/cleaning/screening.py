"""What `clean` decides from a document alone: filters, contamination and redaction."""

import functools
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datakit import documents, storage
from datakit.arrays.kernels import Array
from datakit.arrays.ragged import Ragged, from_column, from_texts, to_arrow, to_strings
from datakit.chats.strings import chat_text, rewrite
from datakit.cleaning.benchmark_files import SavedStrings
from datakit.cleaning.contamination import NOT_FOUND, Finder
from datakit.credentials import redaction
from datakit.filters.rules import filter_documents, text_failures
from datakit.filters.settings import FilterSettings


@dataclass(frozen=True)
class Screen:
    filters: FilterSettings
    redact: bool
    benchmarks: SavedStrings | None
    chat: bool  # Whether each document's content is the JSON of a chat.

    def apply(self, batch: pa.RecordBatch) -> tuple[pa.RecordBatch, Array]:
        """The batch with its reasons and placeholders, and the count of each kind of secret in each document."""
        if self.chat:
            texts = from_texts(map(chat_text, batch["content"].to_pylist()))
            for reason, mask in text_failures(texts, self.filters):
                batch = documents.drop(batch, mask, reason)
        else:
            texts = from_column(batch["content"])
            batch = filter_documents(batch, self.filters)
        if self.benchmarks:
            batch = _drop_contaminated(batch, texts, self.benchmarks)
        if not self.redact:
            return batch, np.zeros((len(batch), len(redaction.KINDS)), np.int64)
        # Dropped documents are redacted too, since the table of them quotes each one's start.
        content, counts = redaction.redact(batch["content"], are_chats=self.chat)
        detail, _ = redaction.redact(batch["detail"])
        batch = documents.with_column(batch, "content", content)
        return documents.with_column(batch, "detail", detail), counts

    def redact_other_columns(self, batch: pa.RecordBatch) -> tuple[pa.RecordBatch, Array]:
        """A table's other columns may hold the same secrets as its text. They have no say in what is kept."""
        counts = np.zeros((len(batch), len(redaction.KINDS)), np.int64)
        if not self.redact:
            return batch, counts
        for name in documents.other_names(batch.schema):
            column, found = redaction.redact_values(batch[name])
            if found.any():
                batch = documents.with_column(batch, name, column)
                counts += found
        return batch, counts

    def compared_texts(self, batch: pa.RecordBatch) -> tuple[Ragged, Ragged]:
        """What is compared to find exact duplicates, and what to find near ones."""
        if not self.chat:
            texts = from_column(batch["content"])
            return texts, texts
        chats = batch["content"].to_pylist()
        # In JSON a line break is an escape, so white space has to go from each string.
        whole = from_texts(rewrite(chat, lambda text: "".join(text.split())) for chat in chats)
        # A long system prompt would make all the chats that share it alike.
        return whole, from_texts(chat_text(chat, with_system=False) for chat in chats)


def _drop_contaminated(batch: pa.RecordBatch, texts: Ragged, benchmarks: SavedStrings) -> pa.RecordBatch:
    finder, places = _load(benchmarks)
    found = finder.find(texts)
    is_contaminated = (found != NOT_FOUND) & documents.is_kept(batch)
    if not is_contaminated.any():
        return batch
    found_places = places.take(to_arrow(found[is_contaminated]))
    details = pc.replace_with_mask(batch["detail"], to_arrow(is_contaminated), found_places)
    batch = documents.drop(batch, is_contaminated, "contaminated")
    return documents.with_column(batch, "detail", details)


@functools.lru_cache(maxsize=1)
def _load(benchmarks: SavedStrings) -> tuple[Finder, pa.Array]:
    """An index of the strings, and where each one is from."""
    strings = storage.read_json(benchmarks.path)
    places = from_texts(place.encode(errors="replace") for place in strings.values())
    return Finder(strings), to_strings(places)
