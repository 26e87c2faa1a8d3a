"""CSV and TSV files, spooled.

Records are matched by a regular expression. The table libraries cannot name a bad record's line and go on after it,
nor pass over a huge field without holding it.
"""

import re
from collections.abc import Iterator

import pyarrow as pa

from datakit.sources import batches, records, streams, tables
from datakit.sources.batches import Row
from datakit.sources.decoding import FALLBACK_HINT, decode_record
from datakit.sources.headers import Header, find_header
from datakit.sources.inputs import Input, Survey
from datakit.sources.settings import SourceSettings

_QUOTED = rb'(?>(?:"[^"]*+")+)(?!")'
_END = rb"(?:\r*\n|\r)"


def check(input: Input, settings: SourceSettings) -> None:
    find_header(input, streams.take(streams.text_chunks(input), streams.HEAD)[0], settings)


def scan(survey: Survey, settings: SourceSettings) -> Iterator[pa.RecordBatch]:
    return tables.from_rows(survey.input, _rows(survey.input, settings), settings)


class _Grammar:
    def __init__(self, header: Header) -> None:
        separator = re.escape(header.separator.encode())
        # A lone column has nothing to separate, and people leave its commas unquoted.
        plain = rb"[^\r\n]*+" if len(header.names) == 1 else rb"[^%s\r\n]*+" % separator
        comma = separator + (b" *+" if header.padded else b"")
        field = rb'(?:%s|(?!")%s)' % (_QUOTED, plain)
        loose = rb'(?:%s|(?!"))%s' % (_QUOTED, plain)
        if header.separator == "\t":  # Much TSV has no quoting, and a text may start with a quotation.
            field = rb'(?:%s(?![^\t\r\n])|(?:"[^"\t\r\n]*+"(?!")|(?!"))%s)' % (_QUOTED, plain)
        self.wanted = [name for name in dict.fromkeys(header.names) if name in header.chosen]
        places = {header.names.index(name) for name in self.wanted}
        fields = [b"(%s)" % field if i in places else field for i in range(len(header.names))]
        self.record = re.compile(comma.join(fields) + rb"(?:%s)*" % comma + _END).match
        self.any_record = re.compile(rb"(?>(?:%s%s)*)%s%s" % (loose, comma, loose, _END)).match
        # A blank line, or the header again, as in files that were joined.
        again = re.escape(header.text) if len(header.names) > 1 else b""
        self.filler = re.compile(rb"(?:\xef\xbb\xbf)?(?:%s|[%s \x1a]*)%s" % (again, separator, _END)).match
        self._whole_fields = re.compile(rb"(?:%s%s)*" % (loose, comma)).match
        self._quoted = re.compile(_QUOTED).match

    def shortened(self, unfinished: bytes) -> bytes:
        """A few bytes that any further input ends just as it would end this start of a record."""
        match = self._whole_fields(unfinished)
        field = unfinished[match.end() if match else 0 :]
        if not field.startswith(b'"'):
            return field[:1]
        closed = self._quoted(field)
        return b'""' + field[closed.end() :][:1] if closed else b'"'


def _records(
    buffer: bytes, stream: Iterator[bytes], header: Header, grammar: _Grammar, limit: int
) -> Iterator[tuple[int, re.Match[bytes] | None]]:
    """Each record's first line and its match, or None if it is over the limit. One that fits the header has groups."""
    newline = b"\r" if buffer[header.size - 1 : header.size] == b"\r" else b"\n"
    position, line = header.size, buffer.count(newline, 0, header.size) + 1
    first_line, is_huge, has_ended = line, False, False
    try:
        while True:
            if match := grammar.record(buffer, position) or grammar.any_record(buffer, position):
                if is_huge or match.end() - position > limit:
                    yield first_line, None
                elif not grammar.filler(buffer, position):
                    yield first_line, match
                first_line = line = line + buffer.count(newline, position, match.end())
                position, is_huge = match.end(), False
                continue
            buffer, position = buffer[position:], 0
            if has_ended:
                break
            if len(buffer) > limit:
                line += buffer.count(newline)
                buffer, is_huge = grammar.shortened(buffer), True
            # Reading as much again as is held keeps the matching of a long record linear.
            more, stream = streams.take(stream, max(streams.HEAD, min(len(buffer), limit - len(buffer))))
            has_ended = not more and next(stream, None) is None
            buffer += b"\n" if has_ended else more
        if buffer:
            raise streams.Damaged("a quote opens here and never closes. Mend the record, or fetch the file again.")
    except streams.Damaged as damage:
        damage.line = first_line
        raise


def _rows(input: Input, settings: SourceSettings) -> Iterator[Row]:
    head, stream = streams.take(streams.text_chunks(input), streams.HEAD)
    header = find_header(input, head, settings)
    if header is None:
        next(stream, None)  # Raises the damage, if that is why nothing came.
        return
    grammar, number = _Grammar(header), 0
    try:
        for number, (line, match) in enumerate(_records(head, stream, header, grammar, settings.max_record_bytes), 1):
            where = f"{input.name}:{line}"
            if match is None:
                yield records.too_large(number, settings)
            elif fields := match.groups():
                yield _row(dict(zip(grammar.wanted, fields, strict=True)), number, where, header, settings)
            else:
                yield batches.malformed(number, where, _misfit(header))
    except streams.Damaged as damage:
        yield batches.malformed(number + 1, f"{input.name}:{damage.line}", damage)


def _misfit(header: Header) -> str:
    return (
        f"the record does not have the header's {len(header.names)} fields, or text follows a closing quote. "
        f"Put quotes around a text that holds {header.separator!r} or a line break, and double its own quotes."
    )


def _row(fields: dict[str, bytes], number: int, where: str, header: Header, settings: SourceSettings) -> Row:
    record = {}
    for name, field in fields.items():
        if field[:1] == b'"' and (header.separator != "\t" or re.fullmatch(_QUOTED, field)):
            field = field[1:-1].replace(b'""', b'"')
        try:
            record[name] = decode_record(field, settings.fallback_encoding)
        except UnicodeError:
            return batches.malformed(number, where, f"the record is not UTF-8. {FALLBACK_HINT}")
    return records.to_row(record, number, where, header.chosen, settings)
