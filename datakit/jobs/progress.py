"""Progress on stderr: a bar in a terminal, and now and then a line in a log."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

_LOG_SECONDS = 15


@contextlib.contextmanager
def progress(label: str, total: int, done: int) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with the bytes of each finished task."""
    if not sys.stderr.isatty():
        yield _log_lines(label, total, done)
        return
    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.TextColumn(label),
        bars.BarColumn(),
        bars.DownloadColumn(),
        bars.TransferSpeedColumn(),
        bars.TimeRemainingColumn(),
    )
    # No thread refreshes it, because workers are forked while it shows.
    options = {"auto_refresh": False, "transient": True, "redirect_stdout": False, "redirect_stderr": False}
    with bars.Progress(*columns, console=Console(stderr=True), **options) as bar:  # type: ignore[arg-type]
        task = bar.add_task(label, total=total, completed=done)
        bar.refresh()
        yield lambda size: bar.update(task, advance=size, refresh=True)


def _log_lines(label: str, total: int, resumed: int) -> Callable[[int], None]:
    started = printed = time.monotonic()
    done = resumed

    def advance(size: int) -> None:
        nonlocal done, printed
        done += size
        if (now := time.monotonic()) - printed >= _LOG_SECONDS and done > resumed:
            rate, printed = (done - resumed) / (now - started), now
            left = (total - done) / rate
            print(f"{label}: {done / total:.0%}, {rate / 1e6:,.1f} MB/s, {left:,.0f} s left", file=sys.stderr)

    return advance
