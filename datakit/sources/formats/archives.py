"""Archives of source files: zip, read in place by member, and tar. Nothing is ever unpacked to disk."""

import functools
import os
import re
import stat
import tarfile
import zipfile
from collections import Counter
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from datakit.errors import DatakitError
from datakit.languages import Selection
from datakit.sources import batches, layouts, licenses, streams, walking
from datakit.sources.batches import SourceDocument
from datakit.sources.formats import TABLES, format_of
from datakit.sources.inputs import BadDocument, Damaged, Extent, Input, note, parent, valid_name
from datakit.sources.settings import SourceSettings
from datakit.wording import counted

_ZIP_DAMAGE = (zipfile.BadZipFile, NotImplementedError, ValueError)
_IS_ENCRYPTED = 0x1
_HAS_UTF_8_NAME = 0x800
_EXTENT_BYTES = 256 << 10

# A tar is read only once, so a bare repository in it goes by its name: mirror.git/HEAD.
_IN_BARE_REPOSITORY = re.compile(
    r"\.git/(?=(?:[A-Z_]*HEAD|config|description|packed-refs|shallow)$|(?:hooks|info|logs|objects|refs)/)"
)

FolderLicenses = dict[str, str | None]


class _Members:
    """Is shown an archive's files in order, and says which are documents."""

    def __init__(self, input: Input, settings: SourceSettings) -> None:
        self.input = input
        self.settings = settings
        self.selection = Selection(settings.lang)
        self.licenses: FolderLicenses = {}
        self._seen: Counter[str] = Counter()
        self._table: str | None = None
        self._bare: str | None = None
        self._has_other_files = False
        self._excluded = 0

    def admit(self, path: str) -> SourceDocument | None:
        """The member's document, as yet without its text, or None if it is none."""
        names = path.split("/")
        if not walking.SKIPPED_FOLDERS.isdisjoint(names) or names[-1].startswith("._"):  # macOS's attribute files.
            return None
        if walking.is_autosaved(path) and not self.input.as_in_0_1:
            return None
        bare = _IN_BARE_REPOSITORY.search(path)
        if bare and not self.input.as_in_0_1:
            self._bare = path[: bare.end()]
            return None
        if not self._has_other_files and not layouts.is_housekeeping(path):
            if format_of(path) in TABLES and layouts.data_among([path], self.settings):
                self._table = path
            else:
                self._has_other_files = True
        if not self.selection.wants(path):
            return None
        if self.settings.exclude and walking.is_excluded(path, self.settings.exclude, [f"{self.input.name}/"]):
            self._excluded += 1
            return None
        self._seen[path] += 1
        repeat = f":{self._seen[path]}" if self._seen[path] > 1 else ""
        return SourceDocument(f"{self.input.name}/{path}{repeat}", b"", path, self.input.repository)

    def add_license(self, path: str, data: bytes) -> None:
        self.licenses[parent(path)] = licenses.joined([self.licenses.get(parent(path)), licenses.of_text(data)])

    def finish(self) -> None:
        top = parent(min(self._seen, key=lambda path: path.count("/"), default=""))
        is_bare = top + "HEAD" in self._seen and top + "config" in self._seen and not self.input.as_in_0_1
        if is_bare or (self._bare and not self._has_other_files):
            raise DatakitError(f"{self.input.name}/{self._bare or top}: {walking.BARE_REPOSITORY}")
        if self._bare:
            note(f"{self.input.name}/{self._bare}: {walking.BARE_REPOSITORY}")
        if self._table and not self._has_other_files:
            raise DatakitError(
                f"{self.input.name}: holds data files such as {self._table}, and archives are read as source files. "
                "Unpack it, and name the folder."
            )
        if self._excluded:
            note(f"{self.input.name}: --exclude leaves out {counted(self._excluded, 'file')}.")
        if not self._seen:
            note(f"{self.input.name}: no matching file in this archive.")


def _path(name: str) -> str:
    return valid_name(re.sub(r"^(?:\.?/)+", "", name.replace("\\", "/")))


def scan(
    input: Input, settings: SourceSettings, byte_range: range
) -> Iterator[Extent | pa.RecordBatch | FolderLicenses]:
    if input.format == "tar":
        members = _Members(input, settings)
        yield members.licenses  # It fills as the archive is read.
        yield from batches.from_documents(_tar_documents(members))
        return
    archive, members, entries = _zip_listing(input, settings, os.getpid())
    members.finish()
    for info in archive.infolist():
        if licenses.is_license_file(info.filename.rpartition("/")[2]):
            data = _zip_member(archive, info, licenses.LARGEST_FILE)
            members.add_license(_zip_path(info), data if isinstance(data, bytes) else b"")
    yield members.licenses
    start = 0
    size = 0
    for stop, (_, info) in enumerate(entries, 1):
        size += min(info.file_size, settings.max_document_bytes)
        if size >= _EXTENT_BYTES or stop == len(entries):
            yield Extent(start, stop, stop - start, size)
            start = stop
            size = 0


