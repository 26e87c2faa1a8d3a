"""A run as a command sees it: stages of tasks, of which only the unfinished ones are run."""

import logging
from collections.abc import Sequence
from typing import Any, get_type_hints

import msgspec

from datakit import storage
from datakit.runtime import receipts
from datakit.runtime.executors.base import Executor
from datakit.runtime.progress import progress
from datakit.runtime.receipts import Receipt
from datakit.runtime.settings import RunSettings
from datakit.runtime.tasks import Assignment, R, Stopped, Task
from datakit.shards.names import WORK

log = logging.getLogger("datakit")

_MOST_BYTES_TO_REDO = 256 << 20  # Up to this size, a cheap stage takes only moments.


class Run:
    def __init__(self, out: str, settings: RunSettings, executor: Executor, owner_file: str) -> None:
        self.out = out
        self.settings = settings
        self._executor = executor
        self._owner_file = owner_file
        self._cheap_bytes: dict[str, int] = {}  # For each stage that is cheap to redo, how much of it is done.

    def scratch(self, *names: str) -> str:
        """A path for a file that lasts until the run has finished."""
        return storage.join(self.out, WORK, *names)

    def stage(self, name: str, tasks: Sequence[Task[R]], cheap_to_redo: bool = False) -> list[R]:
        """The results of these tasks, in order. Only those without a sound receipt run.

        A run that meets bad data when it has finished only a little of stages that are `cheap_to_redo` keeps nothing.
        """
        receipt_names = receipts.names_for(task.size for task in tasks)
        done = self._earlier_receipts(name, receipt_names)
        try:
            if len(done) < len(tasks):
                self._execute(name, tasks, receipt_names, done)
        finally:
            if cheap_to_redo:
                self._cheap_bytes[name] = sum(tasks[number].size for number in list(done))
        return [_result(task, done[number]) for number, task in enumerate(tasks)]

    def is_worth_resuming(self) -> bool:
        if sum(self._cheap_bytes.values()) > _MOST_BYTES_TO_REDO:
            return True
        return any(stage not in self._cheap_bytes for stage in receipts.stages(self.out))

    def _earlier_receipts(self, stage: str, receipt_names: list[str]) -> dict[int, Receipt]:
        """By the number of their task."""
        saved = receipts.load(self.out, stage, read_files=not self._executor.is_continuation)
        if not saved.keys() <= set(receipt_names):
            raise Stopped(
                f"{self.out}: was begun by a release of datakit that divides the work differently. "
                "Finish it with that release, or add --overwrite to start afresh."
            )
        return {number: saved[name] for number, name in enumerate(receipt_names) if name in saved}

    def _execute(
        self, stage: str, tasks: Sequence[Task[Any]], receipt_names: list[str], done: dict[int, Receipt]
    ) -> None:
        """Run the tasks that are not in `done`, and add each as it finishes."""
        if done:
            log.info("Resuming: %d of %d %s tasks are done.", len(done), len(tasks), stage)
        folder = receipts.stage_folder(self.out, stage)
        pending = [number for number in range(len(tasks)) if number not in done]
        assignments = [
            Assignment(tasks[number], self.out, storage.join(folder, receipt_names[number]), self._owner_file)
            for number in pending
        ]
        total_bytes = sum(task.size for task in tasks)
        done_bytes = sum(tasks[number].size for number in done)
        with progress(stage, total_bytes, done_bytes, self.settings.quiet) as advance:

            def finished(position: int, receipt: bytes) -> None:
                assignment = assignments[position]
                done[pending[position]] = receipts.decode(assignment.receipt_file, receipt)
                advance(assignment.task.size)

            self._executor.execute(stage, assignments, finished)


def _result(task: Task[R], receipt: Receipt) -> R:
    result_type = get_type_hints(task.function).get("return", Any)
    return msgspec.json.decode(receipt.result, type=result_type)
