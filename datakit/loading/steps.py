"""Counting a Loader's steps, also when a torch DataLoader reads it. Nothing here imports torch.

A DataLoader's workers read ahead, each from its own copy of the Loader. Only the DataLoader's iterator knows how many
batches the training loop has taken, and torch gives a dataset no way to ask. So when workers start, we find that
iterator on the call stack, and from then on read its count. This uses two private names, `_dataset` and `_num_yielded`.
"""

import inspect
import os
import sys
from typing import Any

from datakit.errors import DatakitError


def _worker_info() -> Any:
    data = sys.modules.get("torch.utils.data")
    return data.get_worker_info() if data else None


def torch_worker() -> tuple[int, int]:
    """This DataLoader worker's number, and how many there are. Any other process is number 0 of 1."""
    info = _worker_info()
    return (info.id, info.num_workers) if info else (0, 1)


class StepCounter:
    """The step of the next batch. In worker w of n, the next batch is `step + w`, and each batch adds n."""

    def __init__(self) -> None:
        self._step = 0
        self._iterator: dict[str, Any] = {}  # A DataLoader iterator's attributes. Holding it would keep its workers.
        self._first_item: int | None = 0  # The step of item 0 in this pass of a DataLoader. None: not yet settled.
        self._is_known = True  # False while workers take batches that are not counted here.

    @property
    def step(self) -> int:
        return self._step + self._iterator.get("_num_yielded", 0)

    def set(self, step: int) -> None:
        self.advance(step - self.step)
        self._first_item = None
        self._is_known = True

    def advance(self, steps: int) -> None:
        self._step += steps

    def go_to_item(self, index: int) -> None:
        """Make the next batch the one for a DataLoader's item `index`.

        A pass starts at the current step. Its first item is 0, or a later one if a StatefulDataLoader has resumed.
        """
        worker, workers = torch_worker()
        if index < workers or self._first_item is None:
            if not self._is_known:
                raise DatakitError(
                    "A new pass cannot go on where this DataLoader's workers stopped. The Loader has no end, so keep "
                    "to one pass: use one iterator, with no sampler."
                )
            self._first_item = self.step + worker - index
            self._is_known = not _worker_info()  # A persistent worker never learns how much of its pass was used.
        self.advance(self._first_item + index - worker - self.step)

    def check_known(self) -> None:
        if not self._is_known and not _worker_info():
            raise DatakitError(
                "The Loader cannot count the batches that this DataLoader's workers deliver. Save the state of a "
                "StatefulDataLoader instead, or first set loader.step to the number of batches that you have used."
            )

    def follow(self, iterator: Any, can_count: bool) -> None:
        """Count the batches of a DataLoader's iterator whose workers are starting."""
        if self._iterator is not vars(iterator):
            self._step = self.step
            self._iterator = vars(iterator) if can_count else {}
            self._is_known = self._is_known and can_count

    def __getstate__(self) -> dict[str, Any]:
        _notice_starting_workers()  # Workers that are spawned get a pickled copy.
        return vars(self) | {"_step": self.step, "_iterator": {}}


def _notice_starting_workers() -> None:
    """If a DataLoader is starting workers in this thread, tell the counters in its dataset."""
    frame = inspect.currentframe()
    while frame and not frame.f_code.co_qualname.endswith("MultiProcessingDataLoaderIter.__init__"):
        frame = frame.f_back
    if frame is None:
        return
    iterator = frame.f_locals["self"]
    has_resumed = frame.f_locals.get("next_iter_state") is not None  # Then only its workers get the saved step.
    for part in _attributes(iterator._dataset):
        if isinstance(part, StepCounter):
            part.follow(iterator, can_count=not has_resumed)
        for inner in _attributes(part):
            if isinstance(inner, StepCounter):  # A dataset that wraps a Loader may yield anything for each batch.
                inner.follow(iterator, can_count=False)


def _attributes(value: object) -> list[object]:
    return list(getattr(value, "__dict__", {}).values())


os.register_at_fork(before=_notice_starting_workers)
