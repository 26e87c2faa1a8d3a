"""Reading and writing files that are named by a local path or an fsspec URL.

A file appears whole or not at all, even after a power cut. A failure of the disk or the store is a StorageError, in
plain words. A run on local paths never imports fsspec.
"""

import contextlib
import errno
import glob
import io
import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import IO, Any, BinaryIO, NamedTuple

import xxhash

from datakit.errors import DatakitError

_CLIENT_PACKAGES = ("aiobotocore", "aiohttp", "azure", "botocore", "fsspec", "gcsfs", "google", "s3fs")
_OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_BLOCK_BYTES = 8 << 20

TEMPORARY = ".datakit-tmp"


def is_url(path: str) -> bool:
    return "://" in path


def normalize(path: str | os.PathLike[str]) -> str:
    """The form that the other functions take: no `file://`, no `~` and no trailing slash."""
    text = os.fspath(path).removeprefix("file://")
    if is_url(text):
        return text.rstrip("/")
    return os.path.normpath(os.path.expanduser(text))


def join(path: str, *names: str) -> str:
    return "/".join([path.rstrip("/"), *names])


def absolute(path: str) -> str:
    """A path or URL that means the same in every folder."""
    return path if is_url(path) else os.path.abspath(path)


class StorageError(DatakitError):
    """The fault is the disk's or the object store's, not the data's."""


def is_failure(error: BaseException) -> bool:
    """Whether a disk or an object store's client raised this."""
    package = type(error).__module__.partition(".")[0]
    return isinstance(error, OSError) or package in _CLIENT_PACKAGES


def lacks_bucket(error: BaseException) -> bool:
    return type(error.__cause__).__name__ == "NoSuchBucket"


def explain(path: str, error: BaseException) -> StorageError:
    """`path` is named unless the error knows its own."""
    path = str(getattr(error, "filename", None) or path)
    return StorageError(f"{path}: {_cause(error)}. {_way_out(path, error)}, then run the same command again.")


def _cause(error: BaseException) -> str:
    if lacks_bucket(error):
        return "no such bucket"
    text = str(getattr(error, "strerror", None) or error)
    one_line = " ".join(text.split())
    return one_line.rstrip(".") or type(error).__name__


def _way_out(path: str, error: BaseException) -> str:
    if getattr(error, "errno", None) in _OUT_OF_SPACE:
        return "Free some space"
    if not is_url(path):
        return "Mend that"
    if lacks_bucket(error):
        return "Create it or correct the URL"
    is_s3 = path.startswith("s3")
    if "Credential" in type(error).__name__ or isinstance(error, PermissionError):
        return "Check the credentials (AWS_PROFILE or AWS_ACCESS_KEY_ID)" if is_s3 else "Check the credentials"
    return "Check the URL and the network, and any AWS_ENDPOINT_URL" if is_s3 else "Check the URL and the network"


def filesystem(url: str) -> Any:
    import fsspec

    options = {"use_listings_cache": False}
    if url.startswith(("s3://", "s3a://")):
        options["fixed_upload_size"] = True  # Cloudflare R2 refuses an upload whose parts differ in size.
    try:
        return fsspec.core.url_to_fs(url, **options)[0]
    except (ImportError, ValueError) as error:
        way_out = 'In a clone of datakit, run: pip install ".[s3]"' if url.startswith("s3") else "Check the URL."
        raise DatakitError(f"{url}: {error}. {way_out}") from None


def name_in_store(url: str) -> str:
    """The URL as its file system's listings spell it."""
    import fsspec

    return str(fsspec.core.strip_protocol(url))


@contextlib.contextmanager
def using_store(url: str) -> Iterator[Any]:
    """Gives the URL's file system. Its errors become StorageError, except that a missing file stays what it is."""
    try:
        yield filesystem(url)
    except DatakitError:
        raise
    except Exception as error:
        if isinstance(error, FileNotFoundError) and not lacks_bucket(error):
            raise
        raise explain(url, error) from None


