"""JSON Lines, read in place by byte range, and other JSON: an array, `{"data": [...]}`, or a series of objects."""

import functools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from datakit.documents import MALFORMED
from datakit.sources import batches, columns, streams, tables
from datakit.sources.batches import SourceDocument
from datakit.sources.columns import LABEL_NAMES, ColumnRoles
from datakit.sources.formats import NumberedRecord
from datakit.sources.inputs import BadDocument, Damaged, Extent, Input, note
from datakit.sources.settings import SourceSettings

_LARGEST_REPOSITORY = 2 << 30  # A record that holds a list of files may be so long.
_LARGE_RECORD = 8 << 20  # The files of a longer one are parsed one at a time.
_HAS_FILES = re.compile(rb'(?i)files"\s*:\s*\[\s*\{')

_PADDING = "\ufeff\x1a\x1e\x0c\xa0 \t\r\n"  # What joining files with `cat` leaves around a record.
_GAP = re.compile(rb"(?:[\s\x1a\x1e]|\xef\xbb\xbf)*+")
_SCALAR = rb'(?:"(?:[^"\\]++|\\.)*+"|[-+.\w]+)'
_PLAIN_MEMBER = rb"%s\s*:\s*%s\s*" % (_SCALAR, _SCALAR)
_WRAPPER = re.compile(
    rb'\s*\{\s*(?:%s,\s*)*"(data|records|rows|items|examples|instances|documents)"\s*:\s*(?=\[)' % _PLAIN_MEMBER
)
_IS_MARK = bytes(byte in b'"[]{},' for byte in range(256))
_DEPTH_STEP = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)

# Python refuses integers of thousands of digits, which must not matter in a column that is not read.
_LENIENT = json.JSONDecoder(strict=False, parse_int=lambda digits: int(digits) if len(digits) < 100 else float(digits))

# A record's number, the line where it starts, and its bytes: None if there are too many.
_Unparsed = Iterable[tuple[int, int, Any]]


def records(input: Input, settings: SourceSettings) -> Iterator[NumberedRecord]:
    return _parsed(input, _split(input, settings), settings, None)


def scan(input: Input, settings: SourceSettings, byte_range: range) -> Iterator[Extent | pa.RecordBatch]:
    roles = columns.of_input(input, settings)
    is_plain = streams.can_cut_at_lines(input) and _is_lines(streams.head(input), settings)
    if is_plain and not roles.files:
        yield from streams.line_extents(input, byte_range)
    elif is_plain and byte_range.start == 0:  # Only a scan from the start can spool a very long line.
        yield from streams.line_extents(input, range(input.size))
    elif byte_range.start == 0:
        yield from _batches(input, _split(input, settings), roles, settings)


def read(input: Input, extent: Extent, settings: SourceSettings) -> Iterator[pa.RecordBatch]:
    roles = _roles(input, settings)
    limit = _LARGEST_REPOSITORY if roles.files else settings.max_record_bytes
    return _batches(
        input, streams.lines(streams.extent_chunks(input, extent), extent.rows_before, limit), roles, settings
    )


@functools.lru_cache(maxsize=1)
def _roles(input: Input, settings: SourceSettings) -> ColumnRoles:
    return columns.of_input(input, settings)


def _batches(input: Input, found: _Unparsed, roles: ColumnRoles, settings: SourceSettings) -> Iterator[pa.RecordBatch]:
    is_plain_text = not (settings.chat or roles.files or input.tested or input.keeps_others)
    parsed = _parsed(input, found, settings, _text_parser(roles) if is_plain_text else None)
    return tables.from_records(input, parsed, roles, settings)


def _text_parser(roles: ColumnRoles) -> Callable[[bytes], Any] | None:
    """A strict parser for the usual record, which passes over the keys that are not needed."""
    fields: list[Any] = [("text", str), *((name, str | None, None) for name in LABEL_NAMES)]
    keys = {name: f"no {name}" for name in LABEL_NAMES} | roles.labels | {"text": roles.text}
    # A record that has one of these fails here, and is parsed whole.
    fields += [(name, None, None) for name in roles.late if name not in LABEL_NAMES]
    try:
        return msgspec.json.Decoder(msgspec.defstruct("Record", fields, rename=keys, gc=False)).decode
    except ValueError:  # A key has a quote or a backslash in it.
        return None


