"""Timing a whole process, and watching its memory."""

import os
import resource
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

# No peer may call home while it is timed.
QUIET = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "WANDB_MODE": "offline",
}
_SECONDS_BETWEEN_SAMPLES = 0.05


class Measured(NamedTuple):
    seconds: float
    cpu_seconds: float
    memory: int  # The peak of the anonymous resident memory of all its processes. Pages shared by a fork count twice.
    output: str


def python(module: str, *words: object) -> list[str]:
    return [sys.executable, "-m", module, *map(str, words)]


def datakit(*words: object) -> list[str]:
    return python("datakit", *words)


def medians(arms: Sequence[Callable[[], Measured]], rounds: int) -> list[Measured]:
    """Each arm's run of median wall time. The arms take turns, so that a slow minute hits them all."""
    runs: list[list[Measured]] = [[] for _ in arms]
    for _ in range(rounds):
        for arm, own in zip(arms, runs, strict=True):
            own.append(arm())
    return [sorted(own)[rounds // 2] for own in runs]


def measure(command: Sequence[str], cores: int | None = None, **variables: str) -> Measured:
    """Run a command to its end, on the first `cores` cores or on all. Linux only."""
    if cores:
        allowed = sorted(os.sched_getaffinity(0))[:cores]
        command = ["taskset", "-c", ",".join(map(str, allowed)), *command]
    os.sync()  # An earlier command's unwritten pages are not this one's cost.
    samples = [0]
    done = threading.Event()
    with tempfile.TemporaryFile("w+") as output:
        cpu_before = _cpu_seconds_of_children()
        started = time.perf_counter()
        process = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | QUIET | variables)

        def watch() -> None:
            while not done.wait(_SECONDS_BETWEEN_SAMPLES):
                samples.append(_memory(process.pid))

        threading.Thread(target=watch, daemon=True).start()
        process.wait()
        seconds = time.perf_counter() - started
        done.set()
        output.seek(0)
        text = output.read()
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{text[-3000:]}")
    return Measured(seconds, _cpu_seconds_of_children() - cpu_before, max(samples), text)


def _cpu_seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _memory(pid: int) -> int:
    """The anonymous resident bytes of a process and of its descendants."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
        kilobytes = int(status.split("RssAnon:")[1].split()[0])
        children = " ".join(file.read_text() for file in Path(f"/proc/{pid}/task").glob("*/children"))
    except (OSError, IndexError):  # It has just ended.
        return 0
    return kilobytes * 1024 + sum(_memory(int(child)) for child in children.split())
