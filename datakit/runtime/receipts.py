"""A receipt says that a task is done. It holds the task's result, and the size and checksum of each file it made.

It is the file `.datakit/receipts/STAGE/NUMBER.DIVISION.json`. DIVISION is a checksum of the sizes of the stage's
tasks, so that a receipt is never taken for that of another task with the same number.
"""

import contextlib
import posixpath
import re
import zlib
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec

from datakit import storage
from datakit.shards.output import WORK

RECEIPTS = "receipts"

_NAME = re.compile(r"\d+\.[0-9a-f]{8}\.json")
_THREADS_ON_A_DISK = 4
_THREADS_ON_A_STORE = 32


class Receipt(msgspec.Struct):
    result: msgspec.Raw
    files: dict[str, tuple[int, str]]  # Path within the output folder -> size and checksum.


class _Sealed(msgspec.Struct):
    """A receipt as it is saved. One changed digit would leave valid JSON, so it has a checksum of its own."""

    receipt: msgspec.Raw
    checksum: int


def stage_folder(out: str, stage: str) -> str:
    return storage.join(out, WORK, RECEIPTS, stage)


def stages(out: str) -> list[str]:
    """The stages that have a folder of receipts."""
    return storage.list_names(storage.join(out, WORK, RECEIPTS))


def names_for(task_sizes: Iterable[int]) -> list[str]:
    """The name of the receipt of each task of a stage."""
    sizes = [int(size) for size in task_sizes]
    division = zlib.crc32(repr(sizes).encode())
    return [f"{number}.{division:08x}.json" for number in range(len(sizes))]


def is_receipt(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def has_receipts(out: str) -> bool:
    with contextlib.suppress(NotADirectoryError):  # A user's own file may have one of these names.
        return any(is_receipt(name) for stage in stages(out) for name in storage.list_names(stage_folder(out, stage)))
    return False


def encode(out: str, path: str, result: Any, files: Mapping[str, tuple[int, str]]) -> bytes:
    """The receipt to save at `path`. It names files relative to `out`, so that an unfinished output can be moved."""
    inside = storage.join(out, "")
    own_files = {file.removeprefix(inside): contents for file, contents in files.items() if file.startswith(inside)}
    receipt = msgspec.json.encode(Receipt(msgspec.Raw(msgspec.json.encode(result)), own_files))
    return msgspec.json.encode(_Sealed(msgspec.Raw(receipt), _checksum(path, receipt)))


def decode(path: str, data: bytes) -> Receipt:
    """Raises ValueError if the receipt is damaged."""
    try:
        sealed = msgspec.json.decode(data, type=_Sealed)
        if sealed.checksum != _checksum(path, bytes(sealed.receipt)):
            raise ValueError(f"{path}: its checksum differs")
        return msgspec.json.decode(sealed.receipt, type=Receipt)
    except msgspec.DecodeError as error:
        raise ValueError(f"{path}: {error}") from None


def _checksum(path: str, receipt: bytes) -> int:
    return zlib.crc32(posixpath.basename(path).encode() + receipt)


def load(out: str, stage: str, read_files: bool) -> dict[str, Receipt]:
    """A stage's sound receipts, by name. The others are removed, so that their tasks run again.

    A receipt is sound if it is whole, and each of its files has its size and, with `read_files`, its checksum.
    """
    folder = stage_folder(out, stage)
    names = [name for name in storage.list_names(folder) if is_receipt(name)]
    if not names:
        return {}
    with ThreadPoolExecutor(_THREADS_ON_A_STORE if storage.is_url(out) else _THREADS_ON_A_DISK) as threads:
        read = threads.map(_read, [storage.join(folder, name) for name in names])
        sound = {name: receipt for name, receipt in zip(names, read, strict=True) if receipt}

        sizes = file_sizes(out, [file for receipt in sound.values() for file in receipt.files])
        sound = {name: receipt for name, receipt in sound.items() if _has_sizes(receipt, sizes)}
        if read_files:
            intact = threads.map(lambda receipt: _has_checksums(out, receipt), sound.values())
            sound = {name: sound[name] for name, is_intact in zip(sound, intact, strict=True) if is_intact}
    for name in names:
        if name not in sound:
            storage.remove(storage.join(folder, name))
    return sound


def file_sizes(out: str, files: Iterable[str]) -> dict[str, int]:
    """The sizes of those of these files in `out` that exist, from one listing of each folder."""
    found = {}
    for folder in {posixpath.dirname(file) for file in files}:
        for name, size in storage.sizes(storage.join(out, folder).rstrip("/")).items():
            found[posixpath.join(folder, name)] = size
    return found


def _read(path: str) -> Receipt | None:
    try:
        return decode(path, storage.read_bytes(path))
    except (ValueError, FileNotFoundError, IsADirectoryError):
        return None


def _has_sizes(receipt: Receipt, sizes: Mapping[str, int]) -> bool:
    return all(sizes.get(file) == size for file, (size, _) in receipt.files.items())


def _has_checksums(out: str, receipt: Receipt) -> bool:
    for file, (_, checksum) in receipt.files.items():
        if storage.is_url(out) and not file.startswith(WORK):
            continue  # Downloading every finished shard could take longer than the run. `verify` reads them.
        if storage.checksum(storage.join(out, file)) != checksum:
            return False
    return True
