"""Writing an export: a list of files that appear together in a folder, and replace only an earlier export's."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import msgspec

from datakit import storage
from datakit.errors import DatakitError
from datakit.runtime.executors.local import cores
from datakit.runtime.folders import Folder
from datakit.shards.output import EXPORT_RECORD, WORK

_MOST_THREADS = 8


class ExportFile(NamedTuple):
    name: str  # Relative to the export's folder.
    write: Callable[[storage.NewFile], object]


class ExportPlan(NamedTuple):
    data: list[ExportFile]  # Written in parallel.
    entries: list[ExportFile]  # The files that readers open first. They are written and appear last, in this order.
    # Raises if writing would. It is called before an export at a URL is removed to make room for this one.
    check: Callable[[], None] | None = None

    @property
    def names(self) -> list[str]:
        return [file.name for file in self.data + self.entries]


class ExportRecord(msgspec.Struct):
    """What the folder's marker says of the export."""

    to: str
    data: list[str]  # Fingerprints of what was exported.


def text_file(name: str, text: str) -> ExportFile:
    return ExportFile(name, lambda file: file.write(text.encode()))


def write_export(out: str, plan: ExportPlan, record: ExportRecord, overwrite: bool) -> None:
    """Write the plan's files, unless this same export is there already."""
    folder = Folder(out, EXPORT_RECORD, ExportRecord)
    try:
        is_needed = _is_needed(folder, plan, record, overwrite)
        has_stale_lock = storage.exists(storage.join(out, WORK))  # Taking the lock and releasing it removes it.
        if not is_needed and not has_stale_lock:
            logging.getLogger("datakit").info("%s is up to date.", out)
            return
        with folder.locked():
            if _is_needed(folder, plan, record, overwrite):  # Another export may have finished meanwhile.
                _write(folder, plan, record)
    except Exception as error:
        if not storage.is_failure(error):
            raise
        raise storage.explain(out, error) from None


def _is_needed(folder: Folder[ExportRecord], plan: ExportPlan, record: ExportRecord, overwrite: bool) -> bool:
    """False if this same export is there. Raises if the folder may not be written."""
    earlier = folder.check()
    if earlier is None:
        return True
    folder.check_free(plan.names)
    sizes = folder.files()
    is_finished = bool(sizes) and None not in sizes.values()
    if overwrite or not is_finished:
        return True
    if earlier.to != record.to:
        difference = f"holds a {earlier.to} export"
    elif earlier != record or list(sizes) != plan.names:
        difference = "holds an export of other data"
    elif not folder.is_whole():
        changed = next(name for name in sizes if not folder.is_whole(name))
        difference = f"{changed} has changed since it was exported"
    else:
        return False
    raise DatakitError(f"{folder.path}: {difference}. Add --overwrite to replace it, or choose another --out.")


def _write(folder: Folder[ExportRecord], plan: ExportPlan, record: ExportRecord) -> None:
    if plan.check and storage.is_url(folder.path) and folder.files():
        plan.check()
    with folder.replacing(record, plan.names) as target:

        def write(file: ExportFile) -> None:
            with storage.create(storage.join(target, file.name)) as stream:
                file.write(stream)

        threads = ThreadPoolExecutor(min(cores(), _MOST_THREADS))  # Arrow and numpy release the GIL.
        try:
            list(threads.map(write, plan.data))
        finally:
            threads.shutdown(cancel_futures=True)
        for file in plan.entries:
            write(file)
