"""A worker process, and how a task's result, error and warnings get from it to the driver."""

import contextlib
import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn

from datakit import memory, storage
from datakit.errors import DatakitError
from datakit.runtime.tasks import Assignment, compute

_DRIVER_CHECK_SECONDS = 0.1

log = logging.getLogger("datakit")


class Worker:
    """A forked one inherits the loaded kernels and tokenizer. The other kind starts afresh, and serves every stage."""

    def __init__(self, fork: bool) -> None:
        self.is_forked = fork
        self.connection, workers_end = Pipe()
        self._process: subprocess.Popen[bytes] | None = None
        with workers_end:
            if fork:
                self._pid = _fork(workers_end)
            else:
                self._process = _start_interpreter(workers_end)
                self._pid = self._process.pid

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._pid, signal.SIGKILL)

    def reap(self) -> None:
        self.connection.close()
        if self._process:
            self._process.wait()
            return
        with contextlib.suppress(ChildProcessError):  # The program may ignore SIGCHLD.
            os.waitpid(self._pid, 0)


def _fork(connection: Connection) -> int:
    driver = os.getpid()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # Arrow's idle threads fork safely.
        pid = os.fork()
    if pid == 0:
        _serve(connection, driver)
    return pid


def _start_interpreter(connection: Connection) -> "subprocess.Popen[bytes]":
    import_path = os.pathsep.join(map(str, sys.path))
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, str(connection.fileno()), str(os.getpid())],
        stdin=subprocess.DEVNULL,
        pass_fds=[connection.fileno()],
        env={"OPENBLAS_NUM_THREADS": "1", **os.environ, "PYTHONPATH": import_path},
    )


def _serve(connection: Connection, driver: int) -> NoReturn:
    """Compute the tasks that the driver sends, for as long as it lives."""
    try:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, {signal.SIGINT})  # Ctrl-C is the driver's to handle.
        threading.Thread(target=_exit_with, args=(driver,), daemon=True).start()
        memory.keep_freed()
        while True:
            connection.send_bytes(reply(compute, connection.recv_bytes()))
    finally:
        os._exit(1)  # A forked worker must never return into the driver's code.


def _exit_with(driver: int) -> NoReturn:
    while os.getppid() == driver:
        time.sleep(_DRIVER_CHECK_SECONDS)
    os._exit(1)


class _Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


def reply(function: Callable[[Assignment], Any], pickled_assignment: bytes) -> bytes:
    """The value or the error of `function(assignment)`, with its warnings, for the driver to `unpack`."""
    warnings = _Warnings()
    log.handlers = [warnings]
    log.propagate = False
    out = ""
    try:
        assignment = pickle.loads(pickled_assignment)
        out = assignment.out
        value = function(assignment)
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # A panic in a Rust library is no Exception.
        return pickle.dumps((None, _portable(error, out), warnings.messages))
    return pickle.dumps((value, None, warnings.messages))


def unpack(pickled_reply: bytes) -> Any:
    value, error, warnings = pickle.loads(pickled_reply)
    for message in warnings:
        log.warning("%s", message)
    if error:
        raise error
    return value


def _portable(error: BaseException, out: str) -> BaseException:
    """Not every library's errors can be pickled."""
    if isinstance(error, DatakitError):
        return error
    if isinstance(error, MemoryError):
        return MemoryError()
    if storage.is_failure(error):
        return storage.explain(out, error)
    return RuntimeError("A task failed in its worker.\n" + "".join(traceback.format_exception(error)))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), driver=int(sys.argv[2]))
