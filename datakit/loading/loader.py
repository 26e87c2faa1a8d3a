"""The Loader: batches for training, with the same global batch at each step whatever the number of ranks."""

import itertools
import math
import numbers
import os
import sys
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

import msgspec
import numpy as np
import xxhash

from datakit.arrays.kernels import Array
from datakit.errors import DatakitError, UsageError
from datakit.loading.mixes import epoch_rows, token_shares, whole_shares
from datakit.loading.order import LAST_PLACE, RowOrder, SourceOrder
from datakit.loading.reader import PADDING, RowReader
from datakit.loading.rows import Batch
from datakit.loading.steps import StepCounter, torch_worker
from datakit.shards.manifest import Shard
from datakit.shards.output import open_tokens

# Small batches are read several at once. From a disk, handing one to a thread costs more than reading it. From a URL,
# that keeps enough requests under way, and a smaller read wastes less when the run stops.
_TOKENS_A_READ = 1 << 18
_TOKENS_A_REMOTE_READ = 1 << 16
_MOST_BATCHES_A_READ = 16

_STATE_KEYS = {"step", "fingerprint", "seed", "global_batch_size"}


class Loader:
    """This rank's share of an endless, shuffled stream of rows, from an output folder or a `{folder: weight}` mix.

    A batch is a dict of arrays `[rows, seq_len]`: `input_ids` and `labels` (int64; not shifted; -100 where nothing is
    trained), `position_ids` and `segment_ids` (int32; from 1, and 0 is padding).

    Iterating starts at `step` and advances it, while `prefetch` threads read ahead. From a URL, only this rank's rows
    are fetched. `rows` is the number of rows in one epoch of each source, summed, and `token_shares` is each source's
    share of the tokens. `cache_dir` and `cache_gb` have no effect, as nothing is kept on the disk.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | Mapping[Any, float],
        split: str = "train",
        global_batch_size: int = 256,
        rank: int = 0,
        world_size: int = 1,
        seed: int = 0,
        *,
        prefetch: int = 2,
        cache_dir: object = None,
        cache_gb: object = None,
    ) -> None:
        mix = {path: 1.0} if isinstance(path, str | os.PathLike) else path
        if not isinstance(mix, Mapping) or not mix:
            raise UsageError(f"The Loader takes a folder or a {{folder: weight}} mix, not {path!r}.")
        shares = whole_shares([_positive(f"The weight of {folder}", weight) for folder, weight in mix.items()])
        self.global_batch_size = _whole("global_batch_size", global_batch_size, 1)
        self.world_size = _whole("world_size", world_size, 1)
        self.rank = _whole("rank", rank, 0, world_size - 1)
        self.seed = _whole("seed", seed, -(2**63), 2**64 - 1)
        self._prefetch = _whole("prefetch", prefetch, 0)
        self._local_rows, left_over = divmod(self.global_batch_size, self.world_size)
        if left_over:
            raise UsageError(
                f"A global batch of {global_batch_size} rows does not divide among {world_size} ranks. "
                f"Choose a multiple of {world_size}."
            )

        outputs = [open_tokens(folder) for folder in mix]
        self._folders = [output.folder for output in outputs]
        self._reader = RowReader(outputs, split)
        self.seq_len = self._reader.seq_len
        self.rows = sum(epoch_rows(output, split) for output in outputs)
        self.token_shares = token_shares(outputs, split, shares)

        contents = [output.fingerprint(split) for output in outputs]
        self._fingerprint = _fingerprint(self.seq_len, contents, shares)
        self._source_fingerprints = [_fingerprint(self.seq_len, [each], [1]) for each in contents]
        self._shares = shares
        self._order = self._first_order(self.seed)
        self._counter = StepCounter()
        self._item_streams: dict[int, Iterator[Batch]] = {}  # By process, since a forked one has no threads.

    @property
    def step(self) -> int:
        """The step of the next batch, from 0. It can be set."""
        return self._counter.step

    @step.setter
    def step(self, step: int) -> None:
        self._counter.set(_whole("step", step, 0))

    def batch(self, step: int) -> Batch:
        """This rank's contiguous slice of global batch `step`. It does not move `self.step`."""
        return self._reader.read(self._own_rows(step))

    def __iter__(self) -> Iterator[Batch]:
        worker, workers = torch_worker()
        while True:
            order = self._order
            own_steps = itertools.count(self.step + worker, workers)
            for batch in self._read_ahead(map(self._own_rows, own_steps)):
                self._counter.advance(workers)
                expected = self.step
                yield batch
                if self.step != expected or self._order is not order:  # What was read ahead is now of no use.
                    break

    def evaluation(self, rows: int | None = None) -> Iterator[Batch]:
        """One pass that gives each row (or each of the first `rows`) to exactly one rank, in stored order.

        Every rank gets the same number of full-sized batches: the last is filled with rows of padding.
        """
        stored = self._reader.rows
        stop = stored if rows is None else min(_whole("rows", rows, 0), stored)
        own = self.rank * self._local_rows + np.arange(self._local_rows)
        starts = range(0, stop, self.global_batch_size)
        return self._read_ahead(np.where(start + own < stop, start + own, PADDING) for start in starts)

    def rows_read(self, step: int) -> list[int]:
        """For each source, how many rows all ranks have read before this step, in this stage and the earlier ones."""
        return self._order.rows_read(self._place(step))[: len(self._folders)]

    def state_dict(self) -> dict[str, Any]:
        """Where the stream is, as JSON values. It is the same on all ranks, and loads on any number of them."""
        self._counter.check_known()
        state: dict[str, Any] = {
            "step": self.step,
            "fingerprint": self._fingerprint,
            "seed": self.seed,
            "global_batch_size": self.global_batch_size,
        }
        if len(self._folders) > 1 or self._order.sources != self._first_order(self.seed).sources:
            state["sources"] = [list(msgspec.structs.astuple(source)) for source in self._order.sources]
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume the run that saved this state. The data, the seed and the global batch size must be the same."""
        saved_order = _saved_order(state)
        if state["fingerprint"] != self._fingerprint:
            raise DatakitError(
                f"{', '.join(self._folders)}: not the data that this state was saved with (fingerprint "
                f"{self._fingerprint}, saved {state['fingerprint']}). Use the same shards, split and weights, or start "
                "a new stage."
            )
        for name, ours in (("seed", self.seed), ("global_batch_size", self.global_batch_size)):
            if state[name] != ours:
                raise DatakitError(
                    f"This state was saved with {name} {state[name]}, not {ours}. Use that, or start a new stage."
                )
        if saved_order and [source.share for source in saved_order.sources if source.share] != self._shares:
            raise _not_a_state()
        self.step = state["step"]
        self._order = saved_order or self._first_order(self.seed)

    def continue_from(self, state: Mapping[str, Any]) -> None:
        """Start a new stage at step 0, going on in each source where the run that saved `state` stopped.

        The mix, the seed and the batch size may all differ. A source is known by its contents, and a new one starts at
        its beginning. Release 0.1.0 did not record the sources of a mix, so only the same mix can go on from its state.
        """
        earlier = _saved_order(state) or self._unrecorded_order(state)
        places = _whole("step", state["step"], 0) * state["global_batch_size"]
        self._order = self._first_order(self.seed).following(earlier, places)
        self.step = 0

    # These three make it a dataset for a torch DataLoader, without importing torch.
    def __getitem__(self, index: int) -> Batch:
        self._counter.go_to_item(index)
        stream = self._item_streams.pop(os.getpid(), None) or iter(self)
        batch = next(stream)
        self._item_streams[os.getpid()] = stream  # Not after an error, which ends a generator.
        return batch

    def __getitems__(self, indices: Sequence[int]) -> NoReturn:
        raise UsageError("Each item of a Loader is a whole batch. Give the DataLoader batch_size=None.")

    def __len__(self) -> int:
        return sys.maxsize

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_item_streams": {}}

    def _first_order(self, seed: int) -> RowOrder:
        return RowOrder.first(self._source_fingerprints, self._shares, seed)

    def _unrecorded_order(self, state: Mapping[str, Any]) -> RowOrder:
        """The order of a first stage whose state lists no sources. A single source has the state's own fingerprint."""
        if state["fingerprint"] == self._fingerprint:
            return self._first_order(state["seed"])
        return RowOrder.first([state["fingerprint"]], [1], state["seed"])

    def _read_ahead(self, wanted: Iterator[Array]) -> Iterator[Batch]:
        """A batch for each array of row numbers, with `prefetch` threads reading ahead."""
        if self._prefetch == 0:
            yield from map(self._reader.read, wanted)
            return
        size = self._local_rows
        tokens = _TOKENS_A_REMOTE_READ if self._reader.remote_outputs else _TOKENS_A_READ
        batches_a_read = min(_MOST_BATCHES_A_READ, max(1, tokens // (size * self.seq_len)))
        pool = ThreadPoolExecutor(self._prefetch, "datakit-loader")
        reads = (pool.submit(self._reader.read, rows) for rows in _joined(wanted, batches_a_read))
        try:
            pending = deque(itertools.islice(reads, self._prefetch))
            while pending:
                block = pending.popleft().result()
                pending.extend(itertools.islice(reads, 1))
                for start in range(0, len(block["labels"]), size):
                    yield {name: array[start : start + size] for name, array in block.items()}
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _own_rows(self, step: int) -> Array:
        return self._rows_at(self._place(step) + self.rank * self._local_rows, self._local_rows)

    def _place(self, step: int) -> int:
        """Where global batch `step` starts in the stream of rows."""
        return _whole("step", step, 0, LAST_PLACE // self.global_batch_size) * self.global_batch_size

    def _rows_at(self, place: int, count: int) -> Array:
        return self._order.rows(place, count, self._reader.source_draws, self._reader.draw_rows)


def locate_batch(loader: Loader, step: int) -> list[tuple[int, Shard, int]]:
    """For each row of global batch `step`: its source's place in the mix, its shard, and its place in that shard."""
    rows = loader._rows_at(loader._place(step), loader.global_batch_size)
    shard_numbers, places = loader._reader.locate(rows)
    shards = [loader._reader.shards[number] for number in shard_numbers]
    return [(each.source, each.shard, place) for each, place in zip(shards, places.tolist(), strict=True)]


def _fingerprint(seq_len: int, contents: list[str], shares: list[int]) -> str:
    """Stored checkpoints hold this value, so how it is made never changes."""
    return xxhash.xxh3_64_hexdigest(repr((seq_len, list(zip(contents, shares, strict=True)))).encode())


def _saved_order(state: Mapping[str, Any]) -> RowOrder | None:
    """The order that a state records, if it does. Raises if it is no Loader's state."""
    if not isinstance(state, Mapping) or not state.keys() >= _STATE_KEYS:
        raise _not_a_state()
    try:
        sources = msgspec.convert(state.get("sources", []), list[SourceOrder])
    except msgspec.ValidationError:
        raise _not_a_state() from None
    return RowOrder(sources) if sources else None


def _not_a_state() -> DatakitError:
    return DatakitError("This is not a Loader's state. Pass what state_dict() returned.")


def _joined(arrays: Iterator[Array], count: int) -> Iterator[Array]:
    """Each `count` of the arrays as one."""
    for first in arrays:
        yield np.concatenate([first, *itertools.islice(arrays, count - 1)])


def _positive(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise UsageError(f"{name} must be a number above 0, not {value!r}.")
    return float(value)


def _whole(name: str, value: Any, low: int, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise UsageError(f"{name} must be a whole number {span}, not {value!r}.")
    return int(value)
