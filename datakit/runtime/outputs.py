"""The folder of a data command: which run it belongs to, and which of its files datakit wrote.

The marker is `run.json`. Tasks on many machines write the files, so those are known by their names and not by a list.
"""

import json
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

import datakit
from datakit import storage
from datakit.errors import DatakitError
from datakit.runtime import receipts
from datakit.runtime.folders import Folder, remove_empty_folders, remove_files
from datakit.runtime.lock import is_lock_file
from datakit.settings import flag
from datakit.shards.output import DOCUMENTS, DROPPED, MANIFEST, SAVED_TOKENIZER_FILES, TOKENIZER, WORK, open_output

IDENTITY = "run.json"

_REPLACED = "replaced"  # In the work folder: the finished output that --overwrite is replacing.
_IN_A_SPLIT = re.compile(r"data-\d{5,}\.(arrow|parquet)|rows-[0-9a-f]{16}\.index|state\.json|dataset_info\.json")
_IN_THE_LIST = re.compile(r".+-\d{5,}\.parquet")
_IN_THE_TOKENIZER = re.compile("|".join(map(re.escape, SAVED_TOKENIZER_FILES)))


@dataclass(frozen=True)
class Identity:
    """All that decides a run's bytes. It is saved first, so that the same command can resume and no other can."""

    command: str
    settings: dict[str, object]
    inputs: dict[str, str]  # Name -> a stamp that changes when the input does.
    splits: list[str]  # The folders that the run may write shards to.
    contents: dict[str, str] = field(default_factory=dict)  # Setting -> a checksum of the file that it names.
    version: str | None = None  # Of datakit, set when this is saved.

    def save(self, out: str) -> None:
        output_folder(out).save(replace(self, version=datakit.__version__))

    def settings_difference(self, earlier: "Identity") -> str | None:
        """The first way in which this run's settings differ from an earlier one's."""
        if self.command != earlier.command:
            return f"it was written by `datakit {earlier.command}`"
        if self.settings.keys() != earlier.settings.keys():
            return "it was written by another release of datakit, which had other settings"
        for name, value in self.settings.items():
            if earlier.settings[name] != value:
                return f"it was written with {flag(name)} {_shown(earlier.settings[name])}, not {_shown(value)}"
        for name, checksum in self.contents.items():
            if earlier.contents.get(name) != checksum:
                return f"what {flag(name)} names has changed since it was written"
        return None

    def inputs_difference(self, earlier: "Identity") -> str | None:
        for name, stamp in self.inputs.items():
            if name not in earlier.inputs:
                return f"the input {name} is new since it was written"
            if earlier.inputs[name] != stamp:
                return f"the input {name} has changed since it was written"
        for name in earlier.inputs:
            if name not in self.inputs:
                return f"the input {name} is gone since it was written"
        if list(self.inputs) != list(earlier.inputs):
            return "it was written from the same inputs in another order"
        if self.splits != earlier.splits:
            return f"its {IDENTITY} names other splits than these inputs have"
        return None


def _shown(value: object) -> str:
    return "unset" if value in (None, []) else json.dumps(value, ensure_ascii=False)


def output_folder(out: str) -> Folder[Identity]:
    return Folder(out, IDENTITY, Identity)


def saved_identity(out: str) -> Identity | None:
    """None if the file is missing, damaged or another program's."""
    return output_folder(out).record()


def is_output(folder: str) -> bool:
    """Whether a data command has written here, finished or not. One sound record of that is enough."""
    return bool(saved_identity(folder) or receipts.has_receipts(folder) or _finished_splits(folder))


def make_room(out: str, identity: Identity) -> None:
    """Replace the earlier run by the start of this one. After each step the folder is a valid unfinished run.

    On a disk, a finished output is only moved aside, so that `abandon` can put it back.
    """
    if saved_identity(out) is None:  # The manifest and the receipts go first, and the splits must stay known.
        likely_splits = identity.splits if receipts.has_receipts(out) else []
        Identity("--overwrite", {}, {}, _finished_splits(out) or likely_splits).save(out)
    if not storage.is_url(out) and storage.exists(storage.join(out, MANIFEST)):
        aside = storage.join(out, WORK, _REPLACED)
        storage.remove(storage.join(aside, IDENTITY))
        storage.remove(aside)
        _move(_own_files(out), out, aside)
        storage.write_bytes(storage.join(aside, IDENTITY), storage.read_bytes(storage.join(out, IDENTITY)))
    _remove_run(out)
    identity.save(out)


def has_replaced_output(out: str) -> bool:
    """Whether a whole output has been moved aside. Its `run.json` is copied there last."""
    return storage.exists(storage.join(out, WORK, _REPLACED, IDENTITY))


def abandon(out: str) -> None:
    """Remove all that an unfinished run has written, and put back the output that it was to replace."""
    _remove_run(out)
    if has_replaced_output(out):
        aside = storage.join(out, WORK, _REPLACED)
        _move([IDENTITY, *reversed(_own_files(aside))], aside, out)
    else:
        output_folder(out).remove_marker()
    clear_work(out)


def remove_half_written(out: str, splits: list[str]) -> None:
    """Remove the temporary files of killed tasks. An object store never shows any."""
    if storage.is_url(out):
        return
    folders = [out, *(storage.join(out, name) for name in (TOKENIZER, DOCUMENTS, *splits))]
    folders += [folder for folder, _, _ in os.walk(storage.join(out, WORK))]
    for folder in filter(os.path.isdir, folders):
        for name in storage.list_names(folder):
            if name.endswith(storage.TEMPORARY) and not is_lock_file(name):
                storage.remove(storage.join(folder, name))


def clear_work(out: str, keep: str = "") -> None:
    """Remove the receipts, and then the scratch files that they list."""
    work = storage.join(out, WORK)
    storage.remove(storage.join(work, receipts.RECEIPTS))
    if keep != _REPLACED:
        storage.remove(storage.join(work, _REPLACED, IDENTITY))
    for name in storage.list_names(work):
        if name != keep and not is_lock_file(name):
            storage.remove(storage.join(work, name))


def _remove_run(out: str) -> None:
    """All but its `run.json`."""
    identity = saved_identity(out)
    splits = identity.splits if identity else []
    storage.remove(storage.join(out, MANIFEST))
    clear_work(out, keep=_REPLACED)
    remove_half_written(out, splits)
    remove_files(out, _own_files(out))
    remove_empty_folders(out, {TOKENIZER, DOCUMENTS, *splits}.intersection(storage.list_names(out)))


def _own_files(out: str) -> list[str]:
    """The files that the run in `out` has written, with the manifest first and without `run.json`."""
    identity = saved_identity(out)
    present = storage.list_names(out)
    patterns = {DOCUMENTS: _IN_THE_LIST, TOKENIZER: _IN_THE_TOKENIZER}
    patterns |= dict.fromkeys(identity.splits if identity else [], _IN_A_SPLIT)
    files = [name for name in (MANIFEST, "dataset_dict.json", DROPPED) if name in present]
    for folder in present:
        if folder in patterns:
            names = storage.list_names(storage.join(out, folder))
            files += [f"{folder}/{name}" for name in names if patterns[folder].fullmatch(name)]
    return files


def _move(files: list[str], source: str, target: str) -> None:
    for file in files:
        Path(target, file).parent.mkdir(parents=True, exist_ok=True)
        Path(source, file).replace(Path(target, file))


def _finished_splits(out: str) -> list[str]:
    """The splits that the manifest lists; none if there is no sound manifest."""
    try:
        return open_output(out).splits
    except storage.StorageError:
        raise
    except DatakitError:
        return []
