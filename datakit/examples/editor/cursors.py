"""Which text of a file an editor example holds: its cursor and middle, the window around them, and earlier middles.

A middle starts where people stop typing, and ends with a line, a statement or a block. That follows brackets and
indentation, not a grammar, so it works in any language and in files that do not parse. Positions are byte offsets.
"""

from typing import NamedTuple

import numpy as np

from datakit.arrays.kernels import Array, kernel
from datakit.arrays.ragged import Ragged
from datakit.arrays.randomness import draw, uniform
from datakit.arrays.utf8 import starts_character
from datakit.examples.infill.spans import line_end, lines_after, lines_before
from datakit.tokenization.tokens import Tokens

_MOST_MIDDLE_BYTES = 700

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
_COMMENT_FACTOR = 0.05  # License headers alone would otherwise take many spans.
_FARTHEST_LINE_START = 1000  # Bytes. In a longer line the cursor is weighed as if the line started there.

# llama.vim sends the wide window, and Tabby the narrow one.
_WIDE_LINES_BEFORE = 256
_WIDE_LINES_AFTER = 64
_NARROW_LINES = 20
_NARROW_SHARE = 0.25

# llama.cpp gives the suffix a quarter of its batch of 2,048 tokens, and cuts off what is more. These stay below that.
_SUFFIX_SHARE = 0.25
_MOST_PREFIX_TOKENS = 1500
_MOST_SUFFIX_TOKENS = 440

_SHARE_WITH_SNIPPETS = 0.75  # An editor that has just started has none to send.
_SHARE_WITH_EARLIER = 0.8  # The other examples look just like a request.
_LONGEST_LINE = 200  # In bytes. A longer line gets no earlier middle.
_LEAST_LINE_WEIGHT = 20.0  # Nor does a comment or a blank line, whose places weigh less in all.

# The random choices about a span, as counters under its key.
_PLACE, _ACCEPTANCE, _ENDING, _WINDOW_SIZE, _HAS_SNIPPETS, _EARLIER_MIDDLES = range(6)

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


