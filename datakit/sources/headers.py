"""The header of a CSV or TSV file, which also tells its separator."""

import csv
import re
from typing import NamedTuple

from datakit.sources import columns
from datakit.sources.columns import Columns, NoColumn
from datakit.sources.decoding import decode_record
from datakit.sources.inputs import Input, without_compression
from datakit.sources.settings import SourceSettings

_TITLE_LINES = 20
_SEPARATORS = ",;\t|"


class Header(NamedTuple):
    names: list[str]
    chosen: Columns
    separator: str
    padded: bool  # A space follows each separator.
    text: bytes  # The header's own line,
    size: int  # and the bytes up to the end of it.


def find_header(input: Input, head: bytes, settings: SourceSettings) -> Header | None:
    """The first line that names a text column and has only a title above it. None for a file with nothing in it."""
    raw = head.splitlines(keepends=True)[:_TITLE_LINES]
    lines = _decoded(raw, settings.fallback_encoding)
    separators = "\t,;|" if without_compression(input.name).lower().endswith((".tsv", ".tab")) else _SEPARATORS
    if lines and (declared := re.fullmatch(r'"?sep=([^\w\s"]|\t)"?', lines[0], re.ASCII | re.IGNORECASE)):
        separators, lines[0] = declared[1], ""
    filled = [i for i, line in enumerate(lines) if line.strip()]
    if not filled and len(raw) < _TITLE_LINES:
        return None

    def at(i: int) -> Header | None:
        found = []
        for separator in separators:
            names = _cells(lines[i], separator)
            chosen = columns.find(names, settings)
            if chosen and (len(chosen.names) > 1 or _is_title(lines[:i], len(names), separator)):
                text, size = raw[i].rstrip(b"\r\n"), sum(map(len, raw[: i + 1]))
                found.append(Header(names, chosen, separator, f"{separator} " in lines[i], text, size))
        return max(
            found, key=lambda header: (len(header.names), header.separator.encode() in header.text), default=None
        )

    for i, following in zip(filled, [*filled[1:], None], strict=False):
        if header := at(i):
            # A title may itself read "Code".
            below = at(following) if len(header.names) == 1 and following else None
            if below and len(below.names) > 1 and (following != i + 1 or len(below.chosen.names) > 1):
                header = below
            if header.names.count(header.chosen.text) > 1:
                raise NoColumn(f'{input.name}: several columns are named "{header.chosen.text}". Rename all but one.')
            return header
    rows = [max((_cells(lines[i], separator) for separator in separators), key=len) for i in filled] or [[]]
    raise NoColumn(f"{input.name}: {columns.missing(next((row for row in rows if len(row) > 1), rows[0]), settings)}")


def _decoded(raw: list[bytes], fallback: str | None) -> list[str]:
    lines = []
    for line in raw:
        try:
            lines.append(decode_record(line, fallback).rstrip("\r\n"))
        except UnicodeError:
            lines.append(line.decode(errors="replace").rstrip("\r\n"))
        if line.count(b'"') % 2 and len(lines) > 1:
            break  # A text of several lines starts here, and none of them is the header.
    return lines


def _cells(line: str, separator: str) -> list[str]:
    """The cells, less the empty ones at the end."""
    try:
        cells = [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
    except csv.Error:
        return []
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _is_title(above: list[str], width: int, separator: str) -> bool:
    """Whether the lines above can be a title. If one is as wide, it is the header, and "text" here is a value."""
    widths = [max(len(_cells(line, other)) for other in (_SEPARATORS if width == 1 else separator)) for line in above]
    if not any(widths) or not widths[-1]:
        return True
    return widths == [1] if width == 1 else max(widths) < width
