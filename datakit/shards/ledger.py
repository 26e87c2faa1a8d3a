"""What became of every document of a run: the counts, and the lists of the kept and the dropped ones."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, SupportsInt

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from datakit import documents, storage
from datakit.arrays.ragged import from_texts, to_numpy, to_strings
from datakit.errors import DatakitError
from datakit.shards.document_list import ListWriter
from datakit.shards.files import ParquetWriter
from datakit.shards.manifest import Counts
from datakit.shards.output import DROPPED, MAKE_AGAIN, Output

DROPPED_SCHEMA = pa.schema([documents.SCHEMA.field(name) for name in ("source", "reason", "detail")])
_EXCERPT_CHARACTERS = 200
_SAMPLES_FOR_REASON = 3
_MOST_GROUPS = 32  # So many row groups are searched for samples.


class Account(msgspec.Struct):
    """What a task returns of its ledger: the counts, and where its dropped documents are listed."""

    counts: dict[str, int]
    dropped: str | None  # The name of the scratch file that lists its dropped documents, if it dropped any.


class Ledger:
    """Records what one task did with its documents.

    Counts have dotted names, such as "documents.dropped.empty", which the manifest nests.
    """

    def __init__(self, document_list: ListWriter | None = None) -> None:
        self.split = ""  # That of the documents that are settled next, for the list.
        self._document_list = document_list
        self.counts: Counter[str] = Counter()
        self._dropped: list[pa.RecordBatch] = []

    def add(self, name: str, count: SupportsInt) -> None:
        self.counts[name] += int(count)

    def settle(self, batch: pa.RecordBatch, tokens: NDArray[Any] | None = None) -> None:
        """Count and list documents that no later step can drop or keep. Each passes here exactly once.

        `tokens` holds, for each document, the number of tokens in its examples.
        """
        kept = documents.is_kept(batch)
        self.add("documents.read", len(batch))
        self.add("documents.kept", kept.sum())
        self.add("documents.repaired", batch["repaired"].true_count)
        replaced = to_numpy(batch["credentials"])
        if replaced.any():
            self.add("credentials.replaced", replaced.sum())
            self.add("credentials.documents", (replaced > 0).sum())
        if self._document_list is not None and kept.any():
            self._document_list.add(batch, self.split, tokens)
        if not kept.all():
            dropped = documents.select(batch, ~kept)
            self._dropped.append(_listing(dropped))
            self.counts.update(f"documents.dropped.{reason}" for reason in dropped["reason"].to_pylist())

    def keep(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Settle the documents that are dropped so far, and return the others."""
        kept = documents.is_kept(batch)
        if not kept.all():
            self.settle(documents.select(batch, ~kept))
        return documents.select(batch, kept)

    def close(self, folder: str, name: str) -> Account:
        """List the dropped documents in the scratch file `folder/name`."""
        if not self._dropped:
            return Account(dict(self.counts), None)
        with storage.create(storage.join(folder, name)) as file, pa.ipc.new_stream(file, DROPPED_SCHEMA) as writer:
            for batch in self._dropped:
                writer.write_batch(batch)
        return Account(dict(self.counts), name)


def _listing(dropped: pa.RecordBatch) -> pa.RecordBatch:
    """Rows of dropped.parquet. A document with no detail gets the start of its text, unless it was ruled out."""
    import pyarrow.compute as pc

    excerpts = pc.utf8_slice_codeunits(dropped["content"], 0, _EXCERPT_CHARACTERS)
    is_ruled_out = pc.is_in(dropped["reason"], to_strings(from_texts([documents.WHERE, documents.EXCLUDED])))
    excerpts = pc.if_else(is_ruled_out, pa.nulls(len(dropped), excerpts.type), excerpts)
    details = pc.coalesce(dropped["detail"], excerpts)
    columns = [dropped["source"], dropped["reason"], details]
    copies = [pa.concat_arrays([column]) for column in columns]  # A view would keep the batch's text in memory.
    return pa.RecordBatch.from_arrays(copies, schema=DROPPED_SCHEMA)


def read_dropped(folder: str, accounts: Iterable[Account]) -> Iterator[pa.RecordBatch]:
    """What `Ledger.close` listed in this scratch folder."""
    for account in accounts:
        if account.dropped:
            yield from pa.ipc.open_stream(storage.read_bytes(storage.join(folder, account.dropped)))


def write_dropped(out: str, batches: Iterable[pa.RecordBatch], schema: pa.Schema = DROPPED_SCHEMA) -> None:
    with ParquetWriter(storage.join(out, DROPPED), schema) as writer:
        for batch in batches:
            writer.write(batch)


def read_listed(output: Output, columns: list[str] | None = None) -> Iterator[pa.RecordBatch]:
    """The dropped documents of a finished output."""
    path = output.path(DROPPED)
    try:
        with storage.open_read(path) as file:
            for batch in pq.ParquetFile(file).iter_batches(columns=columns, use_threads=False):
                yield batch.select(columns or DROPPED_SCHEMA.names)
    except (OSError, KeyError, pa.ArrowException):
        raise DatakitError(f"{path}: missing or damaged. {MAKE_AGAIN}") from None


def sample_dropped(path: str, counts: Mapping[str, int]) -> dict[str, list[dict[str, Any]]]:
    """A few rows of dropped.parquet for each of these reasons. In a very long table, a rare reason may get none."""
    samples: dict[str, list[dict[str, Any]]] = {reason: [] for reason in counts}
    if not counts:
        return samples
    try:
        with storage.open_read(path) as file:
            table = pq.ParquetFile(file)
            for group in range(0, table.num_row_groups, table.num_row_groups // _MOST_GROUPS + 1):
                rows = table.read_row_group(group, use_threads=False)
                reasons = np.array(rows["reason"].to_pylist())
                for reason, found in samples.items():
                    places = np.flatnonzero(reasons == reason)
                    spread = places[:: max(len(places) // _SAMPLES_FOR_REASON, 1)]
                    for place in spread[: _SAMPLES_FOR_REASON - len(found)]:
                        found += rows.slice(place, 1).drop_columns("reason").to_pylist()
                if all(len(samples[reason]) >= min(count, _SAMPLES_FOR_REASON) for reason, count in counts.items()):
                    break
    except (OSError, KeyError, pa.ArrowException):
        raise DatakitError(f"{path}: missing or damaged. {MAKE_AGAIN}") from None
    return samples


def total(counts: Iterable[Mapping[str, Any]]) -> Counts:
    """The sum of several counts, dotted or nested, as the manifest holds it."""
    flat: Counter[str] = Counter()
    for each in counts:
        flat.update(dict(_flattened(each, "")))
    nested: dict[str, Any] = {"documents": {"read": 0, "kept": 0, "dropped": {}}}
    for name, count in sorted(flat.items()):
        *parents, last = name.split(".")
        level = nested
        for parent in parents:
            level = level.setdefault(parent, {})
        level[last] = count
    return nested


def _flattened(counts: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, int]]:
    for name, value in counts.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
