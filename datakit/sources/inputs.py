"""An input file, its format, and the stretches of it that can be read alone."""

import contextlib
import gc
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import NamedTuple

FILE = "file"  # The format of a file that is one document.
TEXT = "text"  # The format of a file whose lines or paragraphs are documents.
ARCHIVES = ("zip", "tar")
TABLES = ("parquet", "arrow", "json", "csv")

_FORMATS = {
    "parquet": "parquet parq pq",
    "arrow": "arrow arrows feather ipc",
    "json": "json jsonl ndjson jsonlines ldjson",
    "csv": "csv tsv tab psv",
    "zip": "zip jar whl",
    "tar": "tar tgz tbz tbz2 txz tzst",
}
_BY_EXTENSION = {f".{extension}": name for name, listed in _FORMATS.items() for extension in listed.split()}
COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
DATA_EXTENSIONS = (*_BY_EXTENSION, *COMPRESSED)
_READERS = {"json": "json_lines", "csv": "delimited", "zip": "zip_archives", "tar": "tar_archives"}


@dataclass(frozen=True, slots=True)
class Input:
    name: str  # Unique in a run, and the base of its documents' `source`.
    split: str
    size: int
    stamp: str  # Changes when the file does.
    location: str  # An absolute path or a URL.
    format: str = FILE
    path: str | None = None  # Within the repository, for a file that is not a table.
    repository: str | None = None
    compressed: bool = False  # Says that a FILE is to be unpacked. Other formats go by their first bytes.


class Extent(NamedTuple):
    """A stretch of an input. `start` and `stop` count what its reader seeks by: bytes, row groups or members."""

    start: int
    stop: int
    rows: int
    size: int


class Survey(NamedTuple):
    """What a reader is asked to scan. Only JSON Lines and text are ever scanned in several byte ranges."""

    input: Input
    start: int
    stop: int
    largest_extent: int  # A row group or Arrow batch with more text than this is spooled.


def without_compression(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(COMPRESSED) else name


def format_of(name: str) -> str:
    name = without_compression(name).lower()
    return _BY_EXTENSION.get(name[name.rfind(".") :], FILE)


def valid_name(name: str) -> str:
    """A file name as valid UTF-8, with the bytes that are not spelled out."""
    return name if name.isascii() else name.encode(errors="surrogateescape").decode(errors="backslashreplace")


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """For building an object for each of a million files, all of which the collector would visit again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def reader_of(input: Input) -> ModuleType:
    """The module that reads any format but FILE, imported only when needed. It has these functions:

    - `check(input, settings)` raises DatakitError if the file is plainly of no use, after reading little of it;
    - `scan(survey, settings)` yields, in order, an Extent for what can be read in place and batches for the rest;
    - `read(input, start, stop, before, settings)`, if it yields extents, yields the batches of consecutive ones.
    """
    return import_module(f"datakit.sources.{_READERS.get(input.format, input.format)}")
