"""Which documents of a batch have a path that matches a pattern.

A pattern is a regular expression, which the functions below make. It ignores letter case unless it holds a capital.
Each starts with a slash or a dot, which lets `re` skip most of the text.
"""

import re

import numpy as np
import pyarrow as pa

from datakit.arrays.ragged import offsets_of

PART = r"[^/\n]"  # A character of one file's or folder's name.


def folders(*names: str) -> str:
    return f"/(?:{'|'.join(names)})/"


def top_folders(*names: str) -> str:
    return f"/(?<=^/)(?:{'|'.join(names)})/"


def files(*names: str) -> str:
    return f"/(?:{'|'.join(names)})$"


def extensions(*names: str) -> str:
    return rf"\.(?:{'|'.join(names)})$"


class PathIndex:
    """The paths as one text, a line each, so that a pattern takes one search for the whole batch."""

    def __init__(self, column: pa.Array) -> None:
        lines = [f"/{path or ''}\n".encode() for path in column.to_pylist()]
        self._text = b"".join(lines).replace(b"\\", b"/")  # A table may come from Windows.
        self._lower_case = self._text.lower()  # Three times faster than re.IGNORECASE.
        self._offsets = offsets_of([len(line) for line in lines])

    def matching(self, *patterns: str) -> dict[int, str]:
        """The rows that match any pattern, each with the part of its path that did."""
        found: dict[int, str] = {}
        for pattern in patterns:
            text = self._lower_case if pattern.islower() else self._text
            matches = list(re.finditer(pattern.encode(), text, re.MULTILINE))
            rows = np.searchsorted(self._offsets, [match.start() for match in matches], side="right") - 1
            for row, match in zip(rows.tolist(), matches, strict=True):
                found.setdefault(row, self._text[match.start() : match.end()].decode().removeprefix("/"))
        return found
