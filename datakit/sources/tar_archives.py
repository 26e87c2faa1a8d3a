"""Tar archives of source files, spooled."""

import tarfile
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from datakit.sources import batches, files, streams
from datakit.sources.archives import Members
from datakit.sources.batches import Row
from datakit.sources.inputs import Input, Survey
from datakit.sources.settings import SourceSettings


class _Header(tarfile.TarInfo):
    """tarfile takes a cut or broken header for the end of the archive. Only blocks of zeros are that."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> Any:
        try:
            header = super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            kind = type(error).__name__
            if kind == "EOFHeaderError":
                archive.has_ended = True
            elif kind != "EmptyHeaderError" or not getattr(archive, "has_ended", False):
                raise EOFError("it ends early" if kind == "EmptyHeaderError" else error) from None
            raise
        archive.has_ended = False
        return header


def check(input: Input, settings: SourceSettings) -> None:
    streams.open_stored(input).close()


def scan(survey: Survey, settings: SourceSettings) -> Iterator[pa.RecordBatch]:
    return batches.from_rows(_rows(survey.input, settings))


def _rows(input: Input, settings: SourceSettings) -> Iterator[Row]:
    members, place = Members(input, settings), ""
    try:
        # Reading on past the zeros finds archives that were joined, and reaches the compression's checksum.
        with (
            streams.open_unpacked(input) as stream,
            streams.noticing_damage(tarfile.TarError),
            tarfile.open(fileobj=stream, mode="r|", tarinfo=_Header, ignore_zeros=True, encoding="utf-8") as archive,
        ):
            while info := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # It would keep every header.
                place = f", in or after {info.name}"
                if not (info.isfile() or info.islnk()) or not (found := members.admit(info.name)):
                    continue
                if info.islnk():
                    yield batches.dropped(found[0], files.UNREADABLE, f"A hard link to {info.linkname}.")
                elif file := archive.extractfile(info):
                    yield members.document(*found, file.read(members.wanted_bytes(info.size)), info.size)
    except streams.Damaged as damage:
        yield batches.malformed(input.name, input.name + place, damage)
    else:
        members.finish()
