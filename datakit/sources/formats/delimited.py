"""CSV and TSV files. `csv.reader` splits them: unlike `pyarrow.csv`, it notices a quote that is never closed.

The header is the line that names a text column, which also tells the separator. `csv.Sniffer` goes by the cells alone,
and takes the commas, semicolons and spaces of source code for separators.
"""

import csv
import functools
import io
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from datakit.documents import MALFORMED
from datakit.sources import batches, columns, streams
from datakit.sources.formats import NumberedRecord, without_compression
from datakit.sources.inputs import BadDocument, Input, note
from datakit.sources.settings import SourceSettings

_TITLE_LINES = 20
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\uffff"  # A lone column has nothing to separate, and people leave its commas unquoted.
_QUOTING_HINT = "If the file's quotes are only text, add --quoting none."


class _CsvHeader(NamedTuple):
    names: list[str]
    separator: str
    text: str
    line: int  # Counted from 1.


def records(input: Input, settings: SourceSettings) -> Iterator[NumberedRecord]:
    header = _find_header(input, settings)
    places = {name: header.names.index(name) for name in header.names}
    roles = columns.find(header.names, settings)
    if roles:
        columns.check_unique(input, roles, header.names)
    # Bad bytes do not matter in a column that is not read.
    needed = (
        {*roles.names, *columns.side_names(input, roles, settings, header.names).values()} if roles else set(places)
    )
    with streams.open_text(input) as file:
        for number, (line, cells) in enumerate(_rows(input, file, header, settings), 1):
            try:
                if isinstance(cells, BadDocument):
                    raise cells
                record = {name: cells[place] for name, place in places.items()}
                for name in needed:
                    if not record[name].isascii():
                        data = record[name].encode(errors=str(file.errors))
                        record[name] = streams.decode_record(data, settings.fallback_encoding, MALFORMED)
                yield number, line, record
            except BadDocument as bad:
                yield number, line, bad


def _rows(
    input: Input, file: io.TextIOWrapper, header: _CsvHeader, settings: SourceSettings
) -> Iterator[tuple[int, list[str] | BadDocument]]:
    """The cells of each record that is not blank or the header again, with its first line."""
    csv.field_size_limit(sys.maxsize)
    dialect: dict[str, Any] = {
        "delimiter": header.separator if header.separator in header.text else _NO_SEPARATOR,
        "skipinitialspace": f"{header.separator} " in header.text,
        "strict": True,
        "quoting": csv.QUOTE_NONE if settings.quoting == "none" else csv.QUOTE_MINIMAL,
    }
    for _ in range(header.line):
        file.readline()
    line = header.line + 1
    held: list[str] = []  # The lines of the current record.
    reader = csv.reader(_lines(file, held, settings), **dialect)
    while True:
        line += len(held)
        held.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cells = []
            if "end of data" in str(error):
                note(f"{input.name}:{line}: a quote here is never closed. The rest of the file is lost with it.")
                yield line, BadDocument(f"a quote opens here and never closes. Mend the record. {_QUOTING_HINT}")
                return
        except BadDocument as too_large:
            reader = csv.reader(_lines(file, held, settings), **dialect)
            yield line, too_large
            continue
        first = held[0].lstrip("\ufeff").rstrip("\r\n")
        if not first.strip(header.separator + " \x1a") or (len(header.names) > 1 and first == header.text):
            continue
        if not cells and header.separator == "\t" and len(held) == 1:  # Much TSV has no quoting: "Hi," she said.
            cells = first.split(dialect["delimiter"])
        problem = _problem(cells, held, header, settings)
        if problem and len(held) > 1:
            note(f"{input.name}:{line}: the lines up to {line + len(held) - 1} are lost with this broken record.")
        yield line, BadDocument(problem) if problem else cells


def _lines(file: io.TextIOWrapper, held: list[str], settings: SourceSettings) -> Iterator[str]:
    """The file's lines, each added to `held`. It passes over a record that is too large, and raises BadDocument."""
    limit = settings.max_record_bytes
    size = 0
    for text in iter(functools.partial(file.readline, limit), ""):
        size = size + len(text) if held else len(text)
        held.append(text)
        if size < limit:
            yield text
            continue
        quote = _NO_SEPARATOR if settings.quoting == "none" else '"'
        quotes = sum(line.count(quote) for line in held)
        while text and (quotes % 2 or not text.endswith(("\n", "\r"))):
            if text.endswith(("\n", "\r")):
                held.append("")
            text = file.readline(limit)
            quotes += text.count(quote)
        raise csv.Error("end of data") if quotes % 2 else batches.too_large(settings)


