"""Plain text with a document on each line, read in place, or in each paragraph."""

from collections.abc import Iterable, Iterator

import pyarrow as pa

from datakit.sources import batches, streams, tables
from datakit.sources.batches import SourceDocument
from datakit.sources.inputs import BadDocument, Damaged, Extent, Input
from datakit.sources.settings import SourceSettings

_Texts = Iterator[tuple[int, bytes | None]]  # The line where a text starts, and the text unless it is too large.


def scan(input: Input, settings: SourceSettings, byte_range: range) -> Iterator[Extent | pa.RecordBatch]:
    head = streams.head(input)
    # A stray NUL, as some exports leave, does not cost a whole corpus.
    is_binary = (
        b"\0" in head and head.count(b"\0") + head.decode(errors="replace").count("\ufffd") > 1 + len(head) // 100
    )
    ends_in_cr = b"\r" in head[:-1] and b"\n" not in head
    if settings.text_by == "line" and not is_binary and not ends_in_cr and streams.can_cut_at_lines(input):
        yield from streams.line_extents(input, byte_range)
    elif byte_range.start == 0 and is_binary:
        yield from batches.from_documents([SourceDocument(input.name, reason=streams.BINARY)])
    elif byte_range.start == 0:
        stream = (chunk.replace(b"\r", b"\n") if ends_in_cr else chunk for chunk in streams.chunks(input))
        yield from tables.from_documents(input, _documents(input, stream, 0, settings), settings)


def read(input: Input, extent: Extent, settings: SourceSettings) -> Iterator[pa.RecordBatch]:
    found = _documents(input, streams.extent_chunks(input, extent), extent.rows_before, settings)
    return tables.from_documents(input, found, settings)


def _paragraphs(lines: _Texts, limit: int) -> _Texts:
    held: list[bytes] = []
    first_line = 0
    size = 0  # With a line feed after each line, and so one more than the paragraph's.
    for number, line in lines:
        if line is None or line.strip():
            first_line = first_line or number
            size += (limit + 1 if line is None else len(line)) + 1
            if line is not None and size <= limit + 1:
                held.append(line)
        elif first_line:
            yield first_line, b"\n".join(held) if size <= limit + 1 else None
            held = []
            first_line = 0
            size = 0
    if first_line:
        yield first_line, b"\n".join(held) if size <= limit + 1 else None


def _documents(
    input: Input, stream: Iterable[bytes], lines_before: int, settings: SourceSettings
) -> Iterator[SourceDocument]:
    limit = settings.max_document_bytes
    fallback = streams.declared_encoding(streams.head(input)) or settings.fallback_encoding
    lines = streams.lines(stream, lines_before, limit + len(b"\r\n"))
    texts: _Texts = ((number, line and line.removesuffix(b"\n").removesuffix(b"\r")) for number, _, line in lines)
    labels = (input.path, input.repository, None, input.commit, input.license)
    try:
        for number, data in _paragraphs(texts, limit) if settings.text_by == "paragraph" else texts:
            repaired = False
            try:
                if data is not None and not data.isascii():
                    data, repaired = streams.encode(streams.decode_record(data, fallback))
                if data is None or len(data) > limit:
                    raise batches.too_large(settings)
                if data.strip():
                    yield SourceDocument(number, data, *labels, repaired=repaired)
            except BadDocument as bad:
                yield batches.dropped(number, input.name, bad)
    except Damaged as damage:
        yield batches.dropped(damage.line or 1, f"{input.name}:{damage.line}", damage)
