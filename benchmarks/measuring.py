"""Timing a whole process, and watching its memory."""

import os
import resource
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

# No peer may call home while it is timed.
QUIET = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "WANDB_MODE": "offline",
}


class Measured(NamedTuple):
    seconds: float
    cpu_seconds: float
    memory: int  # The peak of the anonymous resident memory of all its processes. Pages shared by a fork count twice.
    output: str


def python(module: str, *words: object) -> list[str]:
    return [sys.executable, "-m", module, *map(str, words)]


def datakit(*words: object) -> list[str]:
    return python("datakit.cli", *words)


def measure(command: Sequence[str], cores: int | None = None, **variables: str) -> Measured:
    """Run a command to its end, on the first `cores` cores or on all. Linux only."""
    if cores:
        command = ["taskset", "-c", ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores])), *command]
    os.sync()  # An earlier command's unwritten pages are not this one's cost.
    peaks, done = [0], threading.Event()
    with tempfile.TemporaryFile("w+") as output:
        before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
        process = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | QUIET | variables)

        def watch() -> None:
            while not done.wait(0.05):
                peaks.append(_memory(process.pid))

        threading.Thread(target=watch, daemon=True).start()
        process.wait()
        seconds, after = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
        done.set()
        output.seek(0)
        text = output.read()
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{text[-3000:]}")
    return Measured(seconds, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, max(peaks), text)


def _memory(pid: int) -> int:
    try:
        own = int(Path(f"/proc/{pid}/status").read_text().split("RssAnon:")[1].split()[0]) * 1024
        children = [
            child for file in Path(f"/proc/{pid}/task").glob("*/children") for child in file.read_text().split()
        ]
    except (OSError, IndexError):  # It has just ended.
        return 0
    return own + sum(_memory(int(child)) for child in children)
