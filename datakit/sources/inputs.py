"""An input file, what can go wrong in reading it, and the notes that tell the user about it."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import msgspec

from datakit import storage
from datakit.documents import MALFORMED
from datakit.errors import InputChanged

FILE = "file"  # The format of a file that is one document.
TEXT = "text"  # The format of a file whose lines or paragraphs are documents.
TRAIN = "train"
VALIDATION = "validation"

HUB_STREAMED = "hf://datasets/"
HUB_CACHED = "hf-cached://datasets/"  # The same file, fetched into the hub's cache by the first worker that needs it.
MOST_NOTES = 30

_UNREACHABLE = (0, "")  # The size and stamp of a file that is left for its reader to report.
_STAMP_KEYS = ("ETag", "etag", "md5Hash", "blob_id", "mtime", "LastModified", "last_modified", "updated", "created")
_notes: ContextVar[list[str] | None] = ContextVar("notes", default=None)


class Input(msgspec.Struct, gc=False, array_like=True):
    name: str  # Unique in a run, and the start of its documents' `source`.
    location: str  # An absolute path or a URL.
    size: int
    stamp: str  # Changes when the file does.
    split: str = TRAIN
    format: str = FILE
    compressed: bool = False  # Says that a FILE is to be unpacked. Other formats go by their first bytes.

    # Of a source file:
    path: str | None = None  # Within its repository.
    repository: str | None = None
    top: str = ""  # Where its repository lies. Two repositories may have the same name.
    license: str | None = None  # That of the nearest license file.
    commit: str | None = None  # The commit that is checked out. It is the file's only if `git.holds` says so,
    blob: str | None = None  # from Git's hash of the file in that commit,
    ctime: int | None = None  # and the time of its last change, in nanoseconds, when Git took that hash.
    vendored: bool | None = None  # What a .gitattributes says of it, if anything.
    generated: bool | None = None

    # Of a table:
    source_prefix: str | None = None  # Set for the output of `clean`: a row's name is this and its `source`.
    tested: tuple[str, ...] = ()  # The columns that --where names.
    keeps_others: bool = False  # Whether the columns that have no role are read too.

    # Of an archive:
    folder_licenses: dict[str, str | None] | None = None  # Of each folder in it that has a license file.
    as_in_0_1: bool = False  # Autosaved copies in it are read too.

    def __hash__(self) -> int:
        return hash((self.location, self.stamp))


class Extent(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """A stretch of an input. `start` and `stop` count what its reader seeks by: bytes, row groups or members."""

    start: int
    stop: int
    rows: int
    size: int  # Roughly, the bytes of text.
    rows_before: int = 0
    spool: str | None = None  # The scratch file that holds its documents. Then `start` and `stop` are bytes of that.
    kept: tuple[int, int | None] = (0, None)  # Where tasks share an extent, the slice of documents for this one.


class BadDocument(Exception):
    """One file or record cannot become a document. `detail` is the cause and the way out."""

    def __init__(self, detail: str | None, reason: str = MALFORMED) -> None:
        self.detail = detail
        self.reason = reason


class Damaged(Exception):
    """The rest of a file cannot be read. The argument is the cause and the way out."""

    line: int | None = None  # Where the record that it cuts begins, if the reader knows.

    @classmethod
    def because(cls, cause: str) -> "Damaged":
        return cls(f"the file is truncated or damaged here ({cause}). Fetch or make it again.")


def valid_name(name: str) -> str:
    """A file name as valid UTF-8, with the bytes that are not spelled out."""
    if name.isascii():
        return name
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def parent(path: str) -> str:
    """The folder above a file or a folder, with its slash. Empty at the top."""
    return path[: path.rfind("/", 0, -1) + 1]


def stat(location: str) -> tuple[int, str]:
    """A file's size and stamp."""
    if storage.is_url(location):
        return remote_stat(storage.filesystem(location).info(location))
    try:
        status = os.stat(location)
    except OSError:
        return _UNREACHABLE
    return status.st_size, str(status.st_mtime_ns)


def remote_stat(details: dict[str, Any]) -> tuple[int, str]:
    return int(details.get("size") or 0), next((str(details[key]) for key in _STAMP_KEYS if details.get(key)), "")


def check_unchanged(input: Input) -> None:
    known = (input.size, input.stamp)
    if input.location.startswith(HUB_CACHED) or known == _UNREACHABLE:  # A commit on the hub cannot change.
        return
    try:
        now = stat(input.location)
        if now != known and storage.is_url(input.location):  # Some stores word the details otherwise in a listing.
            listed = storage.filesystem(input.location).find(input.location, detail=True)
            now = remote_stat(next(iter(listed.values()), {}))
    except FileNotFoundError:
        now = _UNREACHABLE
    if now != known:
        raise InputChanged(f"{input.location}: {'went away' if now == _UNREACHABLE else 'changed'} during the run.")


@contextlib.contextmanager
def watching(input: Input) -> Iterator[None]:
    """Check the input after it was read, and before any error in reading it is blamed on its data."""
    try:
        yield
    except Exception:
        check_unchanged(input)
        raise
    check_unchanged(input)


def note(message: str) -> None:
    """Say what was guessed or left out. Nothing comes of it unless a caller is collecting the notes."""
    notes = _notes.get()
    if notes is not None and len(notes) <= MOST_NOTES and message not in notes:
        notes.append(valid_name(message))


@contextlib.contextmanager
def collecting_notes() -> Iterator[list[str]]:
    notes: list[str] = []
    token = _notes.set(notes)
    try:
        yield notes
    finally:
        _notes.reset(token)


def some_of(paths: Sequence[str]) -> str:
    """The first few paths, and how many more there are."""
    shown = ", ".join(paths[:3])
    return f"{shown} and {len(paths) - 3:,} more" if len(paths) > 3 else shown
