"""The Ray executor. Only a task's description and its receipt travel through Ray; the nodes do their own I/O."""

import contextlib
import logging
import pickle
import signal
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any

from datakit.errors import DatakitError, require
from datakit.jobs.executors import worker
from datakit.jobs.tasks import Executor, Finished, Stopped, Task, perform

_RETRIES = 5  # For each task, when its worker or its node is lost. An error of the task's own is not retried.


def _perform(pickled_task: bytes) -> bytes:
    worker.keep_freed_memory()
    return worker.reply(perform, pickled_task)


class Ray(Executor):
    """Joins the cluster that the program is in, or RAY_ADDRESS, or the one started here last; else starts its own."""

    def __init__(self, workers: int | None) -> None:
        self._ray: Any = require("ray", "ray")
        self._workers, self._connected = workers, not self._ray.is_initialized()
        if self._connected:
            handler = signal.getsignal(signal.SIGTERM)
            try:
                self._ray.init(include_dashboard=False, logging_level=logging.WARNING)
            except (ConnectionError, RuntimeError, ValueError) as error:
                raise DatakitError(
                    f"Ray cannot be joined or started ({_last_line(error)}). "
                    "Set RAY_ADDRESS to a running cluster's HOST:PORT, or to `local` for one on this machine."
                ) from None
            finally:
                if handler is not None and threading.current_thread() is threading.main_thread():
                    signal.signal(signal.SIGTERM, handler)  # Ray puts in its own.
        self._remote = self._ray.remote(num_cpus=1, max_retries=_RETRIES)(_perform)

    def execute(self, stage: str, tasks: Sequence[Task], finished: Finished) -> None:
        ray, waiting = self._ray, deque(range(len(tasks)))
        running: dict[Any, int] = {}
        try:
            # More than the cluster can run, so that its autoscaler sees the demand.
            window = self._workers or max(4 * int(ray.cluster_resources().get("CPU", 0)), 1024)
            while waiting or running:
                while waiting and len(running) < window:
                    position = waiting.popleft()
                    running[self._remote.remote(pickle.dumps(tasks[position]))] = position
                ray.wait(list(running), timeout=1)
                for done in ray.wait(list(running), num_returns=len(running), timeout=0)[0]:
                    finished(running.pop(done), worker.unpack(ray.get(done)))
        except ray.exceptions.RayError as error:
            raise Stopped(
                f"Ray could not finish a {stage} task ({_last_line(error)}). Check that every node has this release of "
                "datakit and enough memory. Finished tasks are kept: run the same command again to resume."
            ) from None
        finally:
            for unfinished in running:
                with contextlib.suppress(ray.exceptions.RayError):
                    ray.cancel(unfinished, force=True)

    def close(self) -> None:
        if self._connected:
            self._ray.shutdown()


def _last_line(error: Exception) -> str:
    return str(error).strip().rpartition("\n")[2].rstrip(".") or type(error).__name__
