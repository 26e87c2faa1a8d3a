"""String columns with a few values changed."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from datakit.arrays.ragged import from_column, replace_items


def with_texts(column: pa.Array, texts: Mapping[int, bytes]) -> pa.Array:
    """A large_string column with this UTF-8 in these rows. Arrow's own functions for it are slow to import."""
    if not texts:
        return column
    changed = replace_items(from_column(column), {row: np.frombuffer(text, np.uint8) for row, text in texts.items()})
    validity = None
    if column.null_count:
        bits = np.unpackbits(np.frombuffer(column.buffers()[0], np.uint8), bitorder="little")
        is_valid = bits[column.offset : column.offset + len(column)]
        is_valid[list(texts)] = 1
        validity = pa.py_buffer(np.packbits(is_valid, bitorder="little"))
    buffers = [validity, pa.py_buffer(changed.offsets), pa.py_buffer(changed.values)]
    return pa.Array.from_buffers(pa.large_string(), len(column), buffers)
