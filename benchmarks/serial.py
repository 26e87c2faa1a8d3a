"""`datakit`, with the time of its main stage printed: `python -m benchmarks.serial infill ...`."""

import time
from typing import Any

from datakit.cli.main import run_and_exit
from datakit.runtime.executors.local import Local

_execute = Local.execute


def _timed(executor: Local, stage: str, *arguments: Any) -> None:
    started = time.perf_counter()
    _execute(executor, stage, *arguments)
    if stage == "infill":
        print("stage_seconds", time.perf_counter() - started, flush=True)


if __name__ == "__main__":
    Local.execute = _timed  # type: ignore[assignment, method-assign]
    run_and_exit()
