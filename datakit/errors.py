"""The errors that users see, and helpers for wording them."""

import logging
import re
from collections.abc import Iterable
from importlib import import_module
from types import ModuleType


class DatakitError(Exception):
    """A failure that the user can mend. The message names the thing, the cause and the way out."""


class UsageError(DatakitError):
    """A setting that is wrong whatever the data. Commands exit with status 2 on it."""


class InputChanged(DatakitError):
    """An input changed or went away while it was being read."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or all of them."""
    import difflib

    choices = sorted(known)
    close = difflib.get_close_matches(word, choices, n=1)
    if close:
        return f'Did you mean "{close[0]}"?'
    return f"Choose from: {', '.join(choices)}."


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise DatakitError(
            f'{error.name} is not installed. In a clone of datakit, run: pip install ".[{extra}]"'
        ) from None


_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with its control characters spelled out, so that a terminal shows them and does not obey them."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


class _Lines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        label = "warning: " if record.levelno >= logging.WARNING else ""
        return label + printable(record.getMessage())


def log_to_stderr(level: int) -> None:
    """Only for a process that datakit started. A user's program sets up its own logging."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Lines())
    log = logging.getLogger("datakit")
    log.addHandler(handler)
    log.setLevel(level)
    log.propagate = False


def log_only_errors() -> None:
    """For --quiet. This hides the progress bars too."""
    logging.getLogger("datakit").setLevel(logging.ERROR)