def exists(path: str) -> bool:
    if not is_url(path):
        return os.path.exists(path)
    with using_store(path) as store:
        return bool(store.exists(path))


def size(path: str) -> int:
    if not is_url(path):
        return os.path.getsize(path)
    with using_store(path) as store:
        return int(store.size(path))


def list_names(folder: str) -> list[str]:
    """The sorted names in a folder; none if it does not exist."""
    if is_url(folder):
        return sorted(sizes(folder))
    try:
        return sorted(os.listdir(folder))
    except FileNotFoundError:
        return []


def sizes(folder: str) -> dict[str, int]:
    """The size of each file in a folder, from one listing."""
    try:
        if not is_url(folder):
            return {entry.name: entry.stat().st_size for entry in os.scandir(folder) if entry.is_file()}
        with using_store(folder) as store:
            listed = {entry["name"].rstrip("/"): entry["size"] for entry in store.ls(folder, detail=True)}
    except FileNotFoundError:
        return {}
    listed.pop(name_in_store(folder), None)  # Web consoles make a folder as an empty object of its name.
    return {name.rpartition("/")[2]: size for name, size in listed.items()}


def open_read(path: str) -> IO[bytes]:
    if not is_url(path):
        return open(path, "rb")
    with using_store(path) as store:
        return store.open(path, "rb")


def read_bytes(path: str) -> bytes:
    if is_url(path):
        with using_store(path) as store:
            return store.cat_file(path)
    with open(path, "rb") as file:
        return file.read()


def read_range(path: str, start: int, stop: int) -> bytes:
    if stop <= start:
        return b""
    if is_url(path):
        with using_store(path) as store:
            return bytes(store.cat_file(path, start=start, end=stop))
    with open(path, "rb") as file:
        file.seek(start)
        return file.read(stop - start)


def read_json(path: str) -> Any:
    return json.loads(read_bytes(path))


class Checksum:
    def __init__(self, data: bytes = b"") -> None:
        self._hash = xxhash.xxh3_128(data)

    def add(self, data: bytes | memoryview) -> None:
        self._hash.update(data)

    def __str__(self) -> str:
        return f"xxh3-128:{self._hash.hexdigest()}"


def checksum(path: str) -> str:
    total = Checksum()
    with open_read(path) as file:
        for block in iter(lambda: file.read(_BLOCK_BYTES), b""):
            total.add(block)
    return str(total)


class Unpublished(NamedTuple):
    """A local file that is written, under a temporary name, and not yet synced."""

    temporary: str
    path: str


def publish(files: Sequence[Unpublished]) -> None:
    """Sync each file and rename it. Then sync the folders, which hold the new names."""
    try:
        for file in files:
            sync(file.temporary)
            os.replace(file.temporary, file.path)
    except BaseException:
        discard(files)
        raise
    for folder in {os.path.dirname(file.path) or "." for file in files}:
        sync(folder)


def discard(files: Sequence[Unpublished]) -> None:
    for file in files:
        remove(file.temporary)


def sync(path: str) -> None:
    """Wait until a file's bytes, or the names in a folder, are on the disk."""
    access = os.O_RDONLY if os.path.isdir(path) else os.O_WRONLY  # Some systems sync only a file open for writing.
    descriptor = os.open(path, access)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems cannot sync a folder.
            error.filename = path
            raise
    finally:
        os.close(descriptor)


def make_folder(folder: str) -> None:
    """Like `os.makedirs`, but the new folders are synced."""
    if not folder or os.path.isdir(folder):
        return
    parent = os.path.dirname(folder)
    make_folder(parent)
    os.makedirs(folder, exist_ok=True)
    with contextlib.suppress(PermissionError):
        sync(parent or ".")


def remove(path: str) -> None:
    """Remove a file or a whole folder, if it is there."""
    with contextlib.suppress(FileNotFoundError):
        if is_url(path):
            _remove_objects(path)
        elif os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        else:
            os.unlink(path)