def choose_cursors(texts: Ragged, keys: Array, wanted: Array, most_bytes: int = _MOST_MIDDLE_BYTES) -> Cursors:
    """Several spans of at most `most_bytes` from each wanted document. `keys` decide them."""
    counts = np.clip(texts.lengths // _BYTES_FOR_SPAN, _FEWEST_SPANS, _MOST_SPANS) * wanted
    found = _choose_cursors(texts.values, texts.offsets, keys, counts, min(most_bytes, _MOST_MIDDLE_BYTES))
    order = np.argsort(found.starts)
    return Cursors(*(values[order] for values in found))


def wants_snippets(cursors: Cursors) -> Array:
    return _chance(cursors.keys, _HAS_SNIPPETS, _SHARE_WITH_SNIPPETS)


def wants_earlier(cursors: Cursors) -> Array:
    return _chance(cursors.keys, _EARLIER_MIDDLES, _SHARE_WITH_EARLIER)


@kernel
def _chance(keys: Array, counter: int, share: float) -> Array:
    return np.array([uniform(key, counter) < share for key in keys], np.bool_)


@kernel
def _choose_cursors(data: Array, offsets: Array, keys: Array, counts: Array, most_bytes: int) -> Cursors:
    """For each document: try random places, and accept each new one by its weight, until there are enough."""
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
            if uniform(key, _ACCEPTANCE) * _TOP_WEIGHT >= _cursor_weight(text, cursor):
                continue
            stop = _middle_end(text, cursor, uniform(key, _ENDING), most_bytes)
            start = offsets[document] + cursor
            if stop < 0 or (starts[first:found] == start).any():
                continue
            starts[found] = start
            stops[found] = offsets[document] + stop
            span_keys[found] = key
            documents[found] = document
            found += 1
            if found - first == counts[document]:
                break
    return Cursors(documents[:found], starts[:found], stops[:found], span_keys[:found])


@kernel
def _cursor_weight(text: Array, cursor: int) -> float:
    """How likely a cursor is here. It is 0 inside a character or the indentation, and before a blank rest of line."""
    next_visible = _skip_blanks(text, cursor, min(len(text), cursor + _MOST_MIDDLE_BYTES))
    if not starts_character(text[cursor]) or next_visible == len(text) or text[next_visible] in (_NEWLINE, _RETURN):
        return 0.0
    line = lines_before(text, cursor, max(0, cursor - _FARTHEST_LINE_START), 1)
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
    """Where the middle ends. For too long a block it takes the statement, and then the line. -1 if none fits."""
    if choice < _EMPTY_SHARE:
        return cursor
    limit = cursor + most_bytes
    text = text[: limit + 2]  # Whatever reaches this end is too long, so nothing farther need be read.
    line = lines_before(text, cursor, max(0, cursor - _FARTHEST_LINE_START), 1)
    end = line_end(text, cursor)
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
        line = lines_after(text, end, len(text), 1)
        if line == len(text) or (depth == 0 and text[end - 1] != _BACKSLASH):
            return end
        end = line_end(text, line)


@kernel
def _block_end(text: Array, line: int, end: int) -> int:
    """The end of the block that this statement opens, with its closing brace; else of the block that it stands in."""
    own_indent = _skip_blanks(text, line, end) - line
    least_indent = -1  # Of the lines that belong to the block. The first line after the statement tells.
    line = lines_after(text, end, len(text), 1)
    while line < len(text):
        stop = line_end(text, line)
        code = _skip_blanks(text, line, stop)
        if code < stop:
            indent = code - line
            if least_indent < 0:
                least_indent = own_indent + 1 if indent > own_indent else own_indent
            if indent < least_indent:
                closes_block = indent == own_indent and _CLASSES[text[code]] == _BLOCK_CLOSING
                return stop if closes_block else end
            end = stop
        line = lines_after(text, stop, len(text), 1)
    return end


@kernel
def _skip_blanks(text: Array, at: int, limit: int) -> int:
    while at < limit and _CLASSES[text[at]] == _BLANK:
        at += 1
    return at


class Windows(NamedTuple):
    """The text that each example shows around its span, as offsets into the batch's bytes."""

    starts: Array
    lines: Array  # Where the cursor's line starts.
    stops: Array


@kernel
def choose_windows(tokens: Tokens, cursors: Cursors, rooms: Array) -> Windows:
    """Whole lines, as many as an editor sends, and at most about `rooms[i]` tokens with the middle. For each span:

    1. Share the room that the middle leaves between the two sides. What one cannot use goes to the other.
    2. Take so many of the document's tokens on each side.
    3. Shrink both sides to whole lines, and to the editor's number of lines.
    """
    data, edges = tokens.texts
    starts = np.empty(len(rooms), np.int64)
    lines = np.empty(len(rooms), np.int64)
    stops = np.empty(len(rooms), np.int64)
    for i in range(len(rooms)):
        document = cursors.documents[i]
        own_starts = tokens.starts[tokens.ids.offsets[document] : tokens.ids.offsets[document + 1]]
        tokens_before = np.searchsorted(own_starts, cursors.starts[i])
        middle_end = np.searchsorted(own_starts, cursors.stops[i])
        tokens_after = len(own_starts) - middle_end

        room = max(rooms[i] - (middle_end - tokens_before), 0)
        after = min(tokens_after, max(int(room * _SUFFIX_SHARE), room - tokens_before), _MOST_SUFFIX_TOKENS)
        before = min(tokens_before, room - after, _MOST_PREFIX_TOKENS)
        earliest = own_starts[tokens_before - before] if before else cursors.starts[i]
        latest = own_starts[middle_end + after] if after < tokens_after else edges[document + 1]

        is_narrow = uniform(cursors.keys[i], _WINDOW_SIZE) < _NARROW_SHARE
        most_before = _NARROW_LINES if is_narrow else _WIDE_LINES_BEFORE
        most_after = _NARROW_LINES if is_narrow else _WIDE_LINES_AFTER
        lines[i] = _window_start(data, edges[document], earliest, cursors.starts[i], 0)
        starts[i] = _window_start(data, edges[document], earliest, cursors.starts[i], most_before)
        stops[i] = _window_end(data, cursors.stops[i], latest, edges[document + 1], most_after)
    return Windows(starts, lines, stops)


@kernel
def _window_start(data: Array, file_start: int, earliest: int, cursor: int, lines: int) -> int:
    """The start of a line, at most so many before the cursor's. If its own starts too early, a character's start."""
    found = -1
    for at in range(cursor, earliest - 1, -1):
        if at == file_start or data[at - 1] == _NEWLINE:
            found = at
            if lines == 0:
                break
            lines -= 1
    if found >= 0:
        return found
    while not starts_character(data[earliest]):
        earliest += 1
    return earliest


@kernel
def _window_end(data: Array, middle_end: int, latest: int, file_end: int, lines: int) -> int:
    """The end of a line, at most so many after the middle's last. If that one ends too late, a character's start."""
    found = -1
    for at in range(middle_end, latest):
        if data[at] == _NEWLINE:
            found = at + 1
            if lines == 0:
                return found
            lines -= 1
    if latest == file_end:
        return latest
    if found >= 0:
        return found
    while not starts_character(data[latest]):
        latest -= 1
    return latest


class EarlierMiddles(NamedTuple):
    """Offsets into the batch's bytes, as [example, middle], in the order of the text.

    An example with fewer middles ends with empty ones, at the start of its cursor's line.
    """

    lines: Array
    starts: Array
    stops: Array


def choose_earlier(data: Array, cursors: Cursors, windows: Windows, most: int) -> EarlierMiddles:
    """For --middles: the ends of the lines before each cursor, as further answers in the same example.

    A model that cannot infill must learn to go on after the middle's sentinel, often from inside a token. An example
    with one middle shows that only once in a whole row.
    """
    places = np.repeat(windows.lines, 3 * most).reshape(len(windows.lines), most, 3)
    if most:
        _choose_earlier(data, cursors.keys, windows, places)
    places.sort(axis=1)
    return EarlierMiddles(*places.transpose(2, 0, 1))


@kernel
def _choose_earlier(data: Array, keys: Array, windows: Windows, places: Array) -> None:
    """Go up line by line from each cursor, and fill `places[example, middle]` with a line, a start and a stop."""
    for example in np.flatnonzero(_chance(keys, _EARLIER_MIDDLES, _SHARE_WITH_EARLIER)):
        key = draw(keys[example], np.uint64(_EARLIER_MIDDLES))
        top = windows.starts[example]
        text = data[top : windows.lines[example]]
        line = len(text)
        found = 0
        while line > 0 and found < places.shape[1]:
            line = lines_before(text, line - 1, 0, 1)
            stop = line_end(text, line)
            cursor = _cursor_in(text, line, stop, uniform(key, line))
            if cursor >= 0:
                places[example, found, 0] = top + line
                places[example, found, 1] = top + cursor
                places[example, found, 2] = top + stop
                found += 1


@kernel
def _cursor_in(text: Array, line: int, stop: int, choice: float) -> int:
    """A place in the line, drawn by the weights of the places. -1 if the line gets no middle."""
    if not 0 < stop - line <= _LONGEST_LINE:
        return -1
    totals = np.empty(stop - line)
    total = 0.0
    for place in range(line, stop):
        total += _cursor_weight(text, place)
        totals[place - line] = total
    if total < _LEAST_LINE_WEIGHT:
        return -1
    return line + int(np.searchsorted(totals, choice * total, side="right"))