def _problem(cells: list[str], lines: list[str], header: _CsvHeader, settings: SourceSettings) -> str | None:
    width = len(header.names)
    if len(cells) < width or any(cells[width:]):
        hint = f" {_QUOTING_HINT}" if settings.quoting != "none" and any('"' in line for line in lines) else ""
        return (
            f"the record does not have the header's {width} fields, or text follows a closing quote. Put quotes "
            f"around a text that holds {header.separator!r} or a line break, and double its own quotes.{hint}"
        )
    if settings.quoting is None and width > 1 and len(lines) > 1 and _look_like_rows(lines, header):
        return (
            f"quotes join {len(lines):,} lines into one record, and each of them looks like a row. {_QUOTING_HINT} "
            "If they do enclose one text, add --quoting double."
        )
    return None


def _look_like_rows(lines: list[str], header: _CsvHeader) -> bool:
    """Two stray quotes make one sound record of several rows. Only the look of its lines gives that away."""
    if any(line.count(header.separator) != len(header.names) - 1 for line in lines if line.strip()):
        return False
    rows = [line.rstrip("\r\n").split(header.separator) for line in lines if line.strip()]
    # One column must hold only ids or labels. Between two columns, a comma is often there by chance.
    token = r"\d+" if header.separator == "," and len(header.names) == 2 else r"\w[\w.-]{0,40}"
    return len(rows) > 1 and any(
        all(re.fullmatch(token, cell) for cell in column) for column in zip(*rows, strict=True)
    )


def _find_header(input: Input, settings: SourceSettings) -> _CsvHeader:
    """The first line that names a text column and has only a title above it, or else the first with several cells."""
    lines = _first_lines(input, settings.fallback_encoding)
    separators = "\t,;|" if without_compression(input.name).lower().endswith((".tsv", ".tab")) else _SEPARATORS
    declared = re.fullmatch(r'"?sep=([^\w\s"]|\t)"?', lines[0] if lines else "", re.ASCII | re.IGNORECASE)
    if declared:
        separators = declared[1]
        lines[0] = ""
    # For each line that is not blank, the header that it would be with each separator, the likeliest first.
    candidates = [_candidates(text, number, separators) for number, text in enumerate(lines, 1) if text.strip()]
    fitting = [next((each for each in line if _fits(each, lines, settings)), None) for line in candidates]
    for header, below in zip(fitting, [*fitting[1:], None], strict=False):
        if header:
            return below if below and _is_title_of(header, below, settings) else header
    likeliest = [line[0] for line in candidates] or [_CsvHeader([], ",", "", 0)]
    return next((header for header in likeliest if len(header.names) > 1), likeliest[0])


def _first_lines(input: Input, fallback: str | None) -> list[str]:
    lines = []
    for line in streams.head(input).splitlines()[:_TITLE_LINES]:
        try:
            lines.append(streams.decode_record(line, fallback))
        except BadDocument:
            lines.append(line.decode(errors="replace"))
        if line.count(b'"') % 2 and len(lines) > 1:
            break  # A text of several lines starts here, and none of them is the header.
    return lines


def _candidates(text: str, line: int, separators: str) -> list[_CsvHeader]:
    headers = [_CsvHeader(_cells(text, separator), separator, text, line) for separator in separators]
    return sorted(headers, key=lambda header: (len(header.names), header.separator in text), reverse=True)


def _cells(line: str, separator: str) -> list[str]:
    """The cells, less the empty ones at the end."""
    cells = [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _known_columns(header: _CsvHeader, settings: SourceSettings) -> int:
    roles = columns.find(header.names, settings)
    return len(roles.names) if roles else 0


def _fits(header: _CsvHeader, lines: list[str], settings: SourceSettings) -> bool:
    """Below a line that is as wide, a lone "text" is a value, and no column's name."""
    known = _known_columns(header, settings)
    if known != 1:
        return known > 1
    width = len(header.names)
    separators = _SEPARATORS if width == 1 else header.separator
    above = [max(len(_cells(line, separator)) for separator in separators) for line in lines[: header.line - 1]]
    if not above or not above[-1]:
        return True
    return above == [1] if width == 1 else max(above) < width


def _is_title_of(header: _CsvHeader, below: _CsvHeader, settings: SourceSettings) -> bool:
    """A title may itself read "Code"."""
    stands_apart = below.line > header.line + 1 or _known_columns(below, settings) > 1
    return len(header.names) == 1 and len(below.names) > 1 and stands_apart
