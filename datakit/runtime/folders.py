"""A folder that datakit writes in. Data commands, exports, trainers and `adapt` all go through here.

One marker: a JSON file says that the folder is datakit's. It holds the command's own record, and lists the files that
    were committed or registered. Only those are ever removed.
One lock: a second writer is refused.
One commit: new files are written in a staging folder, and replace the old ones only when all of them are there.
"""

import contextlib
import os
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from datakit import storage
from datakit.errors import DatakitError
from datakit.runtime.lock import is_lock_file, locked
from datakit.runtime.settings import DEFAULT_FOLDER
from datakit.shards.output import WORK
from datakit.wording import first_names

R = TypeVar("R")
Sizes = dict[str, int | None]  # By the path within the folder. None until a commit is complete, and if registered.

_CLUTTER = (".DS_Store", ".gitkeep", "lost+found")  # A folder with only these counts as empty.


class _Listing(msgspec.Struct):
    files: Sizes = {}


class Folder(Generic[R]):
    """`marker` is the marker's file name. Its record is a dataclass or a Struct, with no field named `files`."""

    def __init__(self, path: str, marker: str, record_type: type[R]) -> None:
        self.path = path
        self.staging = storage.join(path, WORK, f"staging{storage.TEMPORARY}")
        self._marker = marker
        self._record_type = record_type

    def record(self) -> R | None:
        """None if the marker is missing, damaged or another program's."""
        return self._read(self._record_type)

    def files(self, name: str = "") -> Sizes:
        """The listed files that are `name` or lie under it, in the order in which they appeared."""
        listing = self._read(_Listing) or _Listing()
        return {file: size for file, size in listing.files.items() if _is_under(file, name)}

    def is_whole(self, name: str = "") -> bool:
        """Whether a commit to `name` was completed, and each of its files is still there with its size."""
        files = self.files(name)
        return bool(files) and all(size is not None and size == self._size(file) for file, size in files.items())

    def check(self, writes: Iterable[str] | None = None) -> R | None:
        """The record, or None for a new folder. Refuses a folder that has other files and no marker.

        A command that may share its folder names what it `writes` there, and then only those names must be free.
        """
        if not storage.is_url(self.path) and os.path.lexists(self.path) and not os.path.isdir(self.path):
            raise DatakitError(f"{self.path}: is a file, not a folder. Choose another --out.")
        record = self.record()
        if record is None:
            names = [name for name in storage.list_names(self.path) if not self._is_negligible(name)]
            self._refuse(names if writes is None else sorted({*writes, self._marker}.intersection(names)))
        return record

    def check_free(self, files: Iterable[str]) -> None:
        """Refuse to write any of these files over one that is not listed."""
        listed = self.files()
        self._refuse([file for file in files if file not in listed and self._size(file) is not None])

    @contextlib.contextmanager
    def locked(self) -> Iterator[str]:
        """Make the folder and keep other writers out. If it is still empty at the end, a new folder is removed again.

        Gives the path of a file that exists for as long as this process is the writer.
        """
        with _removing_if_empty(self.path), locked(self.path, self._marker) as owner_file:
            for name in storage.list_names(self.path):
                if self._is_half_written_marker(name):
                    storage.remove(storage.join(self.path, name))
            try:
                yield owner_file
            finally:
                if not storage.is_url(self.path) and storage.exists(owner_file):
                    storage.remove(self.staging)

    def save(self, record: R) -> None:
        """Write the marker. The list of files stays as it is."""
        self._write(record, self.files())

    def register(self, *files: str) -> None:
        """List files that are written in place, such as logs, so that `remove` takes them too."""
        self._write(self.record(), dict.fromkeys(files) | self.files())

    def clear_staging(self) -> None:
        storage.remove(self.staging)
        storage.make_folder(self.staging)

    def commit(self, name: str = "", last: Sequence[str] = (), record: R | None = None) -> None:
        """Replace what is listed under `name` by the files in `staging`, and save `record` if there is one.

        Other files under `name` stay. The files in `last` appear last and in that order, and are removed first: name
        the one by which readers know that the rest is whole. A kill at any point leaves no file of ours unlisted.
        """
        found = (path.relative_to(self.staging).as_posix() for path in Path(self.staging).rglob("*") if path.is_file())
        staged = sorted(found, key=lambda file: (last.index(file) if file in last else -1, file))
        files = [posixpath.join(name, file) for file in staged]
        self._make_room(name, files, record)

        target = storage.join(self.path, name).rstrip("/")
        if name and not os.path.lexists(target):  # One rename, so the folder appears whole.
            for path in [*Path(self.staging).rglob("*"), self.staging]:
                storage.sync(str(path))
            storage.make_folder(os.path.dirname(target))
            os.rename(self.staging, target)
            storage.sync(os.path.dirname(target))
        else:
            moves = [storage.Unpublished(f"{self.staging}/{file}", f"{target}/{file}") for file in staged]
            for move in moves:
                storage.make_folder(os.path.dirname(move.path))
            storage.publish(moves)
            storage.remove(self.staging)
        self._record_sizes(files)

    @contextlib.contextmanager
    def replacing(self, record: R, files: Sequence[str]) -> Iterator[str]:
        """Gives the folder in which to write these files, which then replace all that is listed.

        On a disk, a failure leaves the old files whole. At a URL nothing can be renamed: the old files go first, and a
        failure removes the new ones.
        """
        if not storage.is_url(self.path):
            self.clear_staging()
            yield self.staging
            self.commit(last=files, record=record)
            return
        self._make_room("", files, record)
        try:
            yield self.path
        except BaseException:
            with contextlib.suppress(DatakitError):
                self.remove()
                self.remove_marker()
            raise
        self._record_sizes(files)

    def remove(self, name: str = "") -> None:
        """Remove the listed files that are `name` or lie under it, and the folders that this leaves empty."""
        if self.files(name):
            self._make_room(name, [], None)

    def remove_marker(self) -> None:
        storage.remove(storage.join(self.path, self._marker))

    def _make_room(self, name: str, new_files: Sequence[str], record: R | None) -> None:
        """Remove the listed files under `name`, and list the new ones, without sizes, before any of them exists."""
        if record is None:
            record = self.record()
        old_files = list(self.files(name))
        others = {file: size for file, size in self.files().items() if not _is_under(file, name)}
        if old_files:
            self._write(record, others | dict.fromkeys(old_files))
            remove_files(self.path, reversed(old_files))
        self._write(record, others | dict.fromkeys(new_files))

    def _record_sizes(self, files: Sequence[str]) -> None:
        self._write(self.record(), self.files() | {file: self._size(file) for file in files})

    def _read(self, kind: type[Any]) -> Any:
        try:
            return msgspec.json.decode(storage.read_bytes(storage.join(self.path, self._marker)), type=kind)
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError, ValueError, RecursionError):
            return None

    def _write(self, record: R | None, files: Sizes) -> None:
        if record is None:
            raise DatakitError(f"{self.path}: its {self._marker} was removed or damaged meanwhile. Choose a new --out.")
        contents = msgspec.to_builtins(record) | ({"files": files} if files else {})
        storage.write_bytes(storage.join(self.path, self._marker), msgspec.json.encode(contents))

    def _size(self, file: str) -> int | None:
        path = storage.join(self.path, file)
        return storage.size(path) if storage.exists(path) else None

    def _refuse(self, names: list[str]) -> None:
        if names:
            raise DatakitError(
                f"{self.path}: holds files that datakit did not write for this command ({first_names(names)}). "
                "Choose a new or empty --out."
            )

    def _is_negligible(self, name: str) -> bool:
        """Clutter, or what a command leaves if it is killed before it has saved its marker."""
        if name != WORK:
            return name in _CLUTTER or self._is_half_written_marker(name)
        work = storage.join(self.path, WORK)
        if os.path.isfile(work):
            return False
        return all(is_lock_file(each) or each.endswith(storage.TEMPORARY) for each in storage.list_names(work))

    def _is_half_written_marker(self, name: str) -> bool:
        return name.startswith(self._marker) and name.endswith(storage.TEMPORARY)


