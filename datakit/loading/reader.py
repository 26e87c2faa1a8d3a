"""Reading any rows of one or more outputs by number, from disks and from URLs."""

import functools
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from datakit import storage
from datakit.arrays.kernels import Array
from datakit.arrays.ragged import offsets_of
from datakit.errors import DatakitError
from datakit.loading.mixes import check_alike, draw_sizes
from datakit.loading.remote import RemoteOutput, fetch_rows
from datakit.loading.rows import WAY_OUT, Batch, BatchMemory, RowTable, copy_rows
from datakit.shards.files import read_shard
from datakit.shards.manifest import Shard
from datakit.shards.output import TokenOutput

MAPPED_SHARDS = 8192  # Linux allows a process 65,530 memory maps by default.
PADDING = -1  # In place of a row's number: a row of nothing but padding.


class SourceShard(NamedTuple):
    source: int  # Its output's place in the mix.
    shard: Shard
    path: str


class RowReader:
    """Numbers the rows of one split through all the outputs. A shard is opened when a row of it is first needed.

    Source i has the draws `source_draws[i]:source_draws[i + 1]`, and draw j the rows `draw_rows[j]:draw_rows[j + 1]`.
    """

    def __init__(self, outputs: list[TokenOutput], split: str) -> None:
        check_alike(outputs)
        self.seq_len = outputs[0].manifest.seq_len
        self.shards: list[SourceShard] = []
        self.remote_outputs: dict[int, RemoteOutput] = {}  # By their place in the mix.
        sizes = []
        for source, output in enumerate(outputs):
            output.check_sums()
            sizes.append(draw_sizes(output, split))
            shards = sorted(output.shards(split), key=lambda shard: shard.draw)
            self.shards += [SourceShard(source, shard, output.path(shard.file)) for shard in shards]
            if storage.is_url(output.folder):
                self.remote_outputs[source] = RemoteOutput(output, split)
        self.source_draws = offsets_of([len(own) for own in sizes])
        self.draw_rows = offsets_of([size for own in sizes for size in own])
        self.rows = int(self.draw_rows[-1])
        self._shard_rows = offsets_of([each.shard.rows for each in self.shards])
        self._is_remote = np.array([each.source in self.remote_outputs for each in self.shards])
        self._pad_id = outputs[0].manifest.tokenizer.padding_id
        self._start_unmapped()

    def locate(self, rows: Array) -> tuple[Array, Array]:
        """For each row, its shard's place in `shards` and its own place in that shard."""
        numbers = self._shard_rows.searchsorted(rows, side="right") - 1
        return numbers, rows - self._shard_rows[numbers]

    def read(self, rows: Array) -> Batch:
        numbers, places = self.locate(rows)
        is_stored = rows != PADDING
        is_remote = is_stored & self._is_remote[numbers]
        is_local = is_stored & ~is_remote
        mapped = [self._mapped(number) for number in numbers[is_local].tolist()]
        fetched = self._fetch(numbers[is_remote], places[is_remote])

        addresses = np.zeros(len(rows), np.int64)
        addresses[is_local] = [table.address for table in mapped]
        addresses[is_remote] = [table.address for table in fetched]
        places_in_tables = np.where(is_remote, 0, places)  # A fetched row has a table to itself.
        batch = self._memory.new_batch(len(rows), self.seq_len)
        damaged = copy_rows(addresses, places_in_tables, self._pad_id, tuple(batch.values()))
        if damaged >= 0:
            path = self.shards[numbers[damaged]].path
            raise DatakitError(f"{path}: row {places[damaged]} is damaged, or longer than the manifest says. {WAY_OUT}")
        return batch

    def _fetch(self, numbers: Array, places: Array) -> list[RowTable]:
        wanted = [self.shards[number] for number in numbers.tolist()]
        shards = [self.remote_outputs[each.source].open(each.shard) for each in wanted]
        return fetch_rows(shards, places.tolist())

    def _start_unmapped(self) -> None:
        shards = self.shards  # `mapped` must not refer to `self`: that cycle would keep the maps after the reader ends.

        @functools.lru_cache(MAPPED_SHARDS)
        def mapped(number: int) -> RowTable:
            return _map_shard(shards[number].path, shards[number].shard)

        self._mapped = mapped
        self._memory = BatchMemory()

    # A DataLoader's worker may get a pickled copy, which maps its own shards.
    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_mapped", "_memory")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_unmapped()


def _map_shard(path: str, shard: Shard) -> RowTable:
    """Memory-map a local shard. The map holds no file descriptor."""
    batches = read_shard(path, shard)
    try:
        table = RowTable(batches)
    except (pa.ArrowException, KeyError, TypeError) as error:
        raise DatakitError(f"{path}: damaged ({error}). {WAY_OUT}") from None
    if table.rows != shard.rows:
        raise DatakitError(f"{path}: has {table.rows:,} rows, and the manifest says {shard.rows:,}. {WAY_OUT}")
    return table