def _parsed(
    input: Input, found: _Unparsed, settings: SourceSettings, parse_text: Callable[[bytes], Any] | None
) -> Iterator[NumberedRecord]:
    limit = settings.max_document_bytes
    for number, line, data in found:
        if data is None:
            yield number, line, batches.too_large(settings)
            continue
        if parse_text and len(data) <= limit:
            try:
                row = parse_text(data)
            except (ValueError, RecursionError):
                pass
            else:
                content = row.text.encode()
                path = row.path or None
                document = SourceDocument(
                    number, content, path, row.repository or None, row.language or None, row.commit
                )
                document.license = row.license or None
                yield number, line, document
                continue
        try:
            for record in _parse(data, settings):
                yield number, line, record
        except BadDocument as bad:
            yield number, line, bad
        except RecursionError:
            yield number, line, BadDocument("the record is nested too deeply. Mend or remove it.")
        except json.JSONDecodeError as error:
            if re.search(rb"\}\s*,?\s*\{", data):
                note(f"{input.name}:{line}: other records may be lost with this broken one.")
            problem = f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})."
            yield number, line + error.lineno - 1, BadDocument(f"{problem} Mend or remove the record.")


def _parse(data: bytes, settings: SourceSettings) -> list[Any]:
    """The record, unless the line is blank. What msgspec refuses may have NaN, lone surrogates, raw tabs or padding."""
    try:
        if len(data) < _LARGE_RECORD or settings.chat:
            return [msgspec.json.decode(data)]
        members = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
        return [{key: _large_member(key, raw, settings) for key, raw in members.items()}]
    except (ValueError, RecursionError):
        text = streams.decode_record(data, settings.fallback_encoding, MALFORMED).strip(_PADDING)
        return [_LENIENT.decode(text)] if text else []


def _large_member(key: str, raw: msgspec.Raw, settings: SourceSettings) -> Any:
    is_files = key.lower().endswith("files") and memoryview(raw)[:1] == b"["
    return _FileList(raw, settings) if is_files else msgspec.json.decode(raw)


class _FileList(Sequence[Any]):
    """A JSON array whose items are parsed as they are taken, so that a repository is in memory only once."""

    def __init__(self, array: msgspec.Raw, settings: SourceSettings) -> None:
        self._items = msgspec.json.decode(array, type=list[msgspec.Raw])
        self._settings = settings

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: Any) -> Any:
        try:
            return _parse(bytes(self._items[index]), self._settings)[0]
        except BadDocument as bad:
            return bad


def _split(input: Input, settings: SourceSettings) -> _Unparsed:
    head = streams.head(input)
    has_files = _HAS_FILES.search(head) and not settings.chat
    limit = _LARGEST_REPOSITORY if has_files else settings.max_record_bytes
    if _is_lines(head, settings):
        return streams.lines(streams.chunks(input), 0, limit)
    # The brackets around a record: none, an array's, or also those of an object that holds the array.
    depth = 2 if _is_wrapped(head, settings) else int(head.lstrip().startswith(b"["))
    return _by_brackets(streams.chunks(input), depth, limit)


def _is_wrapped(head: bytes, settings: SourceSettings) -> bool:
    wrapper = _WRAPPER.match(head)
    return wrapper is not None and wrapper[1].decode() != settings.column


def _is_lines(head: bytes, settings: SourceSettings) -> bool:
    """Whether the file has a record on each line, which its name does not tell. The first two lines decide."""
    filled = (line.rstrip() for line in head.strip().split(b"\n") if line.strip())
    first = next(filled, b"")
    second = next(filled, b"")
    is_second_whole = second.startswith(b"{") and second.endswith(b"}")
    if first.startswith(b"["):
        # A broken first line may start like an array, and so does a chat that is a bare list of messages.
        if settings.chat and first.endswith(b"]") and second.startswith(b"["):
            return True
        return first.startswith(b"[[") or (is_second_whole and first != b"[" and not first.endswith(b","))
    if not first.startswith(b"{"):
        return True
    try:
        record = _LENIENT.decode(first.decode("latin-1").strip(_PADDING))
        return bool(second) or not _is_wrapped(head, settings) or columns.find(record, settings) is not None
    except RecursionError:
        return True
    except json.JSONDecodeError as error:
        if _is_wrapped(head, settings) or (error.msg == "Extra data" and error.doc.startswith("{", error.pos)):
            return False
    # The first record is broken, or longer than the head, or goes on over indented lines.
    goes_on = second.lstrip().startswith((b'"', b"}", b",")) or first.endswith(b"[")
    return is_second_whole or not goes_on


