"""--where: which documents pass an SQL condition. polars evaluates it, and is imported only when the flag is given."""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from datakit.errors import DatakitError, UsageError, suggest
from datakit.sources import columns, hub
from datakit.sources.inputs import Damaged, Input
from datakit.sources.settings import SourceSettings
from datakit.wording import first_line

# Every document has these, in a folder too. A table's column of the same name comes first.
OWN_COLUMNS = ("source", "content", "path", "repository", "language", "commit", "license")

_MOST_FILES_SEARCHED = 20
_QUOTED = r"""'[^']*'|"[^"]*\""""
_TOKEN = re.compile(rf"{_QUOTED}|--.*\n?|/\*(?s:.*?)\*/|\w+|\s+|.")
# Rows are tested a batch at a time, so the result of these would depend on where the batches end.
_AGGREGATES = r"over|avg|sum|min|max|count|median|quantile\w*|std\w*|var(?:iance|_samp)?|first|last"
_OVER_MANY_ROWS = re.compile(rf"\bselect\b|\b(?:{_AGGREGATES})\s*\(", re.IGNORECASE)
_ERRORS = (Exception, pl.exceptions.PanicException)


@functools.lru_cache(maxsize=1)
def _parsed(condition: str) -> Any:
    if _OVER_MANY_ROWS.search(re.sub(_QUOTED, "", condition)):
        raise UsageError("--where tests each row alone, so it takes no aggregate, window or subquery.")
    try:
        expression = pl.sql_expr(_balanced(iter(_TOKEN.findall(condition))))
        problem = "" if expression.meta.root_names() else "it names no column"
    except _ERRORS as error:
        problem = first_line(error)
    if problem:
        raise UsageError(
            f"--where cannot be {condition!r}: {problem}. "
            """Write a condition in SQL, such as "stars >= 5 AND license = 'MIT'"."""
        )
    return expression


def _balanced(tokens: Iterator[str], is_nested: bool = False) -> str:
    """The condition with brackets that make each long chain of OR or AND a shallow tree.

    polars takes cubic time in the depth of an expression: 8 s for a chain of 600.
    """
    parts: list[str] = []
    for token in tokens:
        if token == ")" and is_nested:
            return _grouped(parts, "or") + ")"
        parts.append("(" + _balanced(tokens, is_nested=True) if token == "(" else token)
    return _grouped(parts, "or")


def _grouped(parts: list[str], operator: str) -> str:
    words = [part.lower() for part in parts]
    places = [place for place, word in enumerate(words) if word == operator]
    # Around these words, the operator does not simply join two conditions.
    if {",", "case", "as", "["}.intersection(words) or (operator == "and" and "between" in words):
        return "".join(parts)
    if not places:
        return _grouped(parts, "and") if operator == "or" else "".join(parts)
    middle = places[len(places) // 2]
    return f"({_grouped(parts[:middle], operator)}\n) {operator} ({_grouped(parts[middle + 1 :], operator)}\n)"


def check(condition: str, tables: Sequence[Input], settings: SourceSettings) -> tuple[str, ...]:
    """The columns that the condition names. Raises if it is wrong for the sources, as far as their starts show."""
    names = tuple(dict.fromkeys(_parsed(condition).meta.root_names()))
    wanted = set(names).difference(OWN_COLUMNS)
    found: dict[str, None] = {}
    try:
        for input in tables[:: max(len(tables) // _MOST_FILES_SEARCHED, 1)]:
            if wanted <= found.keys():
                break
            for name in columns.search(hub.streamed(input), settings):
                found[name] = None
                if wanted <= found.keys():
                    break
    except Damaged:  # It is for the scan to report, and may hide the columns.
        return names
    for name in names:
        if name in wanted and name not in found:
            close = suggest(name, {*found, *OWN_COLUMNS})
            way_out = close if close.startswith("Did") else "Put a text in 'single quotes'."
            place = tables[0].name if tables else "source files"
            raise DatakitError(
                f'--where: no column "{name}" in {place} (found: {columns.listed(found or OWN_COLUMNS)}). {way_out}'
            )
    return names


def passes(condition: str, batch: pa.RecordBatch, tested: Mapping[str, pa.Array]) -> NDArray[np.bool_]:
    """Which documents pass. `tested` are their table's columns. One for which the condition is null does not pass."""
    expression = _parsed(condition)
    frame = {}
    for name in expression.meta.root_names():
        series = pl.from_arrow(tested.get(name, pa.nulls(len(batch))))
        if name in OWN_COLUMNS and series.dtype in (pl.String, pl.Null):
            series = series.cast(pl.String).fill_null(pl.from_arrow(batch[name]))
        frame[name] = series
    try:
        verdicts = pl.DataFrame(frame).select(expression).to_series()
        if verdicts.dtype not in (pl.Boolean, pl.Null):
            raise TypeError(f"it gives {verdicts.dtype}, not true or false")
    except _ERRORS as error:
        cause = f"no field {first_line(error)}" if "StructField" in type(error).__name__ else first_line(error)
        types = ", ".join(f"{name} is {str(series.dtype).lower()}" for name, series in frame.items())
        raise DatakitError(f"--where: {cause} ({types}). Mend the condition, or convert with TRY_CAST.") from None
    return verdicts.cast(pl.Boolean).fill_null(False).to_numpy()
