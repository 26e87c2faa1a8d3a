"""One writer for each output folder."""

import contextlib
import fcntl
import logging
import os
import time
from collections.abc import Iterator

from datakit import storage
from datakit.errors import DatakitError
from datakit.shards.manifest import WORK

LOCK = "lock"
_PATIENCE = 2.0  # Seconds. The workers of a killed run hold its lock until they notice, which takes less.


@contextlib.contextmanager
def locked(out: str) -> Iterator[None]:
    """The system drops the lock when the last process of the run ends, however it ends, so it is never stale."""
    if storage.is_url(out):
        yield
        return
    path, deadline = storage.join(out, WORK, LOCK), time.monotonic() + _PATIENCE
    while True:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                held = os.path.samestat(os.fstat(file.fileno()), os.stat(path))  # A finishing run removes the file.
            except (BlockingIOError, FileNotFoundError):
                held = False
            except OSError as error:
                logging.getLogger("datakit").warning("%s: cannot be locked (%s). Start no second run.", out, error)
                held = True
            if held:
                yield
                return
        if time.monotonic() > deadline:
            raise DatakitError(f"{out}: another datakit run is writing here. Wait for it, or choose another --out.")
        time.sleep(0.05)