def _remove_objects(url: str) -> None:
    with using_store(url) as store:
        if not glob.has_magic(url):
            store.rm(url, recursive=True)
            return
        for file in store.find(url):  # `rm` would take the name as a pattern, and remove its neighbours.
            store.rm_file(file)


class NewFile(io.BufferedIOBase, BinaryIO):  # type: ignore[misc]
    """A file that is written from start to end, and knows its size and checksum so far."""

    def __init__(self, target: IO[bytes]) -> None:
        self.size = 0
        self._target = target
        self._checksum = Checksum()

    @property
    def checksum(self) -> str:
        return str(self._checksum)

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.size

    def write(self, data: Any, /) -> int:
        view = memoryview(data)
        self._target.write(view)
        self._checksum.add(view)
        self.size += view.nbytes
        return view.nbytes


class Contents(NamedTuple):
    size: int
    checksum: str


@dataclass
class Created:
    """The files that were created inside `deferred_publishing`."""

    before_upload: Callable[[], None]
    contents: dict[str, Contents] = field(default_factory=dict)  # Of each file, by its path.
    unpublished: list[Unpublished] = field(default_factory=list)  # Those on a disk.


_deferring: ContextVar[Created | None] = ContextVar("deferring", default=None)


@contextlib.contextmanager
def deferred_publishing(before_upload: Callable[[], None]) -> Iterator[Created]:
    """List the files that this thread creates, and leave those on a disk for any process of the machine to `publish`.

    An upload cannot be handed on, so it is completed at once, unless `before_upload` raises.
    """
    created = Created(before_upload)
    token = _deferring.set(created)
    try:
        yield created
    except BaseException:
        discard(created.unpublished)
        raise
    finally:
        _deferring.reset(token)


@contextlib.contextmanager
def create(path: str) -> Iterator[NewFile]:
    """A new file, which appears when the block ends without an error."""
    opening = _upload(path) if is_url(path) else _local_file(path)
    with opening as target:
        file = NewFile(target)
        yield file
    _record(path, Contents(file.size, file.checksum))


def write_bytes(path: str, data: bytes) -> None:
    if is_url(path) and filesystem(path).async_impl:  # An object store: one request, where an upload takes three.
        _before_upload()
        with using_store(path) as store:
            store.pipe_file(path, data)
        _record(path, Contents(len(data), str(Checksum(data))))
        return
    with create(path) as file:
        file.write(data)


def write_json(path: str, value: Any) -> None:
    write_bytes(path, json.dumps(value, indent=1).encode() + b"\n")


@contextlib.contextmanager
def _local_file(path: str) -> Iterator[IO[bytes]]:
    """It is written under a temporary name, synced and renamed."""
    make_folder(os.path.dirname(path))
    new = Unpublished(f"{path}.{os.urandom(4).hex()}{TEMPORARY}", path)
    try:
        with io.BufferedWriter(_NamedFile(new.temporary, "wb")) as file:
            yield file
    except BaseException as error:
        discard([new])
        if isinstance(error, OSError) and error.filename == new.temporary:
            error.filename = path
        raise
    created = _deferring.get()
    if created:
        created.unpublished.append(new)
    else:
        publish([new])


class _NamedFile(io.FileIO):
    """A failed write says which file it was, as a task has several open."""

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            error.filename = self.name
            raise


@contextlib.contextmanager
def _upload(url: str) -> Iterator[IO[bytes]]:
    """An object store shows an object only once its upload is complete, so nothing is renamed."""
    with using_store(url) as store:
        upload = store.open(url, "wb", autocommit=False)
    try:
        yield upload
        with using_store(url):
            upload.close()
            _before_upload()
            upload.commit()
    except BaseException:
        with contextlib.suppress(AttributeError):
            upload.closed = True  # Closing it, as the collector would, sends what is in its buffer.
        with contextlib.suppress(Exception):
            upload.discard()
        raise


def _before_upload() -> None:
    created = _deferring.get()
    if created:
        created.before_upload()


def _record(path: str, contents: Contents) -> None:
    created = _deferring.get()
    if created:
        created.contents[path] = contents
