"""CSV and TSV files, spooled.

Records are matched by a regular expression. The table libraries cannot name a bad record's line and go on after it,
nor pass over a huge field without holding it.
"""

import csv
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa

from datakit.sources import batches, columns, records, streams, tables
from datakit.sources.batches import Row
from datakit.sources.columns import Columns, NoColumn
from datakit.sources.decoding import FALLBACK_HINT, decode_record
from datakit.sources.inputs import Input, Survey, without_compression
from datakit.sources.settings import SourceSettings

_TITLE_LINES = 20
_END = rb"(?:\r*\n|\r)"


class _Header(NamedTuple):
    names: list[str]
    chosen: Columns
    separator: str
    padded: bool  # A space follows each separator.
    text: bytes  # The header's own line,
    size: int  # and the bytes up to the end of it.


def check(input: Input, settings: SourceSettings) -> None:
    _header(input, streams.take(streams.text_chunks(input), streams.HEAD)[0], settings)


def scan(survey: Survey, settings: SourceSettings) -> Iterator[pa.RecordBatch]:
    return tables.from_rows(survey.input, _rows(survey.input, settings), settings)


def _cells(line: str, separator: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
    except csv.Error:
        return []


def _header(input: Input, head: bytes, settings: SourceSettings) -> _Header | None:
    """The header, which a title may precede, and so the separator. None for a file with nothing in it."""
    raw = head.splitlines(keepends=True)[:_TITLE_LINES]
    lines = []
    for line in raw:
        try:
            lines.append(decode_record(line, settings.fallback_encoding).rstrip("\r\n"))
        except UnicodeError:
            lines.append(line.decode(errors="replace").rstrip("\r\n"))
        if line.count(b'"') % 2 and len(lines) > 1:
            break  # A text of several lines starts here, and none of them is the header.
    if not head.strip():
        return None
    separators = "\t,;|" if without_compression(input.name).lower().endswith((".tsv", ".tab")) else ",;\t|"
    if declared := re.fullmatch(r'"?sep=([^\w\s"]|\t)"?', lines[0], re.IGNORECASE):
        separators, lines[0] = declared[1], ""
    found = []
    for (i, line), separator in itertools.product(enumerate(lines), separators):
        names = _cells(line, separator)
        chosen = columns.find(names, settings)
        if chosen and (len(chosen.names) > 1 or _is_title(lines[:i], names, separator)):
            while not names[-1]:
                names.pop()
            size = sum(map(len, raw[: i + 1]))
            found.append(_Header(names, chosen, separator, f"{separator} " in line, raw[i].rstrip(b"\r\n"), size))
    if not found:
        widest = max((_cells(line, separator) for line in lines for separator in separators), key=len)
        first = max((_cells(next(filter(str.strip, lines), ""), separator) for separator in separators), key=len)
        raise NoColumn(f"{input.name}: {columns.missing(first if len(first) > 1 else widest, settings)}")
    # A title may itself read "Code". Only a wider line of several known names outranks what comes first.
    wider = (header for header in found if len(header.chosen.names) > 1 or header.size == found[0].size)
    header = max(wider, key=lambda header: (len(header.names) > 1, -header.size))
    if header.names.count(header.chosen.text) > 1:
        raise NoColumn(f'{input.name}: several columns are named "{header.chosen.text}". Rename all but one.')
    return header


def _is_title(above: list[str], names: list[str], separator: str) -> bool:
    """Whether the lines above can be a title. If one is as wide, it is the header, and "text" here is a value."""
    filled = [sum(map(bool, _cells(line, separator))) for line in above]
    width = sum(map(bool, names))
    if width == 1:
        return not any(re.search("[,;\t|]", line.rstrip(",;\t|")) for line in above) and (
            not any(filled) or not filled[-1] or len(filled) == 1
        )
    return width not in filled or not filled[-1]


class _Grammar:
    def __init__(self, header: _Header) -> None:
        separator = re.escape(header.separator.encode())
        # A lone column has nothing to separate, and people leave its commas unquoted.
        plain = rb"[^\r\n]*+" if len(header.names) == 1 else rb"[^%s\r\n]*+" % separator
        comma = separator + (b" *+" if header.padded else b"")
        quoted = rb'(?>(?:"[^"]*+")+)(?!")'
        field = rb'(?:%s|(?!")%s)' % (quoted, plain)
        loose = rb'(?:%s|(?!"))%s' % (quoted, plain)
        if header.separator == "\t":  # Much TSV has no quoting, and a text may start with a quotation.
            field = rb'(?:%s(?![^\t\r\n])|(?:"[^"\t\r\n]*+"(?!")|(?!"))%s)' % (quoted, plain)
        self.wanted = [name for name in dict.fromkeys(header.names) if name in header.chosen]
        places = {header.names.index(name) for name in self.wanted}
        fields = [b"(%s)" % field if i in places else field for i in range(len(header.names))]
        self.record = re.compile(comma.join(fields) + rb"(?:%s)*" % comma + _END).match
        self.any_record = re.compile(rb"(?>(?:%s%s)*)%s%s" % (loose, comma, loose, _END)).match
        self.blank = re.compile(rb"(?:%s|[ \x1a]|\xef\xbb\xbf)*%s" % (separator, _END)).match
        self._whole_fields = re.compile(rb"(?:%s%s)*" % (loose, comma)).match
        self._quoted = re.compile(quoted).match

    def shortened(self, unfinished: bytes) -> bytes:
        """A few bytes that any further input ends just as it would end this start of a record."""
        match = self._whole_fields(unfinished)
        field = unfinished[match.end() if match else 0 :]
        if not field.startswith(b'"'):
            return field[:1]
        closed = self._quoted(field)
        return b'""' + field[closed.end() :][:1] if closed else b'"'


def _rows(input: Input, settings: SourceSettings) -> Iterator[Row]:
    buffer, stream = streams.take(streams.text_chunks(input), streams.HEAD)
    header = _header(input, buffer, settings)
    if header is None:
        next(stream, None)  # Raises the damage, if that is why nothing came.
        return
    grammar = _Grammar(header)
    newline = b"\r" if buffer[header.size - 1 : header.size] == b"\r" else b"\n"
    position, line, number = header.size, buffer.count(newline, 0, header.size) + 1, 0
    first_line, is_huge, has_ended = line, False, False
    try:
        while True:
            fields = None if is_huge else grammar.record(buffer, position)
            if match := fields or grammar.any_record(buffer, position):
                is_repeat = (
                    len(header.names) > 1
                    and buffer.startswith(header.text, position)
                    and match[0].rstrip(b"\r\n") == header.text
                )
                if is_huge or not (is_repeat or grammar.blank(buffer, position)):
                    number += 1
                    where = f"{input.name}:{line}"
                    if is_huge or match.end() - position > settings.max_record_bytes:
                        yield records.too_large(number, settings)
                    elif fields:
                        yield _row(
                            dict(zip(grammar.wanted, fields.groups(), strict=True)), number, where, header, settings
                        )
                    else:
                        yield batches.malformed(number, where, _misfit(header))
                first_line = line = line + buffer.count(newline, position, match.end())
                position, is_huge = match.end(), False
                continue
            buffer, position = buffer[position:], 0
            if has_ended:
                if buffer:
                    raise streams.Damaged(
                        "a quote opens here and never closes. Mend the record, or fetch the file again."
                    )
                return
            if len(buffer) > settings.max_record_bytes:
                line += buffer.count(newline)
                buffer, is_huge = grammar.shortened(buffer), True
            # Reading as much again as is held keeps the matching of a long record linear.
            more, stream = streams.take(
                stream, max(streams.HEAD, min(len(buffer), settings.max_record_bytes - len(buffer)))
            )
            has_ended = not more and next(stream, None) is None
            buffer += b"\n" if has_ended else more
    except streams.Damaged as damage:
        yield batches.malformed(number + 1, f"{input.name}:{first_line}", damage)


def _misfit(header: _Header) -> str:
    return (
        f"the record does not have the header's {len(header.names)} fields, or text follows a closing quote. "
        f"Put quotes around a text that holds {header.separator!r} or a line break, and double its own quotes."
    )


def _row(fields: dict[str, bytes], number: int, where: str, header: _Header, settings: SourceSettings) -> Row:
    record = {}
    for name, field in fields.items():
        if field[:1] == b'"' and b'"' not in field[1:-1].replace(b'""', b"") and field.endswith(b'"'):
            field = field[1:-1].replace(b'""', b'"')
        try:
            record[name] = decode_record(field, settings.fallback_encoding)
        except UnicodeError:
            return batches.malformed(number, where, f"the record is not UTF-8. {FALLBACK_HINT}")
    return records.to_row(record, number, where, header.chosen, settings)
