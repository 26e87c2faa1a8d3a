"""Earlier middles: the ends of the lines before an editor's cursor, as further answers in the same example.

A model that never saw infilling must learn to go on after the middle's sentinel, often from inside a token. An example
with one middle shows that once in a whole row.
"""

from typing import NamedTuple

import numpy as np

from datakit.arrays.kernels import Array, kernel
from datakit.arrays.randomness import draw, uniform
from datakit.infilling.cursors import EARLIER_MIDDLES, Cursors, cursor_weight, find_line_end, find_line_start
from datakit.infilling.windows import Windows

_SHARE_WITH_EARLIER = 0.8  # The other examples look just like a request.
_LONGEST_LINE = 200  # Bytes.
_LEAST_LINE_WEIGHT = 20.0  # A comment or a blank line has less.


class EarlierMiddles(NamedTuple):
    """Offsets into the batch's bytes, as [example, middle], in the order of the text.

    An example with fewer middles ends with empty ones, at the start of its cursor's line.
    """

    lines: Array
    starts: Array
    stops: Array


def choose_earlier(data: Array, cursors: Cursors, windows: Windows, most: int) -> EarlierMiddles:
    places = np.repeat(windows.lines, 3 * most).reshape(len(windows.lines), most, 3)
    if most:
        _choose(data, cursors.keys, windows, places)
    places.sort(axis=1)
    return EarlierMiddles(*places.transpose(2, 0, 1))


@kernel
def wants_earlier(keys: Array) -> Array:
    return np.array([uniform(key, EARLIER_MIDDLES) < _SHARE_WITH_EARLIER for key in keys], np.bool_)


@kernel
def _choose(data: Array, keys: Array, windows: Windows, places: Array) -> None:
    """Go up line by line from each cursor, and fill `places[example, middle]` with a line, a start and a stop."""
    for example in np.flatnonzero(wants_earlier(keys)):
        key = draw(keys[example], np.uint64(EARLIER_MIDDLES))
        top = windows.starts[example]
        text = data[top : windows.lines[example]]
        line = len(text)
        found = 0
        while line > 0 and found < places.shape[1]:
            line = find_line_start(text, line - 1, 0)
            stop = find_line_end(text, line)
            cursor = _cursor_in(text, line, stop, uniform(key, line))
            if cursor >= 0:
                places[example, found, 0] = top + line
                places[example, found, 1] = top + cursor
                places[example, found, 2] = top + stop
                found += 1


@kernel
def _cursor_in(text: Array, line: int, stop: int, choice: float) -> int:
    """A place in the line, as likely as its weight. -1 if the line is to have none."""
    if not 0 < stop - line <= _LONGEST_LINE:
        return -1
    totals = np.empty(stop - line)
    total = 0.0
    for place in range(line, stop):
        total += cursor_weight(text, place)
        totals[place - line] = total
    if total < _LEAST_LINE_WEIGHT:
        return -1
    return line + int(np.searchsorted(totals, choice * total, side="right"))
