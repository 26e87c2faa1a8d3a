"""The local executor: workers compute the tasks, and meanwhile the driver's threads wait for the disk.

Each worker has a pipe of its own. `concurrent.futures` shares one, and hung in 5 of 12 trials when a worker that sent
1 MB results was killed. Wherever it cannot fork, it also imports the user's `__main__` again.
"""

import contextlib
import math
import os
import pickle
import signal
import sys
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection, wait
from pathlib import Path

from datakit import memory
from datakit.runtime.executors import Executor, Finished, Job
from datakit.runtime.executors.worker import Worker, unpack
from datakit.runtime.tasks import Assignment, Stopped, Uncommitted, commit, compute

# These start thread pools that a forked child would wait on for ever.
_UNSAFE_TO_FORK = ("polars", "torch", "jax", "ray", "grpc")
_SPARE_COMMIT_THREADS = 2
_MOST_COMMIT_THREADS = 32


def cores() -> int:
    """Those that this process may use, within a container's quota."""
    available = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        available = len(os.sched_getaffinity(0))
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(available, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):
        return available


class Local(Executor):
    def __init__(self, workers: int | None) -> None:
        self._most_workers = workers or cores()
        self._workers: dict[Connection, Worker] = {}

    @classmethod
    def start(cls, job: Job) -> "Local":
        return cls(job.settings.workers)

    def execute(self, stage: str, assignments: Sequence[Assignment], finished: Finished) -> None:
        def commit_and_report(position: int, made: Uncommitted) -> None:
            finished(position, commit(assignments[position], made))

        commits: deque[Future[None]] = deque()
        thread_count = min(self._most_workers + _SPARE_COMMIT_THREADS, _MOST_COMMIT_THREADS)
        with ThreadPoolExecutor(thread_count) as threads:  # No thread starts before the workers are forked.
            try:
                for position, made in self._compute_all(assignments):
                    commits.append(threads.submit(commit_and_report, position, made))
                    while commits and commits[0].done():
                        commits.popleft().result()
            except BaseException:
                self.close()
                raise
            # Forking anew costs next to nothing, and passes on what the driver loads for the next stage.
            self._stop([worker for worker in self._workers.values() if worker.is_forked])
        for future in commits:
            future.result()

    def close(self) -> None:
        self._stop(list(self._workers.values()))

    def _compute_all(self, assignments: Sequence[Assignment]) -> Iterator[tuple[int, Uncommitted]]:
        """Each assignment's position and what it made, as they finish."""
        worker_count = min(self._most_workers, len(assignments))
        if worker_count == 1 or assignments[0].out.startswith("memory://"):
            yield from enumerate(map(compute, assignments))
            return
        self._start_workers(worker_count)
        waiting = deque(enumerate(assignments))
        running: dict[Connection, int] = {}

        def send_next(connection: Connection) -> None:
            if not waiting:
                return
            position, assignment = waiting.popleft()
            running[connection] = position
            with contextlib.suppress(ConnectionError):  # Reading from it reports a dead worker.
                connection.send_bytes(pickle.dumps(assignment))

        for connection in self._workers:
            send_next(connection)
        while running:
            ready: list[Connection] = wait(running)  # type: ignore[assignment]
            for connection in ready:
                made = _receive(connection)
                position = running.pop(connection)
                send_next(connection)
                yield position, made

    def _start_workers(self, count: int) -> None:
        memory.release_freed()  # Or each forked worker would start with a copy.
        fork = _can_fork()
        # Workers inherit the mask, and so do not hear Ctrl-C even while they start.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
        try:
            while len(self._workers) < count:
                worker = Worker(fork)
                self._workers[worker.connection] = worker
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _stop(self, workers: list[Worker]) -> None:
        """No worker has anything worth waiting for: only the driver makes a task's files appear."""
        for worker in workers:
            del self._workers[worker.connection]
            worker.kill()
        for worker in workers:
            worker.reap()


def _can_fork() -> bool:
    if sys.platform != "linux" or threading.active_count() > 1:
        return False
    return not any(name in sys.modules for name in _UNSAFE_TO_FORK)


def _receive(connection: Connection) -> Uncommitted:
    try:
        reply = connection.recv_bytes()
    except (EOFError, OSError):
        raise Stopped(
            "A worker was killed, perhaps for lack of memory. Finished tasks are kept: "
            "run the same command again to resume, with fewer --workers if memory is short."
        ) from None
    return unpack(reply)
