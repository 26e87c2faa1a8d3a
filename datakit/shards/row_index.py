"""A shard's row index: a small file beside it that holds the place and the checksum of each row.

The Loader fetches single rows from object storage, where the checksum of the whole shard is of no use. The index is
named after that checksum, so it is never taken for the index of another shard. Older outputs have none.
"""

import posixpath

import numpy as np
import pyarrow as pa

from datakit.arrays.kernels import Array
from datakit.arrays.ragged import Ragged, from_column, read_only
from datakit.arrays.randomness import content_keys
from datakit.shards.manifest import Shard

TRAINING_COLUMNS = ("input_ids", "seq_lengths", "labels")

# One for each row. `tokens` and `examples` are a start and a stop among the values of the row's record batch.
INDEX_ENTRY = np.dtype([("tokens", "<i4", 2), ("examples", "<i4", 2), ("checksum", "<u8")])


def index_file(shard: Shard) -> str:
    """Relative to the output folder, as in `train/rows-0123456789abcdef.index`."""
    return posixpath.join(posixpath.dirname(shard.file), f"rows-{shard.checksum[-16:]}.index")


def index_entries(batch: pa.RecordBatch) -> bytes:
    """A record batch's part of the index."""
    columns = {name: from_column(batch[name]) for name in TRAINING_COLUMNS if name in batch.schema.names}
    entries = np.zeros(len(batch), INDEX_ENTRY)
    for field, name in (("tokens", "input_ids"), ("examples", "seq_lengths")):
        if name in columns:
            entries[field][:, 0] = columns[name].offsets[:-1]
            entries[field][:, 1] = columns[name].offsets[1:]
    entries["checksum"] = row_checksums(columns)
    return entries.tobytes()


def row_checksums(columns: dict[str, Ragged]) -> Array:
    """For each row, 64 bits that depend on its values in all these columns."""
    checksums = np.zeros(columns["input_ids"].size, np.uint64)
    for name, column in columns.items():
        data = read_only(column.values.view(np.uint8))
        seed = np.uint64(TRAINING_COLUMNS.index(name))
        checksums ^= content_keys(data, column.offsets * column.values.itemsize, seed)
    return checksums