def read(input: Input, extent: Extent, settings: SourceSettings) -> Iterator[pa.RecordBatch]:
    archive, members, entries = _zip_listing(input, settings, os.getpid())

    def document(listed: SourceDocument, info: zipfile.ZipInfo) -> SourceDocument:
        data = _zip_member(archive, info, batches.wanted_bytes(info.file_size, settings))
        if not isinstance(data, bytes):
            return batches.dropped(listed.source, listed.source, data)
        empty = SourceDocument(listed.source, b"", listed.path, input.repository)
        return batches.with_content(empty, data, info.file_size, members.selection, settings)

    return batches.from_documents(document(*entry) for entry in entries[extent.start : extent.stop])


def is_empty_zip(input: Input, settings: SourceSettings) -> bool:
    try:
        _, members, entries = _zip_listing(input, settings, os.getpid())
    except Damaged:
        return False
    members.finish()
    return not entries


@functools.lru_cache(maxsize=1)
def _zip_listing(
    input: Input, settings: SourceSettings, process: int
) -> tuple[zipfile.ZipFile, _Members, list[tuple[SourceDocument, zipfile.ZipInfo]]]:
    """Kept between tasks, as a large directory takes a while to read. Forked processes must not share the file."""
    with streams.noticing_damage(*_ZIP_DAMAGE):
        archive = zipfile.ZipFile(streams.open_stored(input))
    # After a damaged length, zipfile takes the entries that follow for a comment, and lists none of them.
    if any(b"PK\1\2" in info.comment for info in archive.infolist()):
        raise Damaged.because("its directory is broken")
    members = _Members(input, settings)
    entries = []
    for info in sorted(archive.infolist(), key=_zip_path):
        is_file = not info.filename.endswith(("/", "\\")) and not stat.S_ISLNK(info.external_attr >> 16)
        document = members.admit(_zip_path(info)) if is_file else None
        if document:
            entries.append((document, info))
    return archive, members, entries


def _zip_path(info: zipfile.ZipInfo) -> str:
    """Many programs store UTF-8 names without setting the flag that says so."""
    try:
        return _path(info.filename if info.flag_bits & _HAS_UTF_8_NAME else info.filename.encode("cp437").decode())
    except UnicodeError:
        return _path(info.filename)


def _zip_member(archive: zipfile.ZipFile, info: zipfile.ZipInfo, most: int) -> bytes | BadDocument | Damaged:
    if info.flag_bits & _IS_ENCRYPTED:
        return BadDocument("encrypted. Unpack the archive, and name the folder.")
    if info.header_offset < 0:
        return Damaged.because("its start is missing")
    try:
        with streams.noticing_damage(*_ZIP_DAMAGE), archive.open(info) as file:
            return file.read(most)
    except Damaged as damage:
        return damage


class _TarHeader(tarfile.TarInfo):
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


def _tar_documents(members: _Members) -> Iterator[SourceDocument]:
    place = members.input.name
    try:
        # Reading on past the zeros finds archives that were joined, and reaches the compression's checksum.
        with (
            streams.open_unpacked(members.input) as stream,
            streams.noticing_damage(tarfile.TarError),
            tarfile.open(fileobj=stream, mode="r|", tarinfo=_TarHeader, ignore_zeros=True, encoding="utf-8") as archive,
        ):
            for info in iter(archive.next, None):
                archive.members.clear()  # type: ignore[attr-defined]  # It would keep every header.
                place = f"{members.input.name}, in or after {info.name}"
                path = _path(info.name)
                document = members.admit(path) if info.isfile() or info.islnk() else None
                is_license = licenses.is_license_file(path.rpartition("/")[2])
                file = archive.extractfile(info) if info.isfile() and (document or is_license) else None
                data = file.read(batches.wanted_bytes(info.size, members.settings)) if file else b""
                if file and is_license:
                    members.add_license(path, data[: licenses.LARGEST_FILE])
                if document and file:
                    yield batches.with_content(document, data, info.size, members.selection, members.settings)
                elif document:
                    yield SourceDocument(
                        document.source, reason=batches.UNREADABLE, detail=f"A link to {info.linkname}."
                    )
    except Damaged as damage:
        yield batches.dropped(members.input.name, place, damage)
    else:
        members.finish()
