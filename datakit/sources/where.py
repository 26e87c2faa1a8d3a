"""--where: which rows of the tables pass an SQL expression.

The scan saves the columns that the expression names. Before the work is divided they are tested, and each extent is
given one bit for each of its rows. So no task needs polars. It runs in a process of its own, because its threads do not
survive a fork, and because it then loads while the tokenizer does.
"""

import itertools
import os
import pickle
import re
import subprocess
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec.structs import replace
from numpy.typing import NDArray

from datakit.arrays.ragged import to_numpy
from datakit.errors import DatakitError, UsageError, suggest
from datakit.sources import columns, extras, partitions, streams
from datakit.sources.formats import FORMATS, reader_of
from datakit.sources.inputs import Extent, Input
from datakit.sources.scanning import read_spool
from datakit.sources.settings import SourceSettings
from datakit.wording import first_line

_MOST_FILES_SEARCHED = 20
_EXTENTS_AT_ONCE = 8
_QUOTED = re.compile(r"""'[^']*'|"[^"]*\"""")
# Rows are tested a batch at a time, so the result of these would depend on where the batches end.
_AGGREGATES = r"over|avg|sum|min|max|count|median|quantile\w*|std\w*|var(?:iance|_samp)?|first|last"
_OVER_MANY_ROWS = re.compile(rf"\bselect\b|\b(?:{_AGGREGATES})\s*\(", re.IGNORECASE)


class Where:
    def __init__(self, expression: str) -> None:
        if _OVER_MANY_ROWS.search(_QUOTED.sub("", expression)):
            raise UsageError("--where tests each row alone, so it takes no aggregate, window or subquery.")
        self.expression = expression
        program = os.path.join(os.path.dirname(__file__), "where_process.py")
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", program],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"POLARS_MAX_THREADS": "1"},
            start_new_session=True,  # Ctrl-C is not for it. It ends with its input.
        )
        weakref.finalize(self, _end, self._process, os.getpid())

    def _ask(self, request: Any) -> tuple[Any, str | None]:
        try:
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
            answer, error = pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError):
            raise DatakitError("--where: polars ended without an answer. Check that it is installed.") from None
        return answer, error and first_line(Exception(error))

    def check(self, tables: Sequence[Input], settings: SourceSettings) -> tuple[str, ...]:
        """The columns that the expression names. Raises if it is wrong for the tables, as far as their starts show."""
        names, error = self._ask(self.expression)
        if error or not names:
            raise UsageError(
                f"--where cannot be {self.expression!r}: {error or 'it names no column'}. "
                """Write a condition in SQL, such as "stars >= 5 AND licence = 'MIT'"."""
            )
        found, is_typed = _search_columns(tables, set(names), settings)
        for name in names:
            if name not in found:
                close = suggest(name, found) if found else ""
                way_out = close if close.startswith("Did") else "Put a text in 'single quotes'."
                problem = f'no column "{name}" in {tables[0].name} (found: {columns.listed(found)})'
                raise DatakitError(f"--where: {problem}. {way_out}")
        if is_typed and not any(pa.types.is_null(found[name]) for name in names):
            self.test([pa.RecordBatch.from_arrays([pa.nulls(1, found[name]) for name in names], names)])
        return tuple(names)

    def judge(self, input: Input, extents: list[Extent], spool: str, types: pa.Schema) -> list[Extent]:
        """The extents of one scanned table, each with the bits of its rows that pass."""
        known = extras.named(types, extras.TESTED)
        fields = {extras.TESTED + name: pa.field(name, pa.null()) for name in input.tested} | known
        schema = pa.schema(fields.values())
        judged = []
        for start in range(0, len(extents), _EXTENTS_AT_ONCE):
            some = extents[start : start + _EXTENTS_AT_ONCE]
            saved = [list(read_spool(spool, *extent.tested or (0, 0))) for extent in some]
            batches = [
                pa.RecordBatch.from_arrays(extras.conform(batch, input, fields), schema=schema)
                for batch in itertools.chain.from_iterable(saved)
            ]
            passes = self.test(batches) if batches else np.zeros(0, bool)
            for extent, own in zip(some, saved, strict=True):
                count = sum(map(len, own))
                judged.append(replace(extent, passes=((count, np.packbits(passes[:count]).tobytes()),)))
                passes = passes[count:]
        return judged

    def test(self, batches: Sequence[pa.RecordBatch]) -> NDArray[np.bool_]:
        """Which rows pass. One for which the expression is null does not."""
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, batches[0].schema) as writer:
            for batch in batches:
                writer.write_batch(batch)
        answer, error = self._ask((self.expression, sink.getvalue().to_pybytes()))
        if error:
            types = ", ".join(f"{field.name} is {field.type}" for field in batches[0].schema).replace("large_", "")
            raise DatakitError(f"--where: {error} ({types}). Mend the expression, or convert with TRY_CAST.")
        return np.concatenate([to_numpy(batch.column(0)) for batch in pa.ipc.open_stream(answer)]).astype(bool)


def _end(process: Any, owner: int) -> None:
    if os.getpid() == owner:  # Not a forked worker, which only has a copy of the pipes.
        process.kill()
        process.communicate()


def _search_columns(
    tables: Sequence[Input], names: set[str], settings: SourceSettings
) -> tuple[dict[str, pa.DataType], bool]:
    """The tables' columns, as far as it takes to find these, and whether their types are known and final."""
    found: dict[str, pa.DataType] = {}
    spread = tables[:: max(len(tables) // _MOST_FILES_SEARCHED, 1)]
    for number, input in enumerate(spread):
        found = dict.fromkeys(partitions.of(input), pa.null()) | found
        try:
            for field in reader_of(input).fields(streams.streamed(input), settings):
                found.setdefault(field.name, field.type)
                if names <= found.keys():
                    return found, number == 0 and FORMATS[input.format].is_typed
        except streams.Damaged:  # It is for the scan to report, and may hide the columns.
            return dict.fromkeys(itertools.chain(found, names), pa.null()), False
    return found, False
