"""What a rule for finding credentials consists of."""

import enum
import functools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

PRIVATE_KEY = "PRIVATE_KEY"
TOKEN = "TOKEN"
PASSWORD = "PASSWORD"
EMAIL = "EMAIL"


class Syntax(enum.Enum):
    """What a word without quotes means in a document, and so how a placeholder must be written there."""

    CODE = enum.auto()  # It is a variable, except in a string or a comment.
    CONFIGURATION = enum.auto()  # It is a literal.
    SHELL = enum.auto()  # It is a literal, and an angle bracket redirects.
    MARKUP = enum.auto()  # An angle bracket opens a tag.
    UNKNOWN = enum.auto()


class Found(NamedTuple):
    start: int
    stop: int
    kind: str


class Rule(NamedTuple):
    """Hyperscan looks for `hints` in every document, and `find` reads only the lines around each match.

    `find` gets one character for each byte of UTF-8, and text in which escapes such as `\\"` are already undone.
    The hints get the text as it is stored, so they must allow for backslashes.
    """

    hints: Sequence[str]
    find: Callable[[str, Syntax], Iterable[Found]]
    reads_whole_document: bool = False


@functools.cache
def regex(pattern: str) -> re.Pattern[str]:
    """Compiled on first use, since most runs need few of the patterns."""
    return re.compile(pattern, re.ASCII)
