"""The shards of one or more outputs as one numbered run of rows."""

import functools
import warnings
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from datakit import storage
from datakit.arrays.kernels import Array
from datakit.arrays.ragged import offsets_of
from datakit.errors import DatakitError
from datakit.loading.batches import Batch, BatchMemory
from datakit.loading.cache import ShardCache
from datakit.loading.rows import WAY_OUT, MappedShard, copy_rows
from datakit.shards.manifest import Shard
from datakit.shards.output import TokenOutput, widest_tokenizer

MAPPED_SHARDS = 8192  # Linux allows a process 65,530 maps by default.
PADDING = -1  # In place of a row's number.


class SourceShard(NamedTuple):
    source: int  # Its output's place in the mix.
    shard: Shard
    path: str


class Sources:
    """Opening reads no shard. Each is mapped when a row of it is first needed.

    Source i has the draws `source_draws[i]:source_draws[i + 1]`, and draw j the rows `draw_rows[j]:draw_rows[j + 1]`.
    """

    def __init__(self, outputs: list[TokenOutput], split: str, cache: ShardCache) -> None:
        check_alike(outputs)
        self.outputs = outputs
        self.seq_len = outputs[0].manifest.seq_len
        self.shards: list[SourceShard] = []
        draw_sizes = []
        for source, output in enumerate(outputs):
            output.check_sums()
            draw_sizes.append(_draw_sizes(output, split))
            shards = sorted(output.shards(split), key=lambda shard: shard.draw)
            self.shards += [SourceShard(source, shard, output.path(shard.file)) for shard in shards]
        self.source_draws = offsets_of([len(sizes) for sizes in draw_sizes])
        self.draw_rows = offsets_of([size for sizes in draw_sizes for size in sizes])
        self._shard_rows = offsets_of([each.shard.rows for each in self.shards])

        self._pad_id = outputs[0].manifest.tokenizer.padding_id
        self._cache = cache
        self._is_remote = np.array([storage.is_url(each.path) for each in self.shards])
        self._warn_of_a_small_cache()
        self._start_unmapped()

    def locate(self, rows: Array) -> tuple[Array, Array]:
        """For each row, its shard's place in `shards` and its own place in that shard."""
        numbers = self._shard_rows.searchsorted(rows, side="right") - 1
        return numbers, rows - self._shard_rows[numbers]

    def read(self, rows: Array) -> Batch:
        batch = self._memory.new_batch(len(rows), self.seq_len)
        numbers, places = self.locate(rows)
        is_remote = self._is_remote[numbers] & (rows != PADDING)

        def copy(slots: Array, shards: list[MappedShard | None]) -> None:
            tables = np.array([shard.address if shard else 0 for shard in shards], np.int64)
            damaged = copy_rows(tables, places[slots], slots, self._pad_id, tuple(batch.values()))
            if damaged >= 0:
                slot = slots[damaged]
                path = self.shards[numbers[slot]].path
                raise DatakitError(
                    f"{path}: row {places[slot]} is damaged, or longer than the manifest says. {WAY_OUT}"
                )

        slots = np.flatnonzero(~is_remote)
        copy(slots, [None if number == PADDING else self._mapped(number) for number in numbers[slots].tolist()])
        for number in set(numbers[is_remote].tolist()):  # One at a time, so that the cache may evict the one before.
            slots = np.flatnonzero(numbers == number)
            remote = self.shards[number]
            copy(slots, [self._cache.open(remote.path, remote.shard)] * len(slots))
        return batch

    def _warn_of_a_small_cache(self) -> None:
        size = sum(self.shards[number].shard.bytes for number in np.flatnonzero(self._is_remote))
        if size > self._cache.limit:
            warnings.warn(
                f"The remote shards ({size / 1e9:.3g} GB) do not fit the cache ({self._cache.limit / 1e9:.3g} GB), so "
                "a shuffled pass will fetch each many times. Raise cache_gb, or copy them to a shared disk.",
                stacklevel=4,
            )

    def _start_unmapped(self) -> None:
        shards = self.shards  # `mapped` must not refer to `self`: that cycle would keep the maps after the Loader ends.

        @functools.lru_cache(MAPPED_SHARDS)
        def mapped(number: int) -> MappedShard:
            return MappedShard(shards[number].path, shards[number].shard)

        self._mapped = mapped
        self._memory = BatchMemory()

    # A DataLoader's worker gets a pickled copy, and maps its own shards.
    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_mapped", "_memory")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_unmapped()


def epoch_rows(output: TokenOutput, split: str) -> int:
    """An epoch is one draw. Draws differ a little in size, so this is their mean."""
    sizes = _draw_sizes(output, split)
    return round(sum(sizes) / len(sizes))


def _draw_sizes(output: TokenOutput, split: str) -> list[int]:
    """The rows of each draw that has any."""
    sizes: Counter[int] = Counter()
    for shard in output.shards(split):
        sizes[shard.draw] += shard.rows
    if sizes.total() == 0:
        raise DatakitError(f'{output.folder}: the split "{split}" has no rows. Choose other data.')
    return [sizes[draw] for draw in sorted(sizes) if sizes[draw]]


def check_alike(outputs: list[TokenOutput]) -> TokenOutput:
    """Refuse outputs whose rows cannot stand in one batch. Returns the one whose tokenizer serves for all."""
    widest = widest_tokenizer(outputs)
    for other in outputs:
        if other.manifest.seq_len != widest.manifest.seq_len:
            raise DatakitError(
                f"{widest.folder} and {other.folder} have rows of {widest.manifest.seq_len} and "
                f"{other.manifest.seq_len} tokens. Pack them with one --seq-len."
            )
    return widest
