"""A *portion* is the files and extents of one task. This divides the inputs into portions, and reads a portion."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from datakit import credentials, documents
from datakit.arrays.ragged import from_column
from datakit.arrays.randomness import content_keys, seed_key
from datakit.errors import DatakitError
from datakit.sources import batches, columns, licenses, scanning, side_columns
from datakit.sources.formats import TABLES
from datakit.sources.inputs import FILE, TRAIN, VALIDATION, Extent, Input
from datakit.sources.settings import ReadingSettings, SourceSettings

_HOLD_OUT_SALT = int.from_bytes(b"valid")
_REREAD_BYTES = 32 << 20  # Tasks that share an extent each decode it. This bounds the sum.
_WHOLE = (0, None)

# What a task reads. A file that is one document needs no extent.
PortionContents = list[tuple[Input, Extent | None]]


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
    contents: PortionContents
    source: SourceSettings
    settings: ReadingSettings
    others: dict[str, pa.Field] = field(default_factory=dict)  # The run's side columns: see `side_columns`.
    tested: dict[str, pa.Field] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{self.split}-{self.number}"

    def read(self) -> Iterator[pa.RecordBatch]:
        """Every command gets its documents here."""
        for input, batch in self._batches():
            problem = documents.first_malformed(batch) if self.settings.on_error == "stop" else None
            if problem:
                raise DatakitError(f"{problem} To count it as dropped and go on, add --on-error skip.")
            if input.folder_licenses:
                batch = licenses.from_folders(batch, input.folder_licenses)
            batch = licenses.from_spdx_lines(batch, overrule=input.format not in TABLES)
            if input.tested and self.source.where:
                from datakit.sources import where

                passes = where.passes(self.source.where, batch, side_columns.conform(batch, input, self.tested))
                batch = documents.drop(batch, ~passes, documents.WHERE)
            own = {name: batch[name] for name in batch.schema.names if not name.startswith(columns.SIDE)}
            attributes = {name: own.pop(name) for name in documents.ATTRIBUTES if name in own}
            batch = batches.from_columns(own | side_columns.conform(batch, input, self.others) | attributes)
            yield batch if self.source.keep_secrets else credentials.scrub(batch, self.source.chat)

    def _batches(self) -> Iterator[tuple[Input, pa.RecordBatch]]:
        """Each batch with its input. Files share batches, and the first stands for them all."""
        for is_file, group in itertools.groupby(self.contents, lambda pair: pair[1] is None):
            if is_file:
                files = [input for input, _ in group]
                yield from ((files[0], batch) for batch in batches.from_files(files, self.source))
                continue
            for input, extent in group:
                assert extent is not None
                found = scanning.read_extent(input, extent, self.source)
                yield from ((input, batch) for batch in _slice(found, *extent.kept))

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


def divide(
    inputs: Sequence[Input], found: Mapping[str, list[Extent]], settings: SourceSettings, target_bytes: int
) -> Iterator[tuple[PortionContents, int]]:
    """Each task's contents, all of one split, and their size. A task is filled in order, up to the target."""
    contents: PortionContents = []
    total = 0
    for input in inputs:
        pieces = [None] if input.format == FILE else _sliced(found[input.name], target_bytes)
        file_size = input.size if input.size <= settings.max_document_bytes else 0
        for extent in pieces:
            size = file_size if extent is None else extent.size
            if contents and (total + size > target_bytes or input.split != contents[-1][0].split):
                yield contents, total
                contents = []
                total = 0
            last = contents[-1][1] if contents and contents[-1][0] is input else None
            if last and extent and _can_join(last, extent):
                joined = replace(last, stop=extent.stop, rows=last.rows + extent.rows, size=last.size + size)
                contents[-1] = (input, joined)
            else:
                contents.append((input, extent))
            total += size
    if contents:
        yield contents, total


def _sliced(extents: list[Extent], target_bytes: int) -> Iterator[Extent]:
    """The extents, with one that is much larger than a task given to several, which each keep a slice of its rows."""
    for extent in extents:
        count = 1
        if extent.size > 2 * target_bytes:
            count = min(math.ceil(extent.size / target_bytes), extent.rows, _REREAD_BYTES // extent.size)
        if count <= 1:
            yield extent
            continue
        starts = [extent.rows * index // count for index in range(count)]
        for start, stop in zip(starts, [*starts[1:], None], strict=True):
            yield replace(extent, kept=(start, stop), size=extent.size // count)


def _can_join(last: Extent, extent: Extent) -> bool:
    return last.stop == extent.start and last.spool == extent.spool and last.kept == extent.kept == _WHOLE


def _slice(found: Iterable[pa.RecordBatch], start: int, stop: int | None) -> Iterator[pa.RecordBatch]:
    seen = 0
    for batch in found:
        wanted = batch[max(start - seen, 0) : None if stop is None else stop - seen]
        if len(wanted):
            yield wanted
        seen += len(batch)
        if stop is not None and seen >= stop:
            return
