"""A shard that is to be packed, and reading its examples."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from datakit import storage
from datakit.arrays.copying import concatenate, take
from datakit.arrays.ragged import Ragged, from_column, from_texts, offsets_of
from datakit.packing.gather import lengths_of, select
from datakit.shards.examples import Examples
from datakit.shards.files import RowShape, read_rows
from datakit.shards.manifest import Shard


@dataclass(frozen=True)
class Stored:
    folder: str
    shard: Shard
    shape: RowShape
    prefix: str = ""  # Goes before each `source`.
    is_cut: bool = False  # Whether `--strategy concat` may have cut its examples.

    def examples(self) -> list[Examples]:
        """The whole examples. Packed rows are taken apart."""
        batches = read_rows(storage.join(self.folder, self.shard.file), self.shard, self.shape)
        window = [rejoined(batches)] if self.is_cut else [Examples.from_batch(batch) for batch in batches]
        return [examples._replace(sources=prefixed(examples.sources, self.prefix)) for examples in window]


def rejoined(batches: list[pa.RecordBatch]) -> Examples:
    """A row's first entry goes on with the example before it, if both are the same piece of the same document.

    `concat` keeps the order, and never cuts at the end of a shard.
    """
    window = [Examples.from_batch(batch) for batch in batches]
    entries = select(window, np.arange(len(lengths_of(window))))
    entries_in_rows = np.concatenate([from_column(batch["seq_lengths"]).lengths for batch in batches])
    starts_example = np.ones(entries.ids.size, bool)
    for i in offsets_of(entries_in_rows)[1:-1].tolist():
        if entries.pieces[i] == entries.pieces[i - 1] and entries.sources.text(i) == entries.sources.text(i - 1):
            starts_example[i] = False
    firsts = np.flatnonzero(starts_example)
    ids = Ragged(entries.ids.values, np.append(entries.ids.offsets[firsts], entries.ids.offsets[-1]))
    return Examples(ids, take(entries.sources, firsts), entries.pieces[firsts], entries.labels)


def prefixed(names: Ragged, prefix: str) -> Ragged:
    """Each name with the prefix before it."""
    if not prefix:
        return names
    texts = concatenate([from_texts([prefix]), names])
    order = np.zeros(2 * names.size, np.int64)  # The prefix, the first name, the prefix, the second name...
    order[1::2] = np.arange(1, names.size + 1)
    joined = take(texts, order)
    return Ragged(joined.values, joined.offsets[::2].copy())
