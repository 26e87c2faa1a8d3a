"""Whether a folder is datakit's to write in. No name proves that by itself: users have a run.json or .datakit/ too."""

import os

from datakit import storage
from datakit.errors import DatakitError
from datakit.runtime import receipts
from datakit.runtime.lock import is_lock_file, is_owner_file
from datakit.runtime.outputs import IDENTITY, saved_identity
from datakit.shards.output import EXPORT_RECORD, WORK, open_output
from datakit.wording import first_names

CLUTTER = (".DS_Store", ".gitkeep", "lost+found")  # A folder with only these counts as empty.


def refuse_a_file(out: str) -> None:
    if not storage.is_url(out) and os.path.lexists(out) and not os.path.isdir(out):
        raise DatakitError(f"{out}: is a file, not a folder. Choose another --out.")


def check_ownership(out: str) -> None:
    """Refuse a folder with someone else's files, with --overwrite too."""
    refuse_a_file(out)
    names = [name for name in storage.list_names(out) if not _is_negligible(out, name)]
    if not names or is_output(out):
        return
    listed = first_names(names)
    raise DatakitError(f"{out}: holds files that datakit did not write ({listed}). Choose a new or empty --out.")


def is_output(folder: str) -> bool:
    """Whether a run of datakit has written here, finished or not. One sound record of it is enough."""
    if saved_identity(folder) or has_receipts(folder) or finished_splits(folder):
        return True
    # An --overwrite that was killed between two runs leaves only its owner file. An export has one too.
    has_owner = any(map(is_owner_file, _names_in(storage.join(folder, WORK))))
    return has_owner and not storage.exists(storage.join(folder, EXPORT_RECORD))


def has_receipts(out: str) -> bool:
    for stage in _names_in(storage.join(out, WORK, receipts.RECEIPTS)):
        if any(map(receipts.is_receipt, _names_in(receipts.stage_folder(out, stage)))):
            return True
    return False


def finished_splits(out: str) -> list[str]:
    """The splits that the manifest lists; none if there is no sound manifest."""
    try:
        return open_output(out).splits
    except storage.StorageError:
        raise
    except DatakitError:
        return []


def _is_negligible(out: str, name: str) -> bool:
    """Clutter, or what a run leaves if it is killed before it has saved its identity."""
    if name == WORK:
        work = storage.join(out, WORK)
        return not os.path.isfile(work) and all(map(is_lock_file, _names_in(work)))
    return name in CLUTTER or (name.startswith(IDENTITY) and name.endswith(storage.TEMPORARY))


def _names_in(path: str) -> list[str]:
    try:
        return storage.list_names(path)
    except NotADirectoryError:
        return []
