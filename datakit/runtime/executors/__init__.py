"""Where tasks run: on this machine, on Ray or on Slurm.

A new executor is a module here, a row of the table below, and a choice of --executor.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pkgutil import resolve_name

from datakit import storage
from datakit.runtime.settings import RunSettings
from datakit.runtime.tasks import Assignment
from datakit.shards.output import WORK

Finished = Callable[[int, bytes], None]  # Takes an assignment's position and its receipt, on any thread.

# Each is imported only when it is needed.
_EXECUTORS = {
    "local": "datakit.runtime.executors.local:Local",
    "ray": "datakit.runtime.executors.ray:Ray",
    "slurm": "datakit.runtime.executors.slurm:Slurm",
}


@dataclass(frozen=True)
class Job:
    """One call of a command."""

    out: str  # An absolute path, or a URL.
    settings: RunSettings
    command: str
    again: Callable[..., object]  # Makes the same call. It can be pickled, and takes the keyword `overwrite`.


class Detached(BaseException):
    """The run goes on in other processes. This leaves the stages and lets go of the lock, and is no failure."""

    def __init__(self, wait: Callable[[], bool]) -> None:
        self.wait = wait  # Returns when they have ended: True if the output is finished, False if it is to be resumed.


class Executor(ABC):
    """Runs the tasks of one run's stages.

    One whose tasks can outlive the command keeps its records in `.datakit/NAME/`, under its name in the table. It is
    then asked about them, with `check_idle` and `cancel_earlier`, whichever executor the next command uses.
    """

    is_continuation = False  # Whether the earlier stages' files were written just now, and need not be read again.

    @classmethod
    @abstractmethod
    def start(cls, job: Job) -> "Executor": ...

    @abstractmethod
    def execute(self, stage: str, assignments: Sequence[Assignment], finished: Finished) -> None:
        """Return when all are done, or raise Detached."""

    def close(self) -> None:
        return None

    @staticmethod
    def check_idle(job: Job) -> None:
        """Raise if an earlier command's tasks are still under way: Detached if `job` can simply wait for them."""
        return None

    @staticmethod
    def cancel_earlier(job: Job) -> None:
        """See to it that what remains of an earlier command's tasks publishes nothing."""
        return None


def start(job: Job) -> Executor:
    return _executor(job.settings.executor).start(job)


def check_idle(job: Job) -> None:
    for executor in _concerned(job):
        executor.check_idle(job)


def cancel_earlier(job: Job) -> None:
    for executor in _concerned(job):
        executor.cancel_earlier(job)


def _executor(name: str) -> type[Executor]:
    return resolve_name(_EXECUTORS[name])


def _concerned(job: Job) -> list[type[Executor]]:
    """The job's own executor, and each that has left records in the output."""
    records = storage.list_names(storage.join(job.out, WORK))
    return [_executor(name) for name in _EXECUTORS if name == job.settings.executor or name in records]
