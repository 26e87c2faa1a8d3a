"""Whose an output folder is, whether a run may go on in it, and what may be removed from it."""

import contextlib
import json
import os
import re
from dataclasses import dataclass, field

import msgspec

from datakit import storage
from datakit.errors import DatakitError
from datakit.jobs.lock import LOCK
from datakit.settings import flag
from datakit.shards.manifest import DROPPED, MANIFEST, TOKENIZER, WORK, open_output
from datakit.tokenization.settings import SAVED_FILES

IDENTITY = "run.json"
RECEIPTS = "receipts"
_SPLIT_FILES = re.compile(r"data-\d{5,}\.(arrow|parquet)|state\.json|dataset_info\.json")


@dataclass(frozen=True)
class Identity:
    """All that decides a run's bytes. It is saved first, so that the same command can resume and no other can."""

    command: str
    settings: dict[str, object]
    inputs: dict[str, str]  # Name -> a stamp that changes when the input does.
    splits: list[str]  # The folders that the run may write shards to.
    contents: dict[str, str] = field(default_factory=dict)  # Setting -> a checksum of the file that it names.

    def save(self, out: str) -> None:
        storage.write_bytes(storage.join(out, IDENTITY), msgspec.json.encode(self))

    def difference(self, earlier: "Identity") -> str | None:
        """The first way in which this run differs from an earlier one."""
        if self.command != earlier.command:
            return f"it was written by `datakit {earlier.command}`"
        for name, value in self.settings.items():
            if (before := earlier.settings.get(name, value)) != value:  # A newer release may have more settings.
                return f"it was written with {flag(name)} {_shown(before)}, not {_shown(value)}"
        for name, checksum in self.contents.items():
            if earlier.contents.get(name) != checksum:
                return f"what {flag(name)} names has changed since it was written"
        if list(self.inputs.items()) == list(earlier.inputs.items()):
            return None
        for name in self.inputs | earlier.inputs:
            if self.inputs.get(name) != earlier.inputs.get(name):
                change = "is new" if name not in earlier.inputs else "has changed" if name in self.inputs else "is gone"
                return f"the input {name} {change} since it was written"
        return "it was written from the same inputs in another order"


def _shown(value: object) -> str:
    return "unset" if value in (None, []) else json.dumps(value, ensure_ascii=False)


def saved_identity(out: str) -> Identity | None:
    try:
        return msgspec.json.decode(storage.read_bytes(storage.join(out, IDENTITY)), type=Identity)
    except (FileNotFoundError, msgspec.DecodeError):
        return None


def check_ownership(out: str) -> None:
    """Refuse a folder with someone else's files, with --overwrite too."""
    if not storage.is_url(out) and os.path.lexists(out) and not os.path.isdir(out):
        raise DatakitError(f"{out}: is a file, not a folder. Choose another --out.")
    names = storage.list_names(out)
    if names and WORK not in names and saved_identity(out) is None and not _finished_splits(out):
        listed = ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
        raise DatakitError(f"{out}: holds files that datakit did not write ({listed}). Choose a new or empty --out.")


def _finished_splits(out: str) -> list[str]:
    try:
        return open_output(out, ("examples", "packed", "documents")).splits
    except DatakitError:
        return []


def sweep(out: str, splits: list[str]) -> None:
    """Remove the half-written files of killed tasks."""
    for folder in (out, *(storage.join(out, name) for name in (TOKENIZER, *splits))):
        for name in storage.list_names(folder):
            if name.endswith(storage.TEMPORARY):
                storage.remove(storage.join(folder, name))


def clear(out: str) -> None:
    """Remove what datakit wrote, and nothing else. After each step the folder is a valid unfinished run."""
    earlier = saved_identity(out)
    splits = [
        name for name in (earlier.splits if earlier else _finished_splits(out)) if name in storage.list_names(out)
    ]
    for name in (MANIFEST, "dataset_dict.json", DROPPED, storage.join(WORK, RECEIPTS)):
        storage.remove(storage.join(out, name))
    for name in set(storage.list_names(storage.join(out, WORK))) - {LOCK}:
        storage.remove(storage.join(out, WORK, name))
    sweep(out, splits)
    for folder in (TOKENIZER, *splits):
        for name in storage.list_names(storage.join(out, folder)):
            if name in SAVED_FILES if folder == TOKENIZER else _SPLIT_FILES.fullmatch(name):
                storage.remove(storage.join(out, folder, name))
        with contextlib.suppress(OSError):
            os.rmdir(storage.join(out, folder))
    storage.remove(storage.join(out, IDENTITY))


def missing_folders(out: str) -> list[str]:
    """The folders that writing to `out` would create, innermost first."""
    missing = []
    while out and not storage.is_url(out) and not os.path.exists(out):
        missing.append(out)
        out = os.path.dirname(out)
    return missing
