"""One writer for each output folder.

On a disk the writer holds a lock, which the system drops however the run ends. Where there are no locks, it holds a
lease. Either way it has an *owner file* with a new name, which the next writer removes. Tasks look for that file before
they publish anything, which stops those that outlive their run on another machine.

Some mounts keep locks to one machine (NFS with `nolock`, Lustre with `localflock`). There, a second run on another
machine takes the folder over, and the first stops when it misses its owner file.
"""

import contextlib
import errno
import os
import posixpath
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

from datakit import storage
from datakit.runtime.lease import busy, is_owner_file, leased
from datakit.shards.names import WORK

_LOCK = "lock"
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EINVAL)
_PATIENCE_SECONDS = 2.0  # A run that was just killed may take a moment to let go.

_held = ContextVar("held", default=("", ""))  # The holder and the owner file of this thread's latest lock.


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
