"""Repository level: which pieces of which files share an example, and the order of an example's parts."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from datakit.arrays.kernels import Array
from datakit.arrays.tokens import Tokens
from datakit.arrays.utf8 import CARRIAGE_RETURN, LINE_FEED
from datakit.infilling.formats import REPOSITORY_LAYOUTS, Format, Order
from datakit.infilling.pieces import find_end

T = TypeVar("T")

# A piece ends at a line break if one is near, since the next starts under a path of its own.
_LINE_BREAKS = np.zeros((256, 256), bool)
_LINE_BREAKS[LINE_FEED, :] = True
_LINE_BREAKS[:, LINE_FEED] = True
_LINE_BREAKS[CARRIAGE_RETURN, LINE_FEED] = False

# A file that must be divided anyway starts in the current example if one part in so many of that is free.
_WORTH_FILLING = 4
# To fill rows, any file does if so many tokens of it fit there.
_FEWEST_FILLING_TOKENS = 32


class Piece(NamedTuple):
    document: int
    number: int
    first: int  # Its tokens are ids[first:stop] of the batch.
    stop: int


def path_line(path: str) -> str:
    return path + "\n"


def arrange(
    format: Format, order: Order, name: T, separator: T, files: Sequence[tuple[T, T]], path: T, segments: Sequence[T]
) -> list[str | list[T]]:
    """An example's sentinels, and lists of the texts that are tokenized as one.

    `files` are path lines and texts. The last file follows them, as one segment, or as prefix, middle and suffix.
    """
    layout = REPOSITORY_LAYOUTS[format.name]
    items: list[str | list[T]] = [layout.opening, [name, separator]]
    for line, text in files:
        items += [layout.file, [line, text, separator]]
    items.append(layout.file)
    if len(segments) == 1:
        return [*items, [path, segments[0]]]
    parts = [[segment] for segment in segments]
    if layout.path_in_prefix:
        parts[0].insert(0, path)
    else:
        items.append([path])
    return items + [item if isinstance(item, str) else parts[item] for item in format.layout(order, 1)]


def group(
    tokens: Tokens, wanted: Array, runs: Array, rooms: Array, costs: Array, fills_rows: bool = False
) -> tuple[list[list[Piece]], list[int]]:
    """The pieces of each example, and the documents that have no place to cut where they need one.

    Documents of one run may share an example, which has `rooms[document]` tokens for its files. Each piece takes
    `costs[document]` more than its text. Unless it `fills_rows`, only a file that no example can hold is divided. Only
    an example's last piece may stop short of its file's end.
    """
    examples: list[list[Piece]] = []
    stuck = []
    offsets = tokens.ids.offsets.tolist()
    run = None
    left = 0  # The tokens that are free in the current example. At 0 it is closed.
    for document in np.flatnonzero(wanted).tolist():
        first = offsets[document]
        last = offsets[document + 1]
        room = int(rooms[document])
        cost = int(costs[document])
        if runs[document] != run or _needs_new_example(last - first, cost, left, room, fills_rows):
            left = 0
        run = runs[document]

        number = 0
        while first < last:
            opens_example = left <= cost
            free = (room if opens_example else left) - cost
            if last - first <= free:
                stop = last
                left = free - (last - first)
            else:
                stop = find_end(tokens.texts.values, tokens.starts, _LINE_BREAKS, first, first + free, True)
                left = 0
            if stop > first:
                if opens_example:
                    examples.append([])
                examples[-1].append(Piece(document, number, first, stop))
                first = stop
                number += 1
            elif opens_example:
                stuck.append(document)
                break
    return examples, stuck


def _needs_new_example(tokens: int, cost: int, left: int, room: int, fills_rows: bool) -> bool:
    if cost + tokens <= left:
        return False
    if fills_rows:
        return left < cost + _FEWEST_FILLING_TOKENS
    return cost + tokens <= room or left < room // _WORTH_FILLING
