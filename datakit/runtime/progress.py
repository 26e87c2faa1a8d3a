"""A progress bar on stderr, which counts bytes."""

import contextlib
import logging
import sys
import threading
from collections.abc import Callable, Iterator

from tqdm import tqdm

_TERMINAL_SECONDS = 0.1
_LOG_SECONDS = 15


class _Bar(tqdm):
    monitor_interval = 0  # tqdm's monitor is a thread, and workers can be forked only while there is no other.


_Bar.set_lock(threading.RLock())


@contextlib.contextmanager
def progress(label: str, total: int, done: int, quiet: bool = False) -> Iterator[Callable[[int], object]]:
    """Gives a function to call, from any thread, with the bytes of each finished task."""
    pause = _TERMINAL_SECONDS if sys.stderr.isatty() else _LOG_SECONDS
    is_hidden = quiet or not logging.getLogger("datakit").isEnabledFor(logging.WARNING)
    timing = {"delay": pause, "mininterval": pause, "miniters": 1}
    with _Bar(
        desc=label, total=total, initial=done, unit="B", unit_scale=True, leave=False, disable=is_hidden, **timing
    ) as bar:
        yield bar.update