def _by_brackets(stream: Iterable[bytes], record_depth: int, limit: int) -> _Unparsed:
    """The values that lie within `record_depth` brackets. msgspec cannot stream, and ijson refuses NaN."""
    number = 0
    line = 1
    held = bytearray()
    lines_held = 0
    try:
        for piece, depth in _pieces(stream, record_depth):
            if not held:
                gap = _GAP.match(piece).end()  # type: ignore[union-attr]
                line += piece.count(b"\n", 0, gap)
                piece = piece[gap:]
            lines_held += piece.count(b"\n")
            if len(held) <= limit:
                held += piece
                if len(held) > limit:  # It is said at once, so that a look at the file need not pass over it.
                    number += 1
                    yield number, line, None
            if depth is None or not held:
                continue
            is_wrapper = (depth, record_depth) == (1, 2) and _is_wrapper_member(held, number)
            is_record = depth == record_depth and (len(held) > limit or _is_one_value(held))
            if not is_record and not is_wrapper:
                raise Damaged("the quotes or brackets here do not match, or the record is outside the array. Mend it.")
            if is_record and len(held) <= limit:
                number += 1
                yield number, line, held
            line += lines_held
            held = bytearray()
            lines_held = 0
    except Damaged as damage:
        damage.line = line
        raise


def _is_one_value(data: bytearray) -> bool:
    return data[:1] + data[-1:] in (b"{}", b"[]") or re.fullmatch(_SCALAR + rb"\s*", data) is not None


def _is_wrapper_member(data: bytearray, records_before: int) -> bool:
    is_array_key = not records_before and data.rstrip().endswith(b":")
    return is_array_key or re.fullmatch(_PLAIN_MEMBER, data) is not None


def _pieces(stream: Iterable[bytes], record_depth: int) -> Iterator[tuple[bytes, int | None]]:
    """The bytes between the commas and brackets that separate records.

    A piece that ends at one of those comes with the depth at which it lies. With None, the next piece continues it.
    """
    depth = 0
    quotes = 0
    escape = b""
    for chunk in stream:
        # With the escapes blanked out, a mark is inside a string if an odd number of quotes precedes it.
        plain = (escape + chunk).replace(b"\\\\", b"  ").replace(b'\\"', b"  ")[len(escape) :]
        escape = b"\\" if plain.endswith(b"\\") else b""
        if quotes % 2 and b'"' not in plain:
            yield chunk, None
            continue
        places = np.flatnonzero(np.frombuffer(plain.translate(_IS_MARK), bool))
        marks = np.frombuffer(plain, np.uint8).take(places)
        is_quote = marks == ord('"')
        is_structure = (np.logical_xor.accumulate(is_quote) == bool(quotes % 2)) & ~is_quote
        steps = _DEPTH_STEP.take(marks) * is_structure
        depths = depth + np.cumsum(steps, dtype=np.int32)
        cuts = is_structure & (depths <= record_depth)
        start = 0
        for place, step, after in zip(places[cuts].tolist(), steps[cuts].tolist(), depths[cuts].tolist(), strict=True):
            closes_record = step < 0 and after == record_depth
            yield (chunk[start : place + 1], after) if closes_record else (chunk[start:place], after - step)
            start = place + 1
        yield chunk[start:], None
        quotes += int(np.count_nonzero(is_quote))
        depth += int(steps.sum(dtype=np.int32))
    if depth or quotes % 2:
        raise Damaged("a quote or a bracket here is never closed. Mend the record, or fetch the file again.")
    yield b"", depth
