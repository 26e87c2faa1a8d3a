"""The documents of one task, and the split that each of them goes to."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import pyarrow as pa

from datakit import credentials, documents
from datakit.arrays.ragged import from_column
from datakit.arrays.randomness import content_keys, seed_key
from datakit.errors import DatakitError
from datakit.sources import extents
from datakit.sources.settings import ReadingSettings, SourceSettings
from datakit.sources.splits import TRAIN

VALIDATION = "validation"
_HOLD_OUT_SALT = int.from_bytes(b"valid")


class Portion(Protocol):
    """What a task needs of its documents: a `SourcePortion`, or repositories that were gathered from several."""

    @property
    def split(self) -> str: ...

    @property
    def number(self) -> int: ...

    @property
    def size(self) -> int: ...

    @property
    def name(self) -> str: ...

    def read(self) -> Iterator[pa.RecordBatch]: ...

    def by_split(self, batch: pa.RecordBatch) -> Iterator[tuple[str, pa.RecordBatch]]: ...


@dataclass(frozen=True)
class SourcePortion:
    """The documents of one task. `number` counts within the split, and names the task's shards."""

    split: str
    number: int
    size: int
    contents: extents.Contents
    source: SourceSettings
    settings: ReadingSettings
    others: dict[str, pa.Field] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{self.split}-{self.number}"

    def read(self) -> Iterator[pa.RecordBatch]:
        for batch in extents.read(self.contents, self.source, self.others):
            problem = documents.first_malformed(batch) if self.settings.on_error == "stop" else None
            if problem:
                raise DatakitError(f"{problem} To count it as dropped and go on, add --on-error skip.")
            yield batch if self.source.keep_secrets else credentials.scrub(batch, self.source.chat)

    def by_split(self, batch: pa.RecordBatch, column: str = "content") -> Iterator[tuple[str, pa.RecordBatch]]:
        """Divide a batch by the hash of `column`, or of --valid-by. The seed has no say, so that every run agrees."""
        held_out = np.zeros(len(batch), bool)
        if self.split == TRAIN and self.settings.valid_fraction:
            keys = content_keys(
                *from_column(_hashed(batch, self.settings.valid_by or column)), seed_key(_HOLD_OUT_SALT)
            )
            top_53_bits = keys >> np.uint64(11)  # As many as a float holds.
            held_out = top_53_bits < self.settings.valid_fraction * 2**53
        for split, mask in ((self.split, ~held_out), (VALIDATION, held_out)):
            if mask.any():
                yield split, documents.select(batch, mask)


def _hashed(batch: pa.RecordBatch, column: str) -> pa.Array:
    """A row that lacks its path or its repository goes by its content."""
    if not batch[column].null_count:
        return batch[column]
    import pyarrow.compute as pc

    return pc.coalesce(batch[column], batch["content"])
