"""A few of the documents that were dropped for each reason."""

import msgspec
import numpy as np
import pyarrow as pa

from datakit import storage
from datakit.arrays.ragged import to_numpy
from datakit.errors import DatakitError
from datakit.inspecting.rows import WAY_OUT
from datakit.shards.output import DROPPED, Output

_SAMPLES_FOR_REASON = 3
_MOST_GROUPS = 32  # Of the table's row groups. A rare reason in a huge table may then have no sample.


class Dropped(msgspec.Struct):
    count: int
    samples: list[dict[str, str | None]]  # Rows of the table, without their reason.

    @property
    def samples_lacking(self) -> int:
        return min(_SAMPLES_FOR_REASON, self.count) - len(self.samples)


def dropped_samples(output: Output, seed: int) -> dict[str, Dropped]:
    """By reason, the commonest first."""
    found = {reason: Dropped(count, []) for reason, count in output.manifest.dropped.items() if count}
    if found:
        try:
            _add_samples(output.path(DROPPED), found, np.random.default_rng(seed))
        except (pa.ArrowException, OSError, KeyError) as error:
            raise DatakitError(f"{output.path(DROPPED)}: missing or damaged ({error}). {WAY_OUT}") from None
    return found


def _add_samples(path: str, found: dict[str, Dropped], rng: np.random.Generator) -> None:
    """Look at the reasons of random row groups, and read a whole group only if it has a reason that lacks samples."""
    import pyarrow.parquet as pq

    with storage.open_read(path) as file:
        table = pq.ParquetFile(file, read_dictionary=["reason"])
        for group in rng.permutation(table.num_row_groups)[:_MOST_GROUPS].tolist():
            if not any(entry.samples_lacking for entry in found.values()):
                return
            reasons = table.read_row_group(group, ["reason"], use_threads=False)["reason"].combine_chunks()
            chosen = []
            for code, reason in enumerate(reasons.dictionary.to_pylist()):
                rows = rng.permutation(np.flatnonzero(to_numpy(reasons.indices) == code))
                lacking = found[reason].samples_lacking if reason in found else 0
                chosen += [(reason, row) for row in rows[:lacking]]
            if chosen:
                listed = table.read_row_group(group, use_threads=False).drop_columns("reason")
                for reason, row in chosen:
                    found[reason].samples += listed.slice(row, 1).to_pylist()
