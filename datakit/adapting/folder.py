"""OUT: a trainer's folder, with the data and the report beside the model, and a record of what is done."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import msgspec

from datakit import storage
from datakit.errors import DatakitError, UsageError
from datakit.runtime.ownership import CLUTTER, refuse_a_file
from datakit.trainers.core import checkpoints
from datakit.trainers.core.folder import lock_folder

_RECORD = "adapt.json"
_LOCK = ".adapt.lock"
_IGNORE = ".gitignore"
_CLUTTER = (*CLUTTER, _LOCK)
_OF_THE_TRAINER = ("final", "adapter", "checkpoints", "tensorboard", "metrics.jsonl", "train.log", "run.json", ".lock")


class Record(msgspec.Struct):
    """The settings with which the data is made, and those with which each later stage was finished."""

    data: dict[str, Any]
    trained: dict[str, Any] | None = None
    scored: dict[str, Any] | None = None


def as_saved(settings: dict[str, Any]) -> dict[str, Any]:
    """As a record that is read again holds them, with lists for tuples."""
    return dict(msgspec.json.decode(msgspec.json.encode(settings)))


class AdaptFolder:
    def __init__(self, path: str) -> None:
        self.path = path
        self.clean = os.path.join(path, "clean")
        self.data = os.path.join(path, "data")
        self.final = os.path.join(path, "final")
        self.metrics = os.path.join(path, "metrics.jsonl")
        self.predictions = os.path.join(path, "predictions.jsonl")
        self.report = os.path.join(path, "report.json")
        self.page = os.path.join(path, "report.html")
        self.export = os.path.join(path, "gguf")  # Only named in the next commands.
        self._record = os.path.join(path, _RECORD)

    @property
    def has_checkpoint(self) -> bool:
        return checkpoints.latest(self.path) is not None

    def check_outside(self, inputs: list[str]) -> None:
        """Starting afresh would remove an input that lies in here."""
        own = os.path.realpath(self.path)
        for path in filter(os.path.exists, map(os.path.expanduser, inputs)):
            if os.path.commonpath([own, os.path.realpath(path)]) == own:
                raise UsageError(f"--out {self.path} holds the input {path}. Choose another --out.")

    def read_record(self) -> Record | None:
        """None for a new or empty folder. Refuses one with someone else's files."""
        refuse_a_file(self.path)
        names = [name for name in storage.list_names(self.path) if not name.endswith(storage.TEMPORARY)]
        foreign = [name for name in names if name not in _CLUTTER]
        if not foreign:
            return None
        try:
            return msgspec.json.decode(storage.read_bytes(self._record), type=Record)
        except (FileNotFoundError, IsADirectoryError, msgspec.DecodeError, UnicodeDecodeError):
            raise DatakitError(
                f"{self.path}: holds files, such as {foreign[0]}, and no sound {_RECORD} from `datakit adapt`. "
                "Choose a new or empty --out."
            ) from None

    def save(self, record: Record) -> None:
        storage.write_bytes(self._record, msgspec.json.encode(record))
        # OUT often lies in the repository. Neither Git nor a later run should take the report for code.
        storage.write_bytes(os.path.join(self.path, _IGNORE), b"*\n")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            lock_folder(stack, self.path, _LOCK)
            yield

    def remove_report(self) -> None:
        for path in (self.report, self.page, self.predictions):
            storage.remove(path)

    def remove_stages(self) -> None:
        """The last stage first, so that a kill leaves no result without what it was made from."""
        self.remove_report()
        for name in _OF_THE_TRAINER:
            storage.remove(os.path.join(self.path, name))
        storage.remove(self.data)
        storage.remove(self.clean)
