"""What each Slurm job runs: its share of an array's tasks, or the command again, once the array has ended."""

import contextlib
import logging
import os
import pickle
import sys
import time

from datakit import memory, storage
from datakit.errors import DatakitError, log_to_stderr, printable
from datakit.runtime.executors.local import Local
from datakit.runtime.executors.slurm import (
    ERROR_LABEL,
    WARNING_LABEL,
    Continuation,
    HandedOn,
    SlurmRun,
    current_continuation,
)
from datakit.runtime.lock import Busy
from datakit.runtime.tasks import Assignment, Stopped, check_owner

_PATIENCE_SECONDS = 120  # The process that submitted this job may not have let go of the folder yet.


def main(out: str, name: str, digest: str) -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    log_to_stderr(logging.WARNING)
    run = SlurmRun(out, name)
    label = ERROR_LABEL
    try:
        orders = run.load_orders(digest)
        if isinstance(orders, Continuation):
            _continue(orders)
        else:
            label = WARNING_LABEL  # The continuation decides whether the run has failed.
            share = orders[int(os.environ["SLURM_ARRAY_TASK_ID"])]
            _run_share(run, pickle.loads(share))
    except Exception as error:
        if not isinstance(error, DatakitError) and not storage.is_failure(error):
            raise
        message = printable(str(_explained(run, error)))
        sys.exit(label + message.replace("\n", "\\n"))


def _run_share(run: SlurmRun, assignments: list[Assignment]) -> None:
    """Running again would not mend a task's own error, so that is saved for the continuation to report."""
    memory.keep_freed()
    cpus = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE", "1")
    try:
        with contextlib.closing(Local(int(cpus))) as local:
            local.execute("", assignments, lambda position, receipt: None)
    except (Stopped, MemoryError):
        check_owner(run.out, run.owner_file)
        raise Stopped("A Slurm job lost a worker, perhaps for lack of memory. Its tasks are tried again.") from None
    except Exception as error:
        if storage.exists(run.owner_file):
            run.save_failure(_explained(run, error))
        raise


def _continue(continuation: Continuation) -> None:
    current_continuation.set(continuation)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            with contextlib.suppress(HandedOn):
                continuation.again(overwrite=False)
            return
        except Busy:
            if time.monotonic() > deadline:
                raise


def _explained(run: SlurmRun, error: Exception) -> DatakitError:
    if isinstance(error, DatakitError):
        return error
    if storage.is_failure(error):
        return storage.explain(run.out, error)
    return Stopped(f"A task failed with {error!r}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
