"""Finding the extents of tables and archives.

A scan notes the extents of a file that can be entered in the middle. It decodes any other file into a *spool*: a
scratch file of compressed batches, each of which can be read alone.
"""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import IO, Any

import msgspec
import pyarrow as pa
from msgspec.structs import replace

from datakit import documents, storage
from datakit.errors import DatakitError
from datakit.runtime.run import DataRun
from datakit.runtime.tasks import Task
from datakit.sources import batches, columns, side_columns
from datakit.sources.formats import FORMATS, reader_of
from datakit.sources.inputs import FILE, Damaged, Extent, Input, check_unchanged, collecting_notes, note, watching
from datakit.sources.settings import SourceSettings

_SCAN_BYTES = 16 << 20  # Smaller inputs share a scan,
_SCAN_INPUTS = 256  # up to this many.
_RANGE_BYTES = 512 << 20  # The lines of a larger file are counted by several scans.

_Ranges = list[tuple[Input, range]]  # Inputs, each with the bytes to look through.


class RangeScan(msgspec.Struct):
    extents: list[Extent] = []
    rows: int = 0  # How many lines start in the range, in a file that is cut at lines.
    folder_licenses: dict[str, str | None] | None = None


class TaskScan(msgspec.Struct):
    ranges: list[RangeScan]  # With --limit, only for those that were reached.
    notes: list[str]
    side_types: bytes  # A serialized schema.


