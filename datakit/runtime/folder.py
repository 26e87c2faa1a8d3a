"""Creating an output folder, and removing from it what datakit wrote and nothing else."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from datakit import storage
from datakit.runtime.lock import is_lock_file
from datakit.runtime.outputs import IDENTITY, Identity, saved_identity
from datakit.runtime.ownership import finished_splits, has_receipts
from datakit.runtime.receipts import RECEIPTS
from datakit.runtime.settings import DEFAULT_FOLDER
from datakit.shards.manifest import Shard
from datakit.shards.output import DROPPED, MANIFEST, SAVED_TOKENIZER_FILES, TOKENIZER, WORK

_SHARD = re.compile(r"data-\d{5,}\.(arrow|parquet)")
_DATASETS_FILES = ["state.json", "dataset_info.json"]


@contextlib.contextmanager
def removing_if_empty(out: str) -> Iterator[None]:
    """Around a run that creates `out`. If it fails before it has anything to keep, it leaves no new folder behind."""
    new_folders = _missing_folders(out)
    default_folder = Path(DEFAULT_FOLDER).absolute()
    ignore_file = default_folder / ".gitignore"
    creates_default_folder = str(default_folder) in new_folders[1:]
    if creates_default_folder:
        storage.make_folder(str(default_folder))
        ignore_file.write_text("*\n")
    try:
        yield
    finally:
        for folder in new_folders:
            with contextlib.suppress(OSError):
                if creates_default_folder and os.listdir(folder) == [ignore_file.name]:
                    os.unlink(os.path.join(folder, ignore_file.name))
                os.rmdir(folder)


def _missing_folders(out: str) -> list[str]:
    """`out` and then its parents, as far as they do not exist."""
    if storage.is_url(out):
        return []
    missing = []
    folder = os.path.abspath(out)
    while not os.path.exists(folder):
        missing.append(folder)
        folder = os.path.dirname(folder)
    return missing


def remove_half_written(out: str, splits: list[str]) -> None:
    """Remove the temporary files of killed tasks. An object store never shows any."""
    if storage.is_url(out):
        return
    folders = [out, storage.join(out, TOKENIZER)]
    folders += [storage.join(out, split) for split in splits]
    folders += [folder for folder, _, _ in os.walk(storage.join(out, WORK))]
    for folder in folders:
        for name in storage.list_names(folder):
            if name.endswith(storage.TEMPORARY) and not is_lock_file(name):
                storage.remove(storage.join(folder, name))


def clear(out: str, likely_splits: list[str]) -> None:
    """Remove the earlier run. After each step the folder is a valid unfinished run, so a kill does no harm."""
    earlier = saved_identity(out)
    splits = earlier.splits if earlier else finished_splits(out)
    if not splits and has_receipts(out):
        splits = likely_splits
    present = storage.list_names(out)
    splits = [split for split in splits if split in present]
    if splits and not earlier:  # The manifest and the receipts go first, and the splits must stay known.
        Identity("--overwrite", {}, {}, splits).save(out)

    for name in (MANIFEST, "dataset_dict.json", DROPPED):
        storage.remove(storage.join(out, name))
    clear_work(out)
    remove_half_written(out, splits)
    _remove_files(storage.join(out, TOKENIZER), list(SAVED_TOKENIZER_FILES))
    for split in splits:
        folder = storage.join(out, split)
        _remove_files(folder, _shard_names(folder) + _DATASETS_FILES)
    storage.remove(storage.join(out, IDENTITY))


def remove_other_shards(out: str, splits: list[str], shards: list[Shard]) -> None:
    """An earlier release may have begun the run, and divided it into more tasks."""
    listed = {shard.file for shard in shards}
    for split in splits:
        for name in _shard_names(storage.join(out, split)):
            if f"{split}/{name}" not in listed:
                storage.remove(storage.join(out, split, name))


def _shard_names(folder: str) -> list[str]:
    return [name for name in storage.list_names(folder) if _SHARD.fullmatch(name)]


def _remove_files(folder: str, names: list[str]) -> None:
    """The folder goes too, unless it holds other files."""
    for name in names:
        storage.remove(storage.join(folder, name))
    with contextlib.suppress(OSError):
        os.rmdir(folder)


def clear_work(out: str) -> None:
    """Remove the receipts, and then the scratch files that they list."""
    work = storage.join(out, WORK)
    storage.remove(storage.join(work, RECEIPTS))
    for name in storage.list_names(work):
        if not is_lock_file(name):
            storage.remove(storage.join(work, name))
