"""Packing a corpus of any size, in tasks.

Best fit over a whole corpus would not fit in memory, and over small parts it fills rows badly. So it has two rounds:

1. The examples of each shard are packed alone, and the rows that come out full are written. The examples of the other
   rows, about a tenth, are left over.
2. The leftovers of many shards are packed together, in windows of bounded size.

The rows are as full as if all had been packed at once, yet most tokens are written only once. `infill --pack` calls
`first_round` in the task that made the examples. No window mixes two splits, or two draws.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

import msgspec
import numpy as np

from datakit.arrays.ragged import Ragged
from datakit.packing.plan import RowPlan, best_fit, concat
from datakit.packing.rows import StoredShard, gather, lengths_of, select
from datakit.runtime.run import DataRun
from datakit.runtime.tasks import Task
from datakit.shards.examples import Examples, shard_schema
from datakit.shards.files import RowShape, shard_file, write_shard
from datakit.shards.manifest import Shard
from datakit.shards.output import WORK

_SMALL_TOKENS = 1 << 20  # Fewer than this are all left over, so that a small corpus becomes one shard.
_FULL_WITHIN = 512  # A row counts as full if at most seq_len / 512 of its places are free.
# A window of the second round holds about this many tokens, or this many rows if that is more.
_WINDOW_TOKENS = 1 << 24
_WINDOW_ROWS = 512


class WrittenShards(msgspec.Struct):
    """What a task wrote."""

    shards: list[Shard]
    leftovers: list[Shard] = []  # Scratch files with the examples for the second round.
    cut: int = 0  # How many examples were cut.

    def set_draw(self, draw: int) -> None:
        for shard in self.shards + self.leftovers:
            shard.draw = draw


@dataclass(frozen=True)
class Packer:
    out: str
    seq_len: int
    seed: int
    dtype: np.dtype
    labels: bool
    strategy: str = "best-fit"

    def pack(self, run: DataRun, stored: Sequence[StoredShard]) -> WrittenShards:
        """Pack the examples of these shards."""
        best_fit(np.ones(1, np.int64), self.seq_len, self.seed)  # Load numba once, for forked workers to inherit.
        if self.strategy == "concat":
            return self._pack_windows(run, stored, earlier=[])
        tasks = [
            Task(self._first_round_task, (each, number), each.shard.bytes)
            for own in _by_split(stored).values()
            for number, each in enumerate(own)
        ]
        return WrittenShards(self.second_round(run, run.stage("pack", tasks)))

    def first_round(self, window: list[Examples], split: str, number: int) -> WrittenShards:
        """Write the full rows of these examples as shard `number`, and the other examples to a scratch file."""
        lengths = lengths_of(window)
        is_left_over = np.ones(len(lengths), bool)
        written = WrittenShards([])
        if lengths.sum() >= _SMALL_TOKENS:
            plan = best_fit(lengths, self.seq_len, self.seed, most_free=self.seq_len // _FULL_WITHIN)
            is_left_over[plan.examples] = False
            written.shards = self._write(window, plan, split, number)
        if is_left_over.any():
            batch = select(window, np.flatnonzero(is_left_over)).to_batch()
            file = f"{WORK}/leftovers/{shard_file(split, number)}"
            written.leftovers = [write_shard(self.out, file, split, batch.schema, [batch])]
        return written

    def second_round(self, run: DataRun, results: Sequence[WrittenShards]) -> list[Shard]:
        """Pack the leftovers in these results of the first round. Returns the shards of both rounds."""
        shards = [shard for result in results for shard in result.shards]
        shape = RowShape(shard_schema("examples", self.dtype, self.labels), self.seq_len)
        leftovers = [StoredShard(self.out, shard, shape) for result in results for shard in result.leftovers]
        return shards + self._pack_windows(run, leftovers, earlier=shards).shards

    def _pack_windows(self, run: DataRun, stored: Sequence[StoredShard], earlier: Sequence[Shard]) -> WrittenShards:
        """Pack all of `stored`, into shards that are numbered after `earlier`."""
        tasks = []
        for split, own in _by_split(stored).items():
            names = [PurePosixPath(shard.file).stem for shard in earlier if shard.split == split]
            last_number = max((int(name.removeprefix("data-")) for name in names), default=-1)
            draws = itertools.groupby(own, key=lambda each: each.shard.draw)
            windows = [window for _, same_draw in draws for window in self._windows(list(same_draw))]
            for number, window in enumerate(windows, last_number + 1):
                size = sum(each.shard.bytes for each in window)
                tasks.append(Task(self._window_task, (window, split, number), size))
        results = run.stage("pack-windows", tasks)
        shards = [shard for result in results for shard in result.shards]
        return WrittenShards(shards, cut=sum(result.cut for result in results))

    def _windows(self, stored: list[StoredShard]) -> list[list[StoredShard]]:
        """Divide the shards, in order, into groups with about equal numbers of tokens."""
        total = max(sum(each.shard.tokens for each in stored), 1)
        count = math.ceil(total / max(_WINDOW_TOKENS, _WINDOW_ROWS * self.seq_len))
        windows: dict[int, list[StoredShard]] = {}
        tokens_before = 0
        for each in stored:
            windows.setdefault(tokens_before * count // total, []).append(each)
            tokens_before += each.shard.tokens
        return list(windows.values())

    def _first_round_task(self, stored: StoredShard, number: int) -> WrittenShards:
        written = self.first_round(self._load(stored), stored.shard.split, number)
        written.set_draw(stored.shard.draw)
        return written

    def _window_task(self, stored: list[StoredShard], split: str, number: int) -> WrittenShards:
        window = list(itertools.chain.from_iterable(map(self._load, stored)))
        if self.strategy == "concat":
            plan = concat(lengths_of(window), self.seq_len)
        else:
            plan = best_fit(lengths_of(window), self.seq_len, self.seed)
        cut = int((np.bincount(plan.examples) > 1).sum())
        written = WrittenShards(self._write(window, plan, split, number), cut=cut)
        written.set_draw(stored[0].shard.draw)
        return written

    def _write(self, window: list[Examples], plan: RowPlan, split: str, number: int) -> list[Shard]:
        if len(plan.examples) == 0:
            return []
        schema = shard_schema("packed", self.dtype, self.labels)
        return [write_shard(self.out, shard_file(split, number), split, schema, gather(window, plan))]

    def _load(self, stored: StoredShard) -> list[Examples]:
        """Inputs may differ in the width of their ids, and in having labels. Text without labels is all trained on."""
        window = []
        for examples in stored.examples():
            labels = examples.labels
            if self.labels and labels is None:
                labels = examples.ids.values.astype(np.int32)
            ids = Ragged(examples.ids.values.astype(self.dtype, copy=False), examples.ids.offsets)
            window.append(examples._replace(ids=ids, labels=labels))
        return window


def _by_split(stored: Sequence[StoredShard]) -> dict[str, list[StoredShard]]:
    """Each split's shards, draw by draw."""
    splits: dict[str, list[StoredShard]] = {}
    for each in sorted(stored, key=lambda each: each.shard.draw):
        splits.setdefault(each.shard.split, []).append(each)
    return splits
