"""The records of a JSON array, or of objects one after another, cut apart without parsing them."""

import re
from collections.abc import Iterable, Iterator

import numpy as np

from datakit.sources.streams import Damaged

# A record's number, the line where it starts, and its bytes: None if there are too many.
Value = tuple[int, int, bytes | None]

_IS_MARK = bytes(byte in b'"[]{},' for byte in range(256))
_STEP = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)])
_STRING = rb'"(?:[^"\\]|\\.)*"'
_PLAIN_MEMBER = rb"%s\s*:\s*(?:%s|[-+.\w]+)" % (_STRING, _STRING)
_WRAPPER = re.compile(
    rb'\s*\{\s*(?:%s\s*,\s*)*"(data|records|rows|items|examples|instances|documents)"\s*:\s*(?=\[)' % _PLAIN_MEMBER
)
_WRAPPER_END = re.compile(rb"\s*(?:,\s*%s\s*)*\}\s*" % _PLAIN_MEMBER)


def wrapper_length(head: bytes, column: str | None) -> int:
    """The length of a start like `{"version": 1, "data": ` that comes before the array, or 0."""
    match = _WRAPPER.match(head)
    return match.end() if match and match[1].decode() != column else 0


class _Structure:
    """Finds, chunk by chunk, the brackets and commas that are outside strings and at most one level deep."""

    def __init__(self) -> None:
        self.depth = 0
        self.in_string = False
        self.is_escaped = False

    def marks(self, chunk: bytes) -> Iterator[tuple[int, int, int]]:
        """The position of each, its byte, and the depth before it."""
        if not chunk:
            return iter(())
        plain = (b" " + chunk[1:] if self.is_escaped else chunk).replace(b"\\\\", b"  ").replace(b'\\"', b"  ")
        self.is_escaped = plain.endswith(b"\\")
        positions = np.flatnonzero(np.frombuffer(plain.translate(_IS_MARK), bool))
        marks = np.frombuffer(plain, np.uint8)[positions]
        is_quote = marks == ord('"')
        outside = (np.logical_xor.accumulate(is_quote) == self.in_string) & ~is_quote
        positions, marks = positions[outside], marks[outside]
        steps = _STEP[marks]
        before = np.cumsum(steps) - steps + self.depth
        self.depth += int(steps.sum())
        self.in_string ^= bool(np.count_nonzero(is_quote) % 2)
        near = before <= 1
        return zip(positions[near].tolist(), marks[near].tolist(), before[near].tolist(), strict=True)


class _Held:
    """The record so far, without the space before it. Past the limit only its size and its lines are kept."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.pieces: list[bytes] = []
        self.size = self.count = 0
        self.line = self.next_line = 1

    def add(self, data: bytes) -> None:
        self.next_line += data.count(b"\n")
        if not self.size:
            data = data.lstrip()
            self.line = self.next_line - data.count(b"\n")
        self.size += len(data)
        if self.size > self.limit:
            self.pieces.clear()
        elif data:
            self.pieces.append(data)

    def finish(self) -> Iterator[Value]:
        if self.size:
            self.count += 1
            yield self.count, self.line, b"".join(self.pieces) if self.size <= self.limit else None
            self.pieces, self.size, self.line = [], 0, self.next_line


def split(stream: Iterator[bytes], wrapper: int, limit: int) -> Iterator[Value]:
    """The records. The first `wrapper` bytes, all in the first chunk, open an object that holds the array."""
    held = _Held(limit)
    try:
        yield from _split(stream, wrapper, held)
    except Damaged as damage:
        damage.line = held.line
        raise


def _split(stream: Iterator[bytes], wrapper: int, held: _Held) -> Iterator[Value]:
    structure, in_array, start = _Structure(), False, wrapper
    for chunk in stream:
        held.next_line += chunk.count(b"\n", 0, start)
        chunk, start = chunk[start:], 0
        for position, mark, depth in structure.marks(chunk):
            closes = mark in b"]}"
            if depth == 0 and closes:
                held.add(chunk[start : position + 1])
                raise Damaged("not valid JSON (a bracket closes that was never opened). Mend the file.")
            if depth == 0 or closes or (in_array and mark == ord(",")):
                held.add(chunk[start : position + (closes and not in_array)])
                yield from held.finish()
                start = position + (mark != ord("{"))
                in_array = mark == ord("[") or (depth == 1 and not closes)
                if wrapper and closes:
                    return _end_wrapper(chunk[start:], stream)
        held.add(chunk[start:])
        start = 0
    if structure.depth or structure.in_string:
        raise Damaged("the file ends inside this record or its array. It is truncated, or lacks a quote or a bracket.")
    yield from held.finish()


def _end_wrapper(tail: bytes, stream: Iterable[bytes]) -> None:
    for chunk in stream:
        if len(tail := tail + chunk) > 1 << 20:
            break
    if len(tail) > 1 << 20 or not _WRAPPER_END.fullmatch(tail):
        raise Damaged("the array of records is followed by more than the end of its object. Save the array alone.")
