"""Examples as flat arrays, and their way into and out of record batches."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from datakit.arrays.ragged import Ragged, from_column, offsets_of, to_arrow, to_lists, to_numpy
from datakit.shards.schema import IGNORED, shard_schema


class Example(NamedTuple):
    source: str
    piece: int
    ids: NDArray[Any]
    labels: NDArray[Any] | None

    @property
    def is_all_trained(self) -> bool:
        return self.labels is None or not (self.labels == IGNORED).any()


class Examples(NamedTuple):
    ids: Ragged
    sources: Ragged
    pieces: NDArray[np.int32]
    labels: NDArray[Any] | None = None  # Flat, in step with `ids.values`.

    def each(self) -> Iterator[Example]:
        names = self.sources.values.tobytes()
        name_edges = itertools.pairwise(self.sources.offsets.tolist())
        id_edges = itertools.pairwise(self.ids.offsets.tolist())
        for (name_start, name_stop), (start, stop), piece in zip(
            name_edges, id_edges, self.pieces.tolist(), strict=True
        ):
            labels = None if self.labels is None else self.labels[start:stop]
            yield Example(names[name_start:name_stop].decode(), piece, self.ids.values[start:stop], labels)

    def to_batch(self) -> pa.RecordBatch:
        offsets = self.ids.offsets
        columns = [to_lists(to_arrow(self.ids.values), offsets), to_string_column(self.sources), to_arrow(self.pieces)]
        if self.labels is not None:
            columns.append(to_lists(to_arrow(self.labels), offsets))
        schema = shard_schema("examples", self.ids.values.dtype, self.labels is not None)
        return pa.RecordBatch.from_arrays(columns, schema=schema)

    @classmethod
    def from_batch(cls, batch: pa.RecordBatch) -> "Examples":
        """A view of a batch from either kind of shard. Packed rows are taken apart."""
        ids = from_column(batch["input_ids"])
        labels = from_column(batch["labels"]).values if "labels" in batch.schema.names else None
        if "seq_lengths" not in batch.schema.names:
            return cls(ids, from_column(batch["source"]), to_numpy(batch["piece"]), labels)
        ids = Ragged(ids.values, offsets_of(from_column(batch["seq_lengths"]).values))
        return cls(ids, from_column(batch["sources"].flatten()), from_column(batch["pieces"]).values, labels)


def to_string_column(texts: Ragged) -> pa.Array:
    buffers = [None, pa.py_buffer(texts.offsets.astype(np.int32)), pa.py_buffer(texts.values)]
    return pa.Array.from_buffers(pa.string(), texts.size, buffers)