def scan_all(
    run: DataRun, name: str, inputs: Sequence[Input], settings: SourceSettings
) -> tuple[dict[str, list[Extent]], pa.Schema]:
    """The extents of each input by its name, and the types of the tables' side columns.

    With --limit, one task spools the first documents, and the inputs after those are left out.
    """
    scanned_inputs = [input for input in inputs if input.format != FILE]
    found: dict[str, list[Extent]] = {} if scanned_inputs and settings.limit else {input.name: [] for input in inputs}
    planned = _plan(scanned_inputs)
    # An extent with more text is spooled. A large corpus keeps all cores busy even with large ones.
    largest = min(max(sum(input.size for input in scanned_inputs) // 32, 32 << 20), 512 << 20)
    if scanned_inputs and settings.limit:
        planned = [[(input, range(input.size)) for input in inputs]]
        largest = -1
    spools = [run.scratch(f"spool{name}", f"{number}.arrows") for number in range(len(planned))]
    tasks = [
        Task(scan, (ranges, settings, largest, spool), 1 if settings.limit else sum(len(part) for _, part in ranges))
        for ranges, spool in zip(planned, spools, strict=True)
    ]
    scans = run.stage(f"scan{name}", tasks, cheap_to_redo=True)
    lines_before = 0
    for ranges, spool, scanned in zip(planned, spools, scans, strict=True):
        for (input, byte_range), own in zip(ranges, scanned.ranges, strict=False):
            lines_before = lines_before if byte_range.start else 0
            input.folder_licenses = own.folder_licenses
            for extent in own.extents:  # The spool is named anew, since the run's folder may have been moved.
                moved = replace(extent, rows_before=lines_before + extent.rows_before, spool=extent.spool and spool)
                found.setdefault(input.name, []).append(moved)
            found.setdefault(input.name, [])
            lines_before += own.rows
        for message in scanned.notes:
            note(message)
    types = [pa.ipc.read_schema(pa.py_buffer(scanned.side_types)) for scanned in scans]
    return found, side_columns.unify([*types, side_columns.partition_types(scanned_inputs)])


def _plan(inputs: Sequence[Input]) -> list[_Ranges]:
    planned: list[_Ranges] = []
    size = 0
    for input in inputs:
        step = _RANGE_BYTES if FORMATS[input.format].by_lines and not input.compressed else input.size + 1
        for start in range(0, max(input.size, 1), step):
            byte_range = range(start, min(start + step, input.size))
            if not planned or size + len(byte_range) > _SCAN_BYTES or len(planned[-1]) == _SCAN_INPUTS:
                planned.append([])
                size = 0
            planned[-1].append((input, byte_range))
            size += len(byte_range)
    return planned


def scan(ranges: _Ranges, settings: SourceSettings, largest: int, spool: str) -> TaskScan:
    with contextlib.ExitStack() as stack, collecting_notes() as noted:
        scanner = _Scanner(settings, largest, spool, stack)
        found = [scanner.scan(input, byte_range) for input, byte_range in ranges if scanner.documents_left]
    return TaskScan(found, noted, scanner.side_types.serialize().to_pybytes())


class _Scanner:
    def __init__(self, settings: SourceSettings, largest: int, spool: str, stack: contextlib.ExitStack) -> None:
        self.documents_left = settings.limit or sys.maxsize
        self.side_types = pa.schema([])
        self._settings = settings
        self._largest = largest
        self._spool = spool
        self._stack = stack
        self._file: IO[bytes] | None = None
        self._position = 0

    def scan(self, input: Input, byte_range: range) -> RangeScan:
        result = RangeScan()
        if input.format == FILE:
            self.documents_left -= 1
            return result
        with watching(input):
            for found in self._extents_and_batches(input, byte_range, result):
                if isinstance(found, pa.RecordBatch):
                    found = self._spooled(input, found[: self.documents_left])
                elif input.tested or input.keeps_others:
                    self._add_types_in_place(input, found)
                result.extents.append(found)
                if not self.documents_left:
                    break
        return result

    def _extents_and_batches(self, input: Input, byte_range: range, result: RangeScan) -> Iterator[Any]:
        reader = reader_of(input)
        try:
            if not hasattr(reader, "scan"):
                from datakit.sources import tables  # It imports pyarrow.compute, which a folder does not need.

                roles = columns.of_input(input, self._settings)
                yield from tables.from_records(input, reader.records(input, self._settings), roles, self._settings)
                return
            for found in reader.scan(input, self._settings, byte_range):
                if isinstance(found, dict):
                    result.folder_licenses = found
                    continue
                is_extent = isinstance(found, Extent)
                result.rows += found.rows if is_extent else 0
                # A later range does not know the numbers of its lines yet.
                if is_extent and found.size > self._largest and byte_range.start == 0:
                    yield from reader.read(input, found, self._settings)
                else:
                    yield found
        except Damaged as damage:
            yield from batches.from_documents([batches.dropped(input.name, input.name, damage)])

    def _add_types_in_place(self, input: Input, extent: Extent) -> None:
        reader = reader_of(input)
        if not hasattr(reader, "schema"):
            for batch in reader.read(input, extent, self._settings):
                self._add_types(side_columns.side_types(batch, FORMATS[input.format].is_all_text))
        elif extent.rows_before == 0:
            schema = reader.schema(input)
            roles = columns.of_schema(input, schema, self._settings)
            flat = columns.flat_schema(schema, roles)
            self._add_types(pa.schema({key: flat.field(name).type for key, name in roles.side.items()}))

    def _add_types(self, types: pa.Schema) -> None:
        self.side_types = side_columns.unify([self.side_types, types])

    def _spooled(self, input: Input, batch: pa.RecordBatch) -> Extent:
        self.documents_left -= len(batch)
        self._add_types(side_columns.side_types(batch, FORMATS[input.format].is_all_text))
        sink = pa.BufferOutputStream()
        options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
        with pa.ipc.new_stream(sink, batch.schema, options=options) as writer:
            writer.write_batch(batch)
        self._file = self._file or self._stack.enter_context(storage.create(self._spool))
        start = self._position
        self._position += self._file.write(sink.getvalue())
        return Extent(start, self._position, len(batch), batch["content"].nbytes, spool=self._spool)


def read_extent(input: Input, extent: Extent, settings: SourceSettings) -> Iterator[pa.RecordBatch]:
    """An input that changed stops the run, and does so before a record that the change broke can."""
    if extent.spool:
        data = pa.BufferReader(storage.read_range(extent.spool, extent.start, extent.stop))
        while data.tell() < data.size():
            yield from pa.ipc.open_stream(data, options=pa.ipc.IpcReadOptions(use_threads=False))
        return
    try:
        with watching(input):
            for batch in reader_of(input).read(input, extent, settings):
                if documents.first_malformed(batch):
                    check_unchanged(input)
                yield batch
    except Damaged as damage:  # Its scan found it whole.
        raise DatakitError(f"{input.name}: {damage}") from None
