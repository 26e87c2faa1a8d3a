"""The group of `make bench` for tables that hold a repository in each row, as The Stack v3 does."""

from benchmarks.bench import Bench
from benchmarks.rows import Rows, shown

_TIMES = 3  # Copies of the corpus, so that start-up does not hide the cost of reading.
_ROW_BYTES = 1_500_000_000  # The largest row that has been reported of The Stack v3.


def stack(bench: Bench, times: int = _TIMES, row_bytes: int = _ROW_BYTES) -> Rows:
    tables = [bench.corpora.stack(times, is_nested) for is_nested in (False, True)]
    flat, nested = bench.medians(*map(bench.infill_packed, tables))
    ratio = f"{nested.seconds / flat.seconds:.2f} times as long as the same files in a flat table"
    yield "a repository in each row", f"{shown(nested)}; {ratio} ({flat.seconds:.2f} s)"

    large = bench.infill_packed(bench.corpora.one_large_row(row_bytes), "--workers", 1)()
    yield f"one row of {row_bytes / 1e9:.1f} GB", f"{shown(large)}; {large.memory / row_bytes:.2f} times its size"

    first = bench.infill_packed(tables[1], "--limit", 1000)()
    yield "`--limit 1000`", f"{shown(first)}; {first.seconds / nested.seconds:.2f} times as long as the whole table"
