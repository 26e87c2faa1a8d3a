"""Reading and writing files that are named by a local path or an fsspec URL."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from typing import IO, Any

from datakit.errors import DatakitError

TEMPORARY = ".datakit-tmp"


def is_url(path: str) -> bool:
    return "://" in path


def normalize(path: str | os.PathLike[str]) -> str:
    """The form that the other functions take: no `file://`, no `~` and no trailing slash."""
    text = os.fspath(path).removeprefix("file://")
    return text.rstrip("/") if is_url(text) else os.path.normpath(os.path.expanduser(text))


def join(path: str, *names: str) -> str:
    return "/".join([path.rstrip("/"), *names])


def filesystem(url: str) -> Any:
    import fsspec

    try:
        return fsspec.core.url_to_fs(url, use_listings_cache=False)[0]
    except (ImportError, ValueError) as error:
        way_out = 'In a clone of datakit, run: pip install ".[s3]"' if url.startswith("s3") else "Check the URL."
        raise DatakitError(f"{url}: {error}. {way_out}") from None


def exists(path: str) -> bool:
    return bool(filesystem(path).exists(path)) if is_url(path) else os.path.exists(path)


def size(path: str) -> int:
    return int(filesystem(path).size(path)) if is_url(path) else os.path.getsize(path)


def list_names(folder: str) -> list[str]:
    """The sorted names in a folder; none if it does not exist."""
    try:
        if is_url(folder):
            return sorted(name.rstrip("/").rpartition("/")[2] for name in filesystem(folder).ls(folder, detail=False))
        return sorted(os.listdir(folder))
    except FileNotFoundError:
        return []


def remove(path: str) -> None:
    """Remove a file or a whole folder, if it is there."""
    with contextlib.suppress(FileNotFoundError):
        if is_url(path):
            filesystem(path).rm(path, recursive=True)
        elif os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        else:
            os.unlink(path)


def open_read(path: str) -> IO[bytes]:
    return filesystem(path).open(path, "rb") if is_url(path) else open(path, "rb")


def read_bytes(path: str) -> bytes:
    with open_read(path) as file:
        return file.read()


def read_json(path: str) -> Any:
    return json.loads(read_bytes(path))


@contextlib.contextmanager
def create(path: str) -> Iterator[IO[bytes]]:
    """A new file that appears whole or not at all.

    On a disk it is written under a temporary name, synced and renamed. An object store shows an object only once its
    upload is complete, so nothing is renamed there.
    """
    if is_url(path):
        upload = filesystem(path).open(path, "wb", autocommit=False)
        try:
            with upload:
                yield upload
        except BaseException:
            upload.discard()
            raise
        upload.commit()
        return
    folder = os.path.dirname(path) or "."
    os.makedirs(folder, exist_ok=True)
    temporary = f"{path}.{os.urandom(4).hex()}{TEMPORARY}"
    try:
        with open(temporary, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    except BaseException as error:
        remove(temporary)
        if isinstance(error, OSError) and error.errno and not error.filename:
            error.filename = path
        raise
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)  # Makes the rename itself survive a power cut.
    finally:
        os.close(descriptor)


def write_bytes(path: str, data: bytes) -> None:
    with create(path) as file:
        file.write(data)


def write_json(path: str, value: Any) -> None:
    write_bytes(path, json.dumps(value, indent=1).encode() + b"\n")
