"""Editor spans: short middles that start where people stop typing, and end with a line, a statement or a block.

They follow brackets and indentation, not a grammar, so they work in any language and in files that do not parse.
All positions are byte offsets into one document's text.
"""

from typing import NamedTuple

import numpy as np

from datakit.arrays.kernels import Array, kernel
from datakit.arrays.ragged import Ragged
from datakit.arrays.randomness import draw, uniform
from datakit.arrays.utf8 import starts_character

MOST_MIDDLE_BYTES = 700

# A document gets one span for so many bytes, within these bounds. The upper one keeps large files from dominating.
_BYTES_FOR_SPAN = 1000
_FEWEST_SPANS = 3
_MOST_SPANS = 32
_TRIES_FOR_SPAN = 200

# Where a middle ends. The rest, about a sixth, end with a block.
_EMPTY_SHARE = 0.03
_LINE_SHARE = 0.60
_STATEMENT_SHARE = 0.20

# How likely a cursor is at each kind of place, out of _TOP_WEIGHT. Most follow the weights of the Zed editor's data.
_TOP_WEIGHT = 30.0
_AFTER_INDENTATION = 30.0  # Each line has one such place, and every line is begun there.
_AFTER_SEPARATOR = 10.0  # A comma, a semicolon, a colon or an opening bracket.
_AFTER_NAME = 8.0  # Or after a closing bracket.
_AFTER_SPACE = 6.0
_BEFORE_INDENTATION = 6.0
_AFTER_OPERATOR = 5.0
_INSIDE_WORD = 1.0
_COMMENT_FACTOR = 0.05  # Licence headers alone would otherwise take many spans.
_FARTHEST_LINE_START = 1000  # Bytes. In a longer line the cursor is weighed as if the line started there.

# The random choices about a span, as counters under its key.
_PLACE, _ACCEPTANCE, _ENDING, WINDOW_SIZE, HAS_SNIPPETS, EARLIER_MIDDLES = range(6)

_NEWLINE, _RETURN, _SPACE, _SLASH, _STAR, _HASH, _DASH, _BACKSLASH = b"\n\r /*#-\\"
_OTHER, _WORD, _BLANK, _SEPARATOR, _OPENING, _CLOSING, _BLOCK_OPENING, _BLOCK_CLOSING = range(8)


def _byte_classes() -> Array:
    classes = np.array([_WORD if byte >= 128 or chr(byte).isalnum() else _OTHER for byte in range(256)], np.uint8)
    members = {_WORD: b"_", _BLANK: b" \t", _SEPARATOR: b",;:", _OPENING: b"([", _CLOSING: b")]"}
    for kind, own in (members | {_BLOCK_OPENING: b"{", _BLOCK_CLOSING: b"}"}).items():
        classes[list(own)] = kind
    return classes


_CLASSES = _byte_classes()


class Cursors(NamedTuple):
    """One entry for each span, in the order of the documents and of their text. Offsets are into the batch's bytes."""

    documents: Array
    starts: Array
    stops: Array
    keys: Array  # For the further random choices of each span.


