"""The Ray executor. Only a task's description and its receipt travel through Ray; the nodes do their own I/O.

Starting a cluster uses two private names of Ray 2.61, so the `ray` extra has an upper bound.
"""

import contextlib
import logging
import os
import pickle
import shutil
import signal
import site
import tempfile
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from datakit import memory
from datakit.errors import DatakitError, require
from datakit.runtime.executors import Executor, Finished, Job
from datakit.runtime.executors.worker import reply, unpack
from datakit.runtime.tasks import Assignment, Stopped, perform

_RETRIES = 5  # For each task, when its worker or its node is lost. An error of the task's own is not retried.

# More tasks are submitted than the cluster can run, so that its autoscaler sees the demand.
_SUBMITTED_FOR_EACH_CPU = 4
_LEAST_SUBMITTED = 1024


def _perform(pickled_assignment: bytes, users_home: str | None) -> bytes:
    if users_home:
        os.environ["HOME"] = users_home
    memory.keep_freed()
    return reply(perform, pickled_assignment)


class Ray(Executor):
    """Joins the cluster that the program is in, or RAY_ADDRESS, or the one started here last; else starts its own."""

    def __init__(self, workers: int | None) -> None:
        self._ray: Any = require("ray", "ray")
        self._workers = workers
        self._connection = contextlib.ExitStack()
        self._users_home: str | None = None
        if not self._ray.is_initialized():
            self._connect()
        self._remote = self._ray.remote(num_cpus=1, max_retries=_RETRIES)(_perform)

    @classmethod
    def start(cls, job: Job) -> "Ray":
        return cls(job.settings.workers)

    def execute(self, stage: str, assignments: Sequence[Assignment], finished: Finished) -> None:
        ray = self._ray
        waiting = deque(enumerate(assignments))
        running: dict[Any, int] = {}
        try:
            most_running = self._most_running()
            while waiting or running:
                while waiting and len(running) < most_running:
                    position, assignment = waiting.popleft()
                    reference = self._remote.remote(pickle.dumps(assignment), self._users_home)
                    running[reference] = position
                ray.wait(list(running), timeout=1)
                ready, _ = ray.wait(list(running), num_returns=len(running), timeout=0)
                for reference in ready:
                    position = running.pop(reference)
                    finished(position, unpack(ray.get(reference)))
        except ray.exceptions.RayError as error:
            raise Stopped(
                f"Ray could not finish a {stage} task ({_last_line(error)}). Check that every node has this release of "
                "datakit and enough memory. Finished tasks are kept: run the same command again to resume."
            ) from None
        finally:
            for reference in running:
                with contextlib.suppress(ray.exceptions.RayError):
                    ray.cancel(reference, force=True)

    def close(self) -> None:
        self._connection.close()

    def _connect(self) -> None:
        sigterm_handler = signal.getsignal(signal.SIGTERM)
        try:
            self._users_home = self._connection.enter_context(connected(self._ray))
        except (ConnectionError, RuntimeError, ValueError) as error:
            raise DatakitError(
                f"Ray cannot be joined or started ({_last_line(error)}). "
                "Set RAY_ADDRESS to a running cluster's HOST:PORT, or to `local` for one on this machine."
            ) from None
        finally:
            if sigterm_handler is not None and threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, sigterm_handler)  # Ray puts in its own.

    def _most_running(self) -> int:
        if self._workers:
            return self._workers
        cpus = int(self._ray.cluster_resources().get("CPU", 0))
        return max(_SUBMITTED_FOR_EACH_CPU * cpus, _LEAST_SUBMITTED)


def _last_line(error: Exception) -> str:
    """Ray's errors quote a traceback, and end with the cause."""
    return str(error).strip().rpartition("\n")[2].rstrip(".") or type(error).__name__


@contextlib.contextmanager
def connected(ray: Any) -> Iterator[str | None]:
    """Gives the user's home folder if the workers start with another, as those of a new cluster do."""
    with contextlib.ExitStack() as connection:
        users_home = None
        with contextlib.ExitStack() as starting:
            if _would_start_a_cluster(ray):
                users_home = os.path.expanduser("~")
                home = connection.enter_context(tempfile.TemporaryDirectory(prefix="datakit-ray-"))
                starting.enter_context(_keeping_to_this_machine(ray, home, users_home))
            connection.callback(ray.shutdown)
            ray.init(include_dashboard=False, logging_level=logging.WARNING)
        yield users_home


def _would_start_a_cluster(ray: Any) -> bool:
    """The public way to ask, `init("auto")`, would also join another program's temporary cluster."""
    return ray._private.services.get_ray_address_from_environment(None, None) in (None, "local")


@contextlib.contextmanager
def _keeping_to_this_machine(ray: Any, home: str, users_home: str) -> Iterator[None]:
    """A cluster that starts in here listens on loopback only, and contacts no other host.

    Ray has no option for either. Even with usage statistics off, its head asks each cloud's metadata address where it
    runs, unless its home folder has a cluster config. So it gets a home of its own.
    """
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    _share_token(users_home, home)
    variables = {
        "HOME": home,
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Makes 127.0.0.1 the node's address, on Linux too.
    }
    constants = ray._private.ray_constants  # This process has read the last of those already, on import.
    was_enabled = constants.ENABLE_RAY_CLUSTER
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    constants.ENABLE_RAY_CLUSTER = False
    try:
        yield
    finally:
        constants.ENABLE_RAY_CLUSTER = was_enabled
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)
        _share_token(home, users_home)


def _share_token(from_home: str, to_home: str) -> None:
    """A process keeps the first access token that it has read or made, so both homes need that one."""
    token = Path(from_home, ".ray", "auth_token")
    copy = Path(to_home, ".ray", "auth_token")
    with contextlib.suppress(OSError):
        if token.exists() and not copy.exists():
            copy.parent.mkdir(mode=0o700, exist_ok=True)
            shutil.copy(token, copy)
