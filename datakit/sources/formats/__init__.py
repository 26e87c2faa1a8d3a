"""The formats of input files. To add one, write a module here with one function, and add a row to `_FORMATS`:

    def records(input: Input, settings: SourceSettings) -> Iterator[NumberedRecord]:
        with streams.open_text(input) as file:
            for line, text in enumerate(file, 1):
                yield line, line, {"text": text}

It yields each record's number, the line where it starts, and its columns as a dict. In place of the dict it may yield a
`BadDocument`, and it raises `Damaged` if the rest of the file is lost. One worker then reads each file from start to
end. So that several workers can share a file, a module may also have:

- `scan(input, settings, byte_range)`, which yields an `Extent` for each stretch that can be read alone, and batches of
  documents for the rest. An archive also yields the dict of its folders' licenses.
- `read(input, extent, settings)`, which yields the batches of an extent.
- `schema(input)`, if the file has one, which gives its columns and their types.
"""

import re
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

from datakit.errors import DatakitError
from datakit.sources.inputs import FILE, TEXT, Input

NumberedRecord = tuple[int, int, Any]


class SourceFormat(NamedTuple):
    name: str
    module: str  # It is imported only when a file of this format is read.
    extensions: str = ""
    signature: bytes | None = None  # A regular expression for the start of a file whose extension says nothing.
    is_table: bool = True  # Any other format with extensions is an archive of source files.
    by_lines: bool = False  # Its `scan` can take any byte range of a file. The others get the whole file.
    is_all_text: bool = False  # Its numbers are text, and an empty value is null.


_FORMATS = (
    SourceFormat("parquet", "parquet", ".parquet .parq .pq", rb"PAR1\x15"),
    SourceFormat("arrow", "arrow", ".arrow .arrows .feather .ipc", rb"ARROW1\0|\xff\xff\xff\xff..\0\0\x10\0\0\0"),
    SourceFormat("json", "json_records", ".json .jsonl .ndjson .jsonlines .ldjson", by_lines=True),
    SourceFormat("csv", "delimited", ".csv .tsv .tab .psv", is_all_text=True),
    SourceFormat("zip", "archives", ".zip .jar .whl", rb"PK\x03\x04", is_table=False),
    SourceFormat("tar", "archives", ".tar .tgz .tbz .tbz2 .txz .tzst", rb"(?=.*\0).{257}ustar", is_table=False),
    SourceFormat(TEXT, "text", is_table=False, by_lines=True),
)

WEB_ARCHIVE = "a WARC web archive, which datakit does not read. Extract its pages to JSON Lines, as with warcio."
_TO_PARQUET = "which datakit does not read. Convert it to Parquet or JSON Lines."
# Formats that would be misread or silently dropped: their extensions, their signature, and what to tell the user.
_REFUSED = (
    (".warc .wet .wat .wacz", rb"WARC/\d\.\d+\r?\n", WEB_ARCHIVE),
    (".avro", rb"Obj\x01", f"an Avro file, {_TO_PARQUET}"),
    (".orc", None, f"an ORC file, {_TO_PARQUET}"),
    (".lance", None, f"a Lance file, {_TO_PARQUET}"),
    (".tfrecord .tfrecords", None, f"a TFRecord file, {_TO_PARQUET}"),
    (".sqlite .sqlite3", rb"SQLite format 3\0", f"an SQLite database, {_TO_PARQUET}"),
    (".xlsx .xls .ods", None, "a spreadsheet, which datakit does not read. Save it as CSV."),
    (".7z .rar", None, "a 7z or RAR archive, which datakit does not read. Unpack it, and name the folder."),
    ("", rb"# v[23] git bundle\n", "a Git bundle, which datakit does not read. Clone it, and name the clone."),
)

FORMATS = {row.name: row for row in _FORMATS}
TABLES = frozenset(row.name for row in _FORMATS if row.is_table)
ARCHIVES = frozenset(row.name for row in _FORMATS if row.extensions and not row.is_table)
COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_BY_EXTENSION = {extension: row.name for row in _FORMATS for extension in row.extensions.split()}
DATA_EXTENSIONS = (*_BY_EXTENSION, *COMPRESSED)
REFUSED_EXTENSIONS = tuple(extension for extensions, _, _ in _REFUSED for extension in extensions.split())


def without_compression(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(COMPRESSED) else name


def format_of(name: str) -> str:
    name = without_compression(name).lower()
    return _BY_EXTENSION.get(name[name.rfind(".") :], FILE)


def format_by_signature(head: bytes) -> str | None:
    return next((row.name for row in _FORMATS if row.signature and re.match(row.signature, head, re.DOTALL)), None)


def refuse_unread_format(name: str, head: bytes = b"") -> None:
    plain = without_compression(name).lower()
    for extensions, signature, message in _REFUSED:
        if plain.endswith(tuple(extensions.split())) or (signature and re.match(signature, head)):
            raise DatakitError(f"{name}: {message}")


def reader_of(input: Input) -> ModuleType:
    return import_module(f"{__name__}.{FORMATS[input.format].module}")
