"""Keeps credentials out of documents."""

import numpy as np
import pyarrow as pa

from datakit import documents
from datakit.arrays.ragged import to_arrow


def scrub(batch: pa.RecordBatch, are_chats: bool = False) -> pa.RecordBatch:
    """The batch with placeholders for credentials, and their number in the column `credentials`."""
    from datakit.credentials.redaction import redact

    content, counts = redact(batch["content"], are_chats, emails=False)
    batch = documents.with_column(batch, "content", content)
    column = to_arrow(counts.sum(axis=1).astype(np.int32))
    if "credentials" not in batch.schema.names:
        return batch.append_column("credentials", column)
    return documents.with_column(batch, "credentials", column)
