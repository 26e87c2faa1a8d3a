"""Zip archives of source files, read in place by member."""

import functools
import os
import stat
import zipfile
from collections.abc import Iterator

import pyarrow as pa

from datakit.sources import batches, streams
from datakit.sources.archives import Members
from datakit.sources.batches import Row
from datakit.sources.inputs import Extent, Input, Survey
from datakit.sources.settings import SourceSettings

_DAMAGE = (zipfile.BadZipFile, NotImplementedError, ValueError)


@functools.lru_cache(maxsize=1)
def _listing(
    input: Input, settings: SourceSettings, process: int
) -> tuple[zipfile.ZipFile, Members, list[tuple[str, str, zipfile.ZipInfo]]]:
    """Kept between parts, as a large directory takes a while to read. Forked processes must not share the file."""
    with streams.noticing_damage(*_DAMAGE):
        archive = zipfile.ZipFile(streams.open_stored(input))
        # After a damaged length, zipfile takes the entries that follow for a comment, and lists none of them.
        if any(b"PK\1\2" in info.comment for info in archive.infolist()):
            raise EOFError("its directory is broken")
    members = Members(input, settings)
    stored = [info for info in archive.infolist() if not stat.S_ISLNK(info.external_attr >> 16)]
    named = sorted(((_name(info), info) for info in stored), key=lambda pair: pair[0])
    listed = [
        (*found, info) for name, info in named if not name.endswith(("/", "\\")) and (found := members.admit(name))
    ]
    members.finish()
    return archive, members, listed


def _name(info: zipfile.ZipInfo) -> str:
    """Many programs store UTF-8 names without setting the flag that says so."""
    try:
        return info.filename if info.flag_bits & 0x800 else info.filename.encode("cp437").decode()
    except UnicodeError:
        return info.filename


def check(input: Input, settings: SourceSettings) -> None:
    streams.open_stored(input).close()


def is_empty(input: Input, settings: SourceSettings) -> bool:
    try:
        return not _listing(input, settings, os.getpid())[2]
    except streams.Damaged:
        return False


def scan(survey: Survey, settings: SourceSettings) -> Iterator[Extent]:
    listed = _listing(survey.input, settings, os.getpid())[2]
    start = size = 0
    for stop, (_, _, info) in enumerate(listed, 1):
        size += min(info.file_size, settings.max_document_bytes)
        if size >= streams.CHUNK // 4 or stop == len(listed):
            yield Extent(start, stop, stop - start, size)
            start, size = stop, 0


def read(input: Input, start: int, stop: int, before: int, settings: SourceSettings) -> Iterator[pa.RecordBatch]:
    archive, members, listed = _listing(input, settings, os.getpid())
    return batches.from_rows(_row(archive, members, *member) for member in listed[start:stop])


def _row(archive: zipfile.ZipFile, members: Members, source: str, path: str, info: zipfile.ZipInfo) -> Row:
    if info.flag_bits & 1:
        return batches.malformed(source, source, "encrypted. Unpack the archive, and name the folder.")
    try:
        with streams.noticing_damage(*_DAMAGE):
            if info.header_offset < 0:
                raise EOFError("its start is missing")
            with archive.open(info) as file:
                data = file.read(members.wanted_bytes(info.file_size))
    except streams.Damaged as damage:
        return batches.malformed(source, source, damage)
    return members.document(source, path, data, info.file_size)
