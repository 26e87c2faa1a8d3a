"""The local executor: a pool of processes on this machine."""

import ctypes
import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor, as_completed
from typing import Any

from datakit.errors import DatakitError
from datakit.jobs.tasks import Task, perform

# These start thread pools that a forked child would wait on for ever.
_UNSAFE_TO_FORK = ("polars", "torch", "jax", "ray", "grpc")


def cores() -> int:
    available = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:  # A container's CPU quota.
        with open("/sys/fs/cgroup/cpu.max") as file:
            quota, period = map(int, file.read().split())
        return min(available, -(-quota // period))
    except (OSError, ValueError):
        return available


def execute(tasks: Sequence[Task], workers: int | None) -> Iterator[tuple[int, Any]]:
    """Each task's position and result, as they finish."""
    workers = min(workers or cores(), len(tasks))
    if workers <= 1 or multiprocessing.current_process().daemon or tasks[0].receipt.startswith("memory://"):
        yield from enumerate(map(perform, tasks))
        return
    pool = _pool(workers)
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # Arrow's idle threads fork safely.
            futures = {pool.submit(perform, task): i for i, task in enumerate(tasks)}
        for future in as_completed(futures):
            yield futures[future], future.result()
    except BrokenExecutor:
        raise DatakitError(
            "A worker was killed, perhaps for lack of memory. Finished tasks are kept: "
            "run the same command again to resume, with fewer --workers if memory is short."
        ) from None
    finally:
        # Idle or not, no worker has anything worth waiting for: a task's files are whole or absent.
        for process in list((pool._processes or {}).values()):  # type: ignore[attr-defined]
            if process.is_alive():
                os.kill(process.pid, signal.SIGKILL)
        pool.shutdown()


def _pool(workers: int) -> Executor:
    """Forked workers inherit the loaded kernels and tokenizer. loky's start afresh, and need no `__main__` guard."""
    options: dict[str, Any] = {"initializer": _start_worker, "initargs": (os.getpid(),)}
    if sys.platform == "linux" and threading.active_count() == 1 and sys.modules.keys().isdisjoint(_UNSAFE_TO_FORK):
        return ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), **options)
    import loky

    return loky.ProcessPoolExecutor(workers, **options)


def _start_worker(driver: int) -> None:
    def follow_driver() -> None:
        while os.getppid() == driver:
            time.sleep(0.1)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the driver's to handle.
    threading.Thread(target=follow_driver, daemon=True).start()
    keep_freed_memory()


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. Otherwise each batch's arrays are new pages, which the system must clear."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        trim_threshold, mmap_threshold = -1, -3
        libc.mallopt(trim_threshold, 128 << 20)
        libc.mallopt(mmap_threshold, 32 << 20)
