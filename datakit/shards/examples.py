"""The columns of a shard of tokens, and its examples as flat arrays."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from datakit.arrays.ragged import Ragged, from_column, offsets_of, to_arrow, to_lists, to_numpy, to_strings

IGNORED = -100  # The label of a token that is not trained on.


def id_dtype(vocab_size: int) -> np.dtype:
    return np.dtype(np.uint16 if vocab_size <= 1 << 16 else np.uint32)


def shard_schema(kind: str, dtype: np.dtype, labels: bool) -> pa.Schema:
    """`kind` is "examples" or "packed"."""
    columns = [("input_ids", pa.list_(pa.from_numpy_dtype(dtype)))]
    if kind == "packed":
        columns += [
            ("seq_lengths", pa.list_(pa.int32())),
            ("sources", pa.list_(pa.string())),
            ("pieces", pa.list_(pa.int32())),
        ]
    else:
        columns += [("source", pa.string()), ("piece", pa.int32())]
    return pa.schema([*columns, ("labels", pa.list_(pa.int32()))] if labels else columns)


class Example(NamedTuple):
    source: str
    piece: int
    ids: NDArray[Any]
    labels: NDArray[Any] | None


class Examples(NamedTuple):
    """Many examples, with no Python object for each."""

    ids: Ragged
    sources: Ragged
    pieces: NDArray[np.int32]
    labels: NDArray[Any] | None = None  # One for each of `ids.values`.

    def each(self) -> Iterator[Example]:
        names = to_strings(self.sources).to_pylist()
        edges = itertools.pairwise(self.ids.offsets.tolist())
        for name, piece, (start, stop) in zip(names, self.pieces.tolist(), edges, strict=True):
            labels = None if self.labels is None else self.labels[start:stop]
            yield Example(name, piece, self.ids.values[start:stop], labels)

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
