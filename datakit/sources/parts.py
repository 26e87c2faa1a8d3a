"""Inputs cut into parts that any worker can read alone.

`scans` says what must be looked at first, `run_scan` looks, `parts` cuts, and `read` reads. A scan notes the extents
of a file that can be entered in the middle, and decodes any other into a spool file that can.
"""

import contextlib
import itertools
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from datakit import storage
from datakit.documents import SCHEMA
from datakit.errors import DatakitError
from datakit.sources import batches, files, streams
from datakit.sources.discovery import discover
from datakit.sources.inputs import FILE, TEXT, Extent, Input, Survey, gc_paused, reader_of
from datakit.sources.settings import SourceSettings

_SCAN_BYTES = 16 << 20  # Smaller inputs share a scan,
_SCAN_INPUTS = 256  # up to this many.
_RANGE_BYTES = 512 << 20  # The lines of a larger file are counted by several scans.
_REREAD_BYTES = 32 << 20  # Parts that share an extent each decode it. This bounds the sum.


@dataclass(frozen=True)
class Scan:
    size: int
    surveys: tuple[Survey, ...]


class _Span(NamedTuple):
    """Consecutive extents of one input, or of its spool, and of their documents those from `skip` to `end`."""

    input: Input
    spool: str | None
    start: int
    stop: int
    before: int  # The rows or lines of the input that precede `start`.
    skip: int = 0
    end: int | None = None


@dataclass(frozen=True)
class Part:
    split: str
    size: int
    items: tuple[_Span | files.File, ...]


