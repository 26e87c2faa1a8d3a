"""One writer for each output folder.

On a disk the writer holds a lock, which the system drops however the run ends. It also has an *owner file* with a new
name, which the next writer removes. Tasks look for that file before they publish anything, which stops those that
outlive their run on another machine.

Where there are no locks, as on an object store, the writer holds a *lease*: it rewrites its owner file every few
seconds. Another run watches that file, and takes over once it has stopped changing. No clocks are compared.

Some mounts keep locks to one machine (NFS with `nolock`, Lustre with `localflock`). There, a second run on another
machine takes the folder over, and the first stops when it misses its owner file.
"""

import contextlib
import errno
import json
import logging
import os
import posixpath
import random
import re
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

from datakit import storage
from datakit.errors import DatakitError
from datakit.shards.output import WORK

_LOCK = "lock"
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EINVAL)
_PATIENCE_SECONDS = 2.0  # A run that was just killed may take a moment to let go.

_held = ContextVar("held", default=("", ""))  # The holder and the owner file of this thread's latest lock.

_OWNER_FILE = re.compile("lock-[0-9a-f]{16}")
_RENEWAL_SECONDS = 3.0
_EXPIRY_SECONDS = 30.0
_POLL_SECONDS = 0.5

log = logging.getLogger("datakit")


def is_lock_file(name: str) -> bool:
    """The lock, an owner file, or one that is being written."""
    if name.endswith(storage.TEMPORARY):
        return is_owner_file(name.partition(".")[0])
    return name == _LOCK or is_owner_file(name)


@contextlib.contextmanager
def locked(out: str, holder: str = "") -> Iterator[str]:
    """Gives the path of the owner file, which is good from any folder.

    A command may run a `holder` of another kind under its own lock, as `adapt` runs a trainer.
    """
    is_local = not storage.is_url(out)
    work = storage.join(os.path.abspath(out) if is_local else out, WORK)
    outer_holder, outer_file = _held.get()
    if outer_holder != holder and posixpath.dirname(outer_file) == work:
        yield outer_file
        return
    owner_file = storage.join(work, f"{_LOCK}-{os.urandom(8).hex()}")
    with contextlib.ExitStack() as held:
        if is_local:
            held.callback(_remove_if_empty, work)
        if is_local and _take_lock(out, work, held):
            held.callback(storage.remove, owner_file)
            _replace_owner(work, owner_file)
        else:
            held.enter_context(leased(out, owner_file))
        held.callback(_held.reset, _held.set((holder, owner_file)))
        yield owner_file


def _take_lock(out: str, work: str, held: contextlib.ExitStack) -> bool:
    """False if the file system has no locks."""
    import filelock

    path = storage.join(work, _LOCK)
    lock = filelock.FileLock(path, timeout=_PATIENCE_SECONDS, fallback_to_soft=False)
    while not lock.is_locked:
        try:
            storage.make_folder(work)
            lock.acquire()
        except filelock.Timeout:
            raise busy(out) from None
        except FileNotFoundError:
            continue  # A run that ended just now has removed the folder.
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            storage.remove(path)
            return False
    held.callback(lock.release)
    held.callback(storage.remove, path)
    return True


def _replace_owner(work: str, owner_file: str) -> None:
    earlier = [name for name in storage.list_names(work) if is_lock_file(name) and name != _LOCK]
    Path(owner_file).touch()
    for name in earlier:
        storage.remove(storage.join(work, name))


def _remove_if_empty(folder: str) -> None:
    with contextlib.suppress(OSError):
        os.rmdir(folder)


class Busy(DatakitError):
    """Another run is writing to the folder."""


def busy(out: str) -> Busy:
    return Busy(f"{out}: another datakit run is writing here. Wait for it, or choose another --out.")


def is_owner_file(name: str) -> bool:
    return bool(_OWNER_FILE.fullmatch(name))


@contextlib.contextmanager
def leased(out: str, owner_file: str) -> Iterator[None]:
    ended = threading.Event()
    renewing = threading.Thread(target=_renew, args=(owner_file, ended), daemon=True)
    try:
        _acquire(out, owner_file)
        renewing.start()
        yield
    finally:
        ended.set()
        if renewing.is_alive():
            renewing.join()
        with contextlib.suppress(DatakitError):  # If the store is out of reach, the lease expires.
            storage.remove(owner_file)


def _acquire(out: str, owner_file: str) -> None:
    """Write the owner file, then look for others. Of two runs that do so at once, at least one sees the other."""
    work = posixpath.dirname(owner_file)
    while True:
        for other in _owner_files(work):
            with contextlib.suppress(FileNotFoundError):
                _wait_for_expiry(out, other)
                storage.remove(other)
        _write(owner_file)
        if set(_owner_files(work)) <= {owner_file}:
            return
        storage.remove(owner_file)
        time.sleep(random.SystemRandom().random())


def _renew(owner_file: str, ended: threading.Event) -> None:
    while not ended.wait(_RENEWAL_SECONDS):
        with contextlib.suppress(DatakitError, OSError):
            if not storage.exists(owner_file):
                return
            _write(owner_file)


def _write(owner_file: str) -> None:
    storage.write_json(owner_file, {"machine": _machine(), "pid": os.getpid(), "renewal": time.time_ns()})


def _owner_files(work: str) -> list[str]:
    return [storage.join(work, name) for name in storage.list_names(work) if is_owner_file(name)]


def _wait_for_expiry(out: str, owner_file: str) -> None:
    """Raises Busy if the file's run is alive."""
    lease = storage.read_bytes(owner_file)
    started = time.monotonic()
    has_told = False
    while not _has_died(lease):
        waited = time.monotonic() - started
        if waited >= _EXPIRY_SECONDS:
            return
        if waited > 2 * _RENEWAL_SECONDS and not has_told:
            has_told = True
            log.info("%s: waiting %d s for a silent run's lease.", out, _EXPIRY_SECONDS)
        time.sleep(_POLL_SECONDS)
        if storage.read_bytes(owner_file) != lease:
            raise busy(out)


def _has_died(lease: bytes) -> bool:
    """Known only of a process on this machine."""
    try:
        holder = json.loads(lease)
        if holder["machine"] and holder["machine"] == _machine():
            os.kill(holder["pid"], 0)
    except ProcessLookupError:
        return True
    except (PermissionError, ValueError, KeyError, TypeError):
        pass
    return False


def _machine() -> str | None:
    """Equal only where process ids mean the same, which a host name does not promise."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{os.uname().nodename} {boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return None