def remove_files(folder: str, files: Iterable[str]) -> None:
    """Remove these files in order, and then the folders under `folder` that they leave empty."""
    parents: set[Path] = set()
    for file in files:
        path = storage.join(folder, file)
        if not os.path.isdir(path):
            storage.remove(path)
        parents.update(Path(file).parents[:-1])
    remove_empty_folders(folder, map(str, parents))


def remove_empty_folders(folder: str, names: Iterable[str]) -> None:
    for name in sorted(names, reverse=True):  # The inner ones first.
        with contextlib.suppress(OSError):
            os.rmdir(os.path.join(folder, name))


def _is_under(file: str, name: str) -> bool:
    """A file that a damaged or edited marker places outside the folder is under nothing."""
    if {"", ".", ".."}.intersection(file.split("/")):
        return False
    return not name or file == name or file.startswith(f"{name}/")


@contextlib.contextmanager
def _removing_if_empty(out: str) -> Iterator[None]:
    """Leave no new, empty folders behind. A new `datakit-out/` gets a file that makes Git ignore it."""
    place = Path(out).absolute()
    new_folders = [] if storage.is_url(out) else [folder for folder in (place, *place.parents) if not folder.exists()]
    ignore_file = Path(DEFAULT_FOLDER, ".gitignore").absolute()
    if ignore_file.parent in new_folders[1:]:
        storage.write_bytes(str(ignore_file), b"*\n")
    try:
        yield
    finally:
        for folder in new_folders:
            with contextlib.suppress(OSError):
                if list(folder.iterdir()) == [ignore_file]:
                    ignore_file.unlink()
                folder.rmdir()
