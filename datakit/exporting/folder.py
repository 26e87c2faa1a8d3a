"""An export's folder. It gets a record of the export's files before any of them, and only those are ever replaced.

On a disk, all files are written to a hidden folder and then moved into place, so a failure leaves an earlier export
whole. At a URL nothing can be moved: the earlier export is removed first, and each file appears when it is complete.
Either way the files that readers open first appear last, and a failure removes what has appeared.
"""

import contextlib
import logging
import os
from concurrent.futures import ThreadPoolExecutor

import msgspec

from datakit import storage
from datakit.errors import DatakitError
from datakit.exporting.files import File, Plan
from datakit.runtime.executors.local import cores
from datakit.runtime.folder import clear_work, removing_if_empty
from datakit.runtime.lock import is_lock_file, locked
from datakit.runtime.ownership import refuse_a_file
from datakit.shards.names import EXPORT_RECORD, WORK
from datakit.wording import first_names

_MOST_THREADS = 8


class Record(msgspec.Struct):
    to: str
    data: list[str]  # The fingerprint of each split.
    files: dict[str, int | None]  # In the order in which they appear. Each has its size once all are there.

    @property
    def is_finished(self) -> bool:
        return None not in self.files.values()


def write_export(out: str, plan: Plan, record: Record, overwrite: bool) -> None:
    """Write the plan's files, unless this very export is there."""
    try:
        _write_if_needed(out, plan, record, overwrite)
    except Exception as error:
        if not storage.is_failure(error):
            raise
        raise storage.explain(out, error) from None


def _write_if_needed(out: str, plan: Plan, record: Record, overwrite: bool) -> None:
    is_needed = _is_needed(out, record, overwrite)
    has_stale_lock = storage.exists(storage.join(out, WORK))  # Taking the lock and letting it go removes it.
    if not is_needed and not has_stale_lock:
        logging.getLogger("datakit").info("%s is up to date.", out)
        return
    with removing_if_empty(out), locked(out):
        if _is_needed(out, record, overwrite):  # Another export may have come first.
            _write(out, plan, record)


def _is_needed(out: str, record: Record, overwrite: bool) -> bool:
    """False if this very export is there. Raises if the folder may not be written."""
    refuse_a_file(out)
    earlier = _saved_record(out)
    foreign = _foreign_files(out, earlier, record)
    if foreign:
        listed = first_names(foreign)
        raise DatakitError(f"{out}: holds files that no export wrote ({listed}). Choose a new or empty --out.")
    if earlier is None or overwrite or not earlier.is_finished:
        return True
    difference = _difference(out, earlier, record)
    if difference:
        raise DatakitError(f"{out}: {difference}. Add --overwrite to replace it, or choose another --out.")
    return False


def _foreign_files(out: str, earlier: Record | None, record: Record) -> list[str]:
    """Beside an earlier export, the files that this one would replace and that one did not write. Otherwise all."""
    if earlier:
        return [name for name in record.files if name not in earlier.files and _size(out, name) is not None]
    foreign = [name for name in storage.list_names(out) if name != WORK and not _is_half_written_record(name)]
    if not all(is_lock_file(name) for name in storage.list_names(storage.join(out, WORK))):
        foreign.append(WORK)
    return foreign


def _difference(out: str, earlier: Record, record: Record) -> str | None:
    if earlier.to != record.to:
        return f"holds a {earlier.to} export"
    if earlier.data != record.data or list(earlier.files) != list(record.files):
        return "holds an export of other data"
    for name, size in earlier.files.items():
        if _size(out, name) != size:
            return f"{name} has changed since it was exported"
    return None


def _write(out: str, plan: Plan, record: Record) -> None:
    staging = out if storage.is_url(out) else storage.join(out, WORK, "export")
    for name in storage.list_names(out):
        if _is_half_written_record(name):
            storage.remove(storage.join(out, name))
    earlier = _saved_record(out)
    earlier_is_whole = earlier is not None and staging != out
    try:
        if not earlier_is_whole:
            _replace_record(out, earlier, record)
        _write_files(staging, plan)
        if earlier_is_whole:
            earlier_is_whole = False
            _replace_record(out, earlier, record)
        if staging != out:
            _move_files(staging, out, list(record.files))
        clear_work(out)
        sizes = {name: _size(out, name) for name in record.files}
        _save_record(out, Record(record.to, record.data, sizes))
    except BaseException:
        with contextlib.suppress(DatakitError, OSError):
            clear_work(out)
            if not earlier_is_whole:
                _remove_files(out, _saved_record(out))
                storage.remove(storage.join(out, EXPORT_RECORD))
        raise


def _write_files(folder: str, plan: Plan) -> None:
    def write(file: File) -> None:
        with storage.create(storage.join(folder, file.name)) as stream:
            file.write(stream)

    threads = ThreadPoolExecutor(min(cores(), _MOST_THREADS))  # Arrow and numpy let go of the GIL.
    try:
        list(threads.map(write, plan.data))
    finally:
        threads.shutdown(cancel_futures=True)
    for file in plan.entries:
        write(file)


def _move_files(staging: str, out: str, names: list[str]) -> None:
    for folder in {os.path.dirname(storage.join(out, name)) for name in names}:
        storage.make_folder(folder)
    storage.publish([storage.Unpublished(storage.join(staging, name), storage.join(out, name)) for name in names])


def _replace_record(out: str, earlier: Record | None, record: Record) -> None:
    """Mark the earlier export as unfinished, remove it, and list the new one's files. A kill may come at any point."""
    if earlier:
        _save_record(out, Record(earlier.to, earlier.data, dict.fromkeys(earlier.files)))
        _remove_files(out, earlier)
    _save_record(out, record)


def _remove_files(out: str, record: Record | None) -> None:
    """What readers open first goes first."""
    if record is None:
        return
    paths = [storage.join(out, name) for name in reversed(record.files)]
    for path in paths:
        if not os.path.isdir(path):
            storage.remove(path)
    for folder in {os.path.dirname(path) for path in paths} - {out}:
        with contextlib.suppress(OSError):
            os.rmdir(folder)


def _saved_record(out: str) -> Record | None:
    """None if there is none, or if it is damaged or names a file outside the folder."""
    try:
        record = msgspec.json.decode(storage.read_bytes(storage.join(out, EXPORT_RECORD)), type=Record)
    except (FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError):
        return None
    steps = {step for name in record.files for step in name.split("/")}
    return None if steps & {"", ".", ".."} else record


def _save_record(out: str, record: Record) -> None:
    storage.write_bytes(storage.join(out, EXPORT_RECORD), msgspec.json.encode(record))


def _is_half_written_record(name: str) -> bool:
    return name.startswith(EXPORT_RECORD) and name.endswith(storage.TEMPORARY)


def _size(out: str, name: str) -> int | None:
    path = storage.join(out, name)
    return storage.size(path) if storage.exists(path) else None
