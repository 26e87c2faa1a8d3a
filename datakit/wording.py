"""Small helpers for messages and summaries."""

from collections.abc import Sequence

from datakit.errors import printable

_NAMES_SHOWN = 3


def counted(count: int, noun: str) -> str:
    """The number with its noun: "1 row", "1,200 rows"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in a message of ours."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def aligned(lines: Sequence[tuple[str, str]]) -> str:
    """Labels and their texts, in two columns."""
    width = max(len(label) for label, _ in lines)
    return "\n".join(one_line(f"{label:<{width}}  {text}") for label, text in lines)


def one_line(text: str) -> str:
    """A name may hold a line break, and must not start a line of its own."""
    return printable(text).replace("\n", "\\n")


def first_names(names: Sequence[str]) -> str:
    """Enough of a folder's names for its owner to know it."""
    listed = ", ".join(names[:_NAMES_SHOWN])
    return f"{listed}, ..." if len(names) > _NAMES_SHOWN else listed
