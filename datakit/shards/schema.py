"""The columns of example shards and packed shards."""

import numpy as np
import pyarrow as pa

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