def choose_cursors(texts: Ragged, keys: Array, wanted: Array, most_bytes: int = MOST_MIDDLE_BYTES) -> Cursors:
    """Several spans of at most `most_bytes` from each wanted document. `keys` decide them."""
    counts = np.clip(texts.lengths // _BYTES_FOR_SPAN, _FEWEST_SPANS, _MOST_SPANS) * wanted
    return Cursors(*_choose(texts.values, texts.offsets, keys, counts, most_bytes))


@kernel
def _choose(data: Array, offsets: Array, keys: Array, counts: Array, most_bytes: int) -> tuple[Array, ...]:
    """For each document: try random places, accept each by its weight, and sort the distinct spans that result."""
    documents = np.empty(counts.sum(), np.int64)
    starts = np.empty(len(documents), np.int64)
    stops = np.empty(len(documents), np.int64)
    span_keys = np.empty(len(documents), np.uint64)
    found = 0
    for document in range(len(counts)):
        text = data[offsets[document] : offsets[document + 1]]
        first = found
        for attempt in range(counts[document] * _TRIES_FOR_SPAN if len(text) else 0):
            key = draw(keys[document], np.uint64(attempt))
            cursor = int(uniform(key, _PLACE) * len(text))
            if uniform(key, _ACCEPTANCE) * _TOP_WEIGHT >= cursor_weight(text, cursor):
                continue
            stop = _middle_end(text, cursor, uniform(key, _ENDING), most_bytes)
            start = offsets[document] + cursor
            if stop < 0 or _holds(starts[first:found], start):
                continue
            place = found
            while place > first and starts[place - 1] > start:
                starts[place] = starts[place - 1]
                stops[place] = stops[place - 1]
                span_keys[place] = span_keys[place - 1]
                place -= 1
            starts[place] = start
            stops[place] = offsets[document] + stop
            span_keys[place] = key
            documents[found] = document
            found += 1
            if found - first == counts[document]:
                break
    return documents[:found], starts[:found], stops[:found], span_keys[:found]


@kernel
def _holds(values: Array, wanted: int) -> bool:
    for value in values:  # noqa: SIM110 (numba compiles no generator here)
        if value == wanted:
            return True
    return False


@kernel
def cursor_weight(text: Array, cursor: int) -> float:
    """0 inside a character or the indentation, and where the rest of the line is blank."""
    next_visible = _skip_blanks(text, cursor, min(len(text), cursor + MOST_MIDDLE_BYTES))
    if not starts_character(text[cursor]) or next_visible == len(text) or text[next_visible] in (_NEWLINE, _RETURN):
        return 0.0
    line = find_line_start(text, cursor, max(0, cursor - _FARTHEST_LINE_START))
    code = _skip_blanks(text, line, next_visible)
    if cursor == code:
        weight = _AFTER_INDENTATION
    elif cursor == line:
        weight = _BEFORE_INDENTATION
    elif cursor < code:
        weight = 0.0
    else:
        weight = _weight_between(_CLASSES[text[cursor - 1]], _CLASSES[text[cursor]])
    return weight * _COMMENT_FACTOR if _starts_comment(text, code) else weight


@kernel
def _weight_between(before: int, after: int) -> float:
    if before in (_SEPARATOR, _OPENING, _BLOCK_OPENING):
        return _AFTER_SEPARATOR
    if before == _WORD and after == _WORD:
        return _INSIDE_WORD
    if before in (_WORD, _CLOSING, _BLOCK_CLOSING):
        return _AFTER_NAME
    if before == _BLANK:
        return 0.0 if after == _BLANK else _AFTER_SPACE
    return _AFTER_OPERATOR


@kernel
def _starts_comment(text: Array, at: int) -> bool:
    """`//` or `/*`; or `*`, `#` or `--` before a space, which tells them from a pointer, a macro and a decrement."""
    if at + 2 >= len(text):
        return False
    if text[at] == _SLASH:
        return text[at + 1] in (_SLASH, _STAR)
    if text[at] == _DASH:
        return text[at + 1] == _DASH and text[at + 2] == _SPACE
    return text[at] in (_STAR, _HASH) and text[at + 1] in (_SPACE, _SLASH, _NEWLINE, _RETURN)


@kernel
def _middle_end(text: Array, cursor: int, choice: float, most_bytes: int) -> int:
    """A block that is too long gives way to the statement, and that to the line. -1 if even the line is too long."""
    if choice < _EMPTY_SHARE:
        return cursor
    limit = cursor + most_bytes
    text = text[: limit + 2]  # Whatever reaches this end is too long, so nothing farther need be read.
    line = find_line_start(text, cursor, max(0, cursor - _FARTHEST_LINE_START))
    end = find_line_end(text, cursor)
    if end > limit:
        return -1
    if choice < _EMPTY_SHARE + _LINE_SHARE:
        return end
    statement = _statement_end(text, line, end)
    if statement > limit:
        return end
    if choice < _EMPTY_SHARE + _LINE_SHARE + _STATEMENT_SHARE:
        return statement
    block = _block_end(text, line, statement)
    return block if block <= limit else statement


@kernel
def _statement_end(text: Array, line: int, end: int) -> int:
    """Lines are added to `text[line:end]` while a round or square bracket is open, or a line ends in a backslash."""
    depth = 0
    while True:
        for byte in text[line:end]:
            if _CLASSES[byte] == _OPENING:
                depth += 1
            elif _CLASSES[byte] == _CLOSING:
                depth = max(depth - 1, 0)
        line = _next_line(text, end)
        if line == len(text) or (depth == 0 and text[end - 1] != _BACKSLASH):
            return end
        end = find_line_end(text, line)


@kernel
def _block_end(text: Array, line: int, end: int) -> int:
    """The end of the block that this statement opens, with its closing brace; else of the block that it stands in."""
    own_indent = _skip_blanks(text, line, end) - line
    least_indent = -1  # Of the lines that belong to the block. The first line after the statement tells.
    line = _next_line(text, end)
    while line < len(text):
        line_end = find_line_end(text, line)
        code = _skip_blanks(text, line, line_end)
        if code < line_end:
            indent = code - line
            if least_indent < 0:
                least_indent = own_indent + 1 if indent > own_indent else own_indent
            if indent < least_indent:
                closes_block = indent == own_indent and _CLASSES[text[code]] == _BLOCK_CLOSING
                return line_end if closes_block else end
            end = line_end
        line = _next_line(text, line_end)
    return end


@kernel
def _skip_blanks(text: Array, at: int, limit: int) -> int:
    while at < limit and _CLASSES[text[at]] == _BLANK:
        at += 1
    return at


@kernel
def find_line_start(text: Array, at: int, limit: int) -> int:
    """Where the line that holds `at` starts, or `limit` if that is before it."""
    while at > limit and text[at - 1] != _NEWLINE:
        at -= 1
    return at


@kernel
def find_line_end(text: Array, at: int) -> int:
    """Before the line's ending, be that LF or CRLF."""
    start = at
    while at < len(text) and text[at] != _NEWLINE:
        at += 1
    return at - 1 if start < at < len(text) and text[at - 1] == _RETURN else at


@kernel
def _next_line(text: Array, line_end: int) -> int:
    is_crlf = line_end < len(text) and text[line_end] == _RETURN
    return min(line_end + (2 if is_crlf else 1), len(text))
