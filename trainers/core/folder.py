"""A run's output folder: who owns it, its checkpoints and its final model."""

import contextlib
import os

import filelock
import msgspec

from datakit import storage
from datakit.errors import DatakitError
from datakit.trainers.core import checkpoints
from datakit.trainers.core.checkpoints import CheckpointState, write_state

_RUN = "run.json"
_WRITTEN_BY_A_RUN = ("checkpoints", "final", "adapter", "initial-model", "metrics.jsonl", "train.log")


class _RunMark(msgspec.Struct):
    datakit_run: str  # The run's id.


def lock_folder(stack: contextlib.ExitStack, folder: str, lock_name: str) -> None:
    """Make the folder, and keep other runs out of it until `stack` closes."""
    os.makedirs(folder, exist_ok=True)
    # A soft lock is a mere file. A killed run would leave it, and shut out its own resumption on another node.
    lock = filelock.FileLock(os.path.join(folder, lock_name), blocking=False, fallback_to_soft=False)
    try:
        stack.enter_context(lock)
    except filelock.Timeout:
        raise DatakitError(f"{folder}: another run is writing here. Stop it, or choose another --out.") from None
    except OSError:  # Some cluster file systems have no locks.
        pass


class RunFolder:
    """Checkpoints and the final model are written in `staging`, and get their names only when they are whole."""

    def __init__(self, path: str) -> None:
        self.path = storage.normalize(path)
        self.final = os.path.join(self.path, "final")
        self.adapter = os.path.join(self.path, "adapter")
        self.initial_model = os.path.join(self.path, "initial-model")  # The weights of a checkpoint given as --model.
        self.staging = os.path.join(self.path, checkpoints.FOLDER, "unfinished")
        self._discarded = os.path.join(self.path, checkpoints.FOLDER, "discarded")

    def checkpoint(self, step: int) -> str:
        return checkpoints.path_of(self.path, step)

    def claim(self, stack: contextlib.ExitStack) -> str:
        """Hold the folder until `stack` closes. Returns the run's id, which lasts across resumes."""
        names = storage.list_names(self.path)
        foreign = [name for name in _WRITTEN_BY_A_RUN if name in names and _RUN not in names]
        if foreign:
            raise DatakitError(f"{self.path}: holds {foreign[0]}, which no datakit run wrote. Choose another --out.")
        lock_folder(stack, self.path, ".lock")
        path = os.path.join(self.path, _RUN)
        if _RUN not in names:
            storage.write_json(path, msgspec.to_builtins(_RunMark(os.urandom(8).hex())))
        try:
            return msgspec.json.decode(storage.read_bytes(path), type=_RunMark).datakit_run
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise DatakitError(f"{path}: damaged, or not from a datakit run. Choose another --out.") from None

    def clear_staging(self) -> None:
        storage.remove(self.staging)
        os.makedirs(self.staging)

    def commit_checkpoint(self, step: int, state: CheckpointState, keep_last: int) -> None:
        write_state(self.staging, state)
        self.commit(self.checkpoint(step))
        if keep_last:
            for old in checkpoints.saved_steps(self.path)[:-keep_last]:
                self._discard(self.checkpoint(old))

    def commit(self, target: str) -> None:
        """Give what is in `staging` its name, in a way that survives a power cut."""
        for parent, _, names in os.walk(self.staging):
            for name in names:
                storage.sync(os.path.join(parent, name))
            storage.sync(parent)
        if os.path.exists(target):
            self._discard(target)
        os.rename(self.staging, target)
        storage.sync(os.path.dirname(target))

    def _discard(self, path: str) -> None:
        """Renamed first, so that a kill never leaves half a folder under a name that is trusted."""
        storage.remove(self._discarded)
        os.rename(path, self._discarded)
        storage.remove(self._discarded)
