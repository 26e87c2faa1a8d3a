"""The batch of documents that sources give and that stages take.

It has the columns of SCHEMA, and may have any others after them. A stage finds columns by name, and passes the rest on.
"""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from datakit.arrays.ragged import from_texts, to_arrow, to_strings

# A batch holds about this much text, or one document that is larger. It then stays in the processor's cache.
BATCH_BYTES = 4 << 20

SCHEMA = pa.schema(
    [
        ("source", pa.large_string()),  # Unique in a run: a path, or "file:row" with rows and lines from 1.
        ("content", pa.large_string()),  # Valid UTF-8, never null. For a chat, its JSON (see chats).
        ("path", pa.large_string()),  # Within its repository; null where the source has none.
        ("repository", pa.large_string()),  # Null where the source has none.
        ("language", pa.large_string()),  # A name from datakit.languages; null where unknown.
        ("reason", pa.large_string()),  # Null while the document is kept, else why it is dropped.
        ("detail", pa.large_string()),  # For a dropped document: what a person needs to know, or null.
        ("repaired", pa.bool_()),  # A lone surrogate was replaced by U+FFFD.
        ("credentials", pa.int32()),  # How many credentials were replaced in it.
        ("commit", pa.large_string()),  # The Git commit that holds this very text; null where unknown.
        ("license", pa.large_string()),  # An SPDX id, or several joined by " AND "; null where unknown.
    ]
)

# Booleans that a batch of files has if a .gitattributes speaks of any of them. Null where it says nothing.
ATTRIBUTES = ("linguist_vendored", "linguist_generated")

# The reason that stops a run unless `--on-error skip`. Its detail is the whole message: file, line, cause, way out.
MALFORMED = "malformed"

# The reasons of a table's rows that were not asked for: by --lang, --exclude and --where.
OTHER_LANGUAGE = "other_language"
EXCLUDED = "excluded"
WHERE = "where"


def other_names(schema: pa.Schema) -> list[str]:
    """The columns that a table brought along."""
    return [name for name in schema.names if name not in (*SCHEMA.names, *ATTRIBUTES)]


def is_kept(batch: pa.RecordBatch) -> NDArray[np.bool_]:
    reason = batch["reason"]
    if reason.null_count in (0, len(reason)):
        return np.full(len(reason), reason.null_count > 0)
    valid = np.unpackbits(np.frombuffer(reason.buffers()[0], np.uint8), bitorder="little")
    return valid[reason.offset : reason.offset + len(reason)] == 0


def first_malformed(batch: pa.RecordBatch) -> str | None:
    """The detail of the first document that is malformed."""
    reasons = batch["reason"].to_pylist() if batch["reason"].null_count < len(batch) else []
    return batch["detail"][reasons.index(MALFORMED)].as_py() if MALFORMED in reasons else None


def with_column(batch: pa.RecordBatch, name: str, column: pa.Array) -> pa.RecordBatch:
    """The batch with other values, of the same type, in the column of this name."""
    index = batch.schema.get_field_index(name)
    return batch.set_column(index, batch.schema.field(index), column)


def drop(batch: pa.RecordBatch, mask: NDArray[np.bool_], reason: str) -> pa.RecordBatch:
    """Mark the documents under `mask` as dropped. One that already has a reason keeps it."""
    mask = mask & is_kept(batch)
    if not mask.any():
        return batch
    import pyarrow.compute as pc

    reasons = pc.if_else(to_arrow(mask), to_strings(from_texts([reason]))[0], batch["reason"])
    return with_column(batch, "reason", reasons)


def select(batch: pa.RecordBatch, mask: NDArray[np.bool_]) -> pa.RecordBatch:
    if mask.all():
        return batch
    return batch.filter(to_arrow(mask)) if mask.any() else batch.slice(0, 0)
