"""Plain text with a document on each line, read in place, or in each paragraph, spooled."""

from collections.abc import Iterable, Iterator

import pyarrow as pa

from datakit.sources import batches, decoding, records, streams, tables
from datakit.sources.batches import Row
from datakit.sources.inputs import Extent, Input, Survey
from datakit.sources.settings import SourceSettings

Numbered = Iterator[tuple[int, bytes | None]]  # The line where a text starts, and the text unless it is too large.


def scan(survey: Survey, settings: SourceSettings) -> Iterator[Extent | pa.RecordBatch]:
    input, head = survey.input, _head(survey.input)
    ends_in_cr = b"\r" in head[:-1] and b"\n" not in head
    # A stray NUL, as some exports leave, does not cost a whole corpus.
    is_binary = (
        b"\0" in head and head.count(b"\0") + head.decode(errors="replace").count("\ufffd") > 1 + len(head) // 100
    )
    if not is_binary and settings.text_by == "line" and not ends_in_cr and streams.has_plain_lines(input):
        yield from streams.line_extents(survey)
    elif survey.start == 0 and is_binary:
        yield from batches.from_rows([batches.dropped(input.name, decoding.BINARY, None)])
    elif survey.start == 0:
        stream = (chunk.replace(b"\r", b"\n") if ends_in_cr else chunk for chunk in streams.text_chunks(input))
        yield from tables.from_rows(input, _rows(input, stream, 0, settings), settings)


def read(input: Input, start: int, stop: int, before: int, settings: SourceSettings) -> Iterator[pa.RecordBatch]:
    return tables.from_rows(input, _rows(input, streams.byte_range(input, start, stop), before, settings), settings)


def _head(input: Input) -> bytes:
    return streams.take(streams.text_chunks(input), streams.HEAD)[0][: streams.HEAD]


def _lines(stream: Iterable[bytes], before: int, limit: int) -> Numbered:
    number = before
    try:
        for number, line in enumerate(streams.lines(stream, limit + 2), before + 1):
            yield number, line and line.removesuffix(b"\n").removesuffix(b"\r")
    except streams.Damaged as damage:
        damage.line = number + 1
        raise


def _paragraphs(lines: Numbered, limit: int) -> Numbered:
    held: list[bytes] = []
    first = size = 0
    for number, line in lines:
        if line is None or line.strip():
            first = first or number
            size += limit + 2 if line is None else len(line) + 1
            if line is not None and size <= limit + 1:
                held.append(line)
        elif first:
            yield first, b"\n".join(held) if size <= limit + 1 else None
            held, first, size = [], 0, 0
    if first:
        yield first, b"\n".join(held) if size <= limit + 1 else None


def _rows(input: Input, stream: Iterable[bytes], before: int, settings: SourceSettings) -> Iterator[Row]:
    limit = settings.max_document_bytes
    fallback = decoding.declared_encoding(_head(input)) or settings.fallback_encoding
    texts = _lines(stream, before, limit)
    try:
        for number, data in _paragraphs(texts, limit) if settings.text_by == "paragraph" else texts:
            repaired = False
            if data is not None and not data.isascii():
                try:
                    data, repaired = decoding.encode(decoding.decode_record(data, fallback))
                except UnicodeError:
                    yield batches.dropped(number, decoding.UNKNOWN_ENCODING, f"Not UTF-8. {decoding.FALLBACK_HINT}")
                    continue
            if data is None or len(data) > limit:
                yield records.too_large(number, settings)
            elif data.strip():
                yield (number, data, input.path, input.repository, None, None, None, repaired)
    except streams.Damaged as damage:
        yield batches.malformed(damage.line or 1, f"{input.name}:{damage.line}", damage)