def scans(inputs: Sequence[Input], settings: SourceSettings) -> list[Scan]:
    scanned = [input for input in inputs if input.format != FILE]
    # A large corpus keeps all cores busy even with large row groups, and spooling it would take much disk.
    largest_extent = min(max(sum(input.size for input in scanned) // 32, 32 << 20), 512 << 20)
    groups: list[list[Survey]] = []
    size = _SCAN_BYTES
    for input in scanned:
        step = _RANGE_BYTES if input.format in ("json", TEXT) and not input.compressed else input.size + 1
        for start in range(0, max(input.size, 1), step):
            survey = Survey(input, start, min(start + step, input.size), largest_extent)
            if size + survey.stop - start > _SCAN_BYTES or not groups or len(groups[-1]) == _SCAN_INPUTS:
                groups.append([])
                size = 0
            groups[-1].append(survey)
            size += survey.stop - start
    return [Scan(sum(survey.stop - survey.start for survey in group), tuple(group)) for group in groups]


def run_scan(scan: Scan, settings: SourceSettings, scratch: str) -> Any:
    """For each survey its extents, each followed by whether it lies in the spool; and where the spool is."""
    spool = storage.join(scratch if storage.is_url(scratch) else os.path.abspath(scratch), "spool.arrow")
    extents: list[list[list[int]]] = []
    count = 0
    with contextlib.ExitStack() as stack:
        for survey in scan.surveys:
            extents.append([])
            for found in _survey(survey, settings):
                if isinstance(found, Extent):
                    extents[-1].append([*found, False])
                    continue
                if count == 0:
                    options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
                    file = stack.enter_context(storage.create(spool))
                    writer = stack.enter_context(pa.ipc.new_file(file, SCHEMA, options=options))
                writer.write_batch(found)
                extents[-1].append([count, count + 1, len(found), found["content"].nbytes, True])
                count += 1
    return {"spool": spool if count else None, "extents": extents}


def _survey(survey: Survey, settings: SourceSettings) -> Iterator[Extent | pa.RecordBatch]:
    try:
        yield from reader_of(survey.input).scan(survey, settings)
    except streams.Damaged as damage:
        yield from batches.from_rows([batches.malformed(survey.input.name, survey.input.name, damage)])


@gc_paused()
def parts(
    inputs: Sequence[Input], scans: Sequence[Scan], results: Sequence[Any], settings: SourceSettings, target_bytes: int
) -> list[Part]:
    found: dict[str, list[tuple[Extent, str | None]]] = {}
    for scan, result in zip(scans, results, strict=True):
        for survey, extents in zip(scan.surveys, result["extents"], strict=True):
            placed = [(Extent(*extent), result["spool"] if spooled else None) for *extent, spooled in extents]
            found.setdefault(survey.input.name, []).extend(placed)
    done: list[Part] = []
    items: list[Any] = []
    split, total = "", 0
    for input in inputs:
        sized: Iterable[tuple[Any, int]]
        if input.format == FILE:
            file = (input.name, input.location, input.size, input.path, input.repository, input.compressed)
            sized = ((file, input.size if input.size <= settings.max_document_bytes else 0),)
        else:
            sized = _spans(input, found[input.name], target_bytes)
        for item, size in sized:
            if items and (total + size > target_bytes or input.split != split):
                done.append(Part(split, total, tuple(items)))
                items, total = [], 0
            if items and type(item) is _Span and _follows(items[-1], item):
                item = items.pop()._replace(stop=item.stop)
            items.append(item)
            split, total = input.split, total + size
    return [*done, Part(split, total, tuple(items))] if items else done


def _spans(input: Input, extents: list[tuple[Extent, str | None]], target_bytes: int) -> Iterator[tuple[_Span, int]]:
    before = 0
    for extent, spool in extents:
        span = _Span(input, spool, extent.start, extent.stop, before)
        before += extent.rows
        count = 1
        if extent.size > 2 * target_bytes:
            count = max(min(-(-extent.size // target_bytes), extent.rows, _REREAD_BYTES // extent.size), 1)
        for i in range(count):
            end = extent.rows * (i + 1) // count if i + 1 < count else None
            yield span._replace(skip=extent.rows * i // count, end=end), extent.size // count


def _follows(last: Any, span: _Span) -> bool:
    return (
        type(last) is _Span
        and last.input is span.input
        and (last.spool, last.stop, last.skip, last.end) == (span.spool, span.start, 0, None)
        and span.end is None
    )


def read(part: Part, settings: SourceSettings) -> Iterator[pa.RecordBatch]:
    items: Any
    for kind, items in itertools.groupby(part.items, type):
        if kind is _Span:
            for span in items:
                try:
                    yield from _read_span(span, settings)
                except streams.Damaged as damage:  # Its scan found it whole.
                    raise DatakitError(f"{span.input.name}: changed during the run, and {damage}") from None
        else:
            yield from files.read(items, settings)


def _read_span(span: _Span, settings: SourceSettings) -> Iterator[pa.RecordBatch]:
    if span.spool is None:
        stream = reader_of(span.input).read(span.input, span.start, span.stop, span.before, settings)
    else:
        stream = _read_spool(span.spool, span.start, span.stop)
    seen = 0
    for batch in stream:
        wanted = batch[max(span.skip - seen, 0) : None if span.end is None else span.end - seen]
        if len(wanted):
            yield wanted
        seen += len(batch)
        if span.end is not None and seen >= span.end:
            return


def _read_spool(spool: str, start: int, stop: int) -> Iterator[pa.RecordBatch]:
    with storage.open_read(spool) as file:
        reader = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(use_threads=False))
        yield from map(reader.get_batch, range(start, stop))


def iter_documents(sources: Sequence[str], settings: SourceSettings, out: str = "") -> Iterator[pa.RecordBatch]:
    """Every document of the sources in order, read by this process, with one scan's spool on disk at a time."""
    inputs = discover(sources, settings, out)
    with tempfile.TemporaryDirectory(prefix="datakit-") as scratch:
        for _, run in itertools.groupby(inputs, lambda input: input.format == FILE or input.name):
            group = list(run)
            needed = scans(group, settings)
            results = [run_scan(scan, settings, storage.join(scratch, str(i))) for i, scan in enumerate(needed)]
            for part in parts(group, needed, results, settings, 128 << 20):
                yield from read(part, settings)
