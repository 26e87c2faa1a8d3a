"""The rows of an output as a dataset for someone else's trainer."""

import os
from collections import UserDict
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa

from datakit.arrays.ragged import to_arrow
from datakit.errors import DatakitError, require
from datakit.loading.collating import example_lengths
from datakit.loading.reader import RowReader
from datakit.shards.output import open_tokens

datasets = require("datasets", "hub")

_USE_COLLATE = (
    "The rows of a datakit.PackedDataset need datakit.collate, or their examples would attend to each other. Pass "
    "data_collator=datakit.collate to a Trainer, or collate_fn=datakit.collate to a DataLoader."
)


class PackedDataset(datasets.Dataset):  # type: ignore[name-defined]
    """The rows of an output folder or URL, in stored order. Use it with `datakit.collate`.

    An item has one row's `input_ids`, `labels` and `position_ids`, without padding, and its examples' `seq_lengths`.

    It is a `datasets.Dataset` because TRL takes no other class. Its table holds only the rows' numbers, and a
    transform reads the rows, so `select`, `shuffle` and `train_test_split` work and copy no tokens.
    """

    def __init__(self, path: str | os.PathLike[str], split: str = "train") -> None:
        output = open_tokens(path)
        reader = RowReader([output], split)
        numbers = np.arange(reader.rows, dtype=np.min_scalar_type(reader.rows))
        # Trainer removes every column that is not named like one of the model's arguments.
        table = pa.Table.from_arrays([to_arrow(numbers)], ["input_ids"])
        super().__init__(table, fingerprint=f"{output.fingerprint(split)}-rows")
        self.set_transform(_ReadRows(reader))


class _ReadRows:
    """The transform from row numbers to rows. A batch's rows are read together, so from a URL they come in parallel."""

    def __init__(self, reader: RowReader) -> None:
        self._reader = reader

    def __call__(self, table: Mapping[str, list[int]]) -> dict[str, list[Any]]:
        if list(table) != ["input_ids"] or not all(isinstance(number, int) for number in table["input_ids"]):
            raise DatakitError(
                "The rows of a datakit.PackedDataset cannot be changed with map or add_column. Change them in a "
                "collator that then calls datakit.collate."
            )
        batch = self._reader.read(np.array(table["input_ids"], np.int64))
        sizes = np.count_nonzero(batch["segment_ids"], axis=1)
        # Trainer's own collators all read this key, and it is never removed as unused. It comes first so that they
        # fail on it before they fail on anything else.
        rows: dict[str, list[Any]] = {"attention_mask": [_NeedsCollate()] * len(sizes)}
        for name in ("input_ids", "labels", "position_ids"):
            rows[name] = [row[:size].astype(np.int64) for row, size in zip(batch[name], sizes, strict=True)]
        rows["seq_lengths"] = [example_lengths(positions).tolist() for positions in rows["position_ids"]]
        return rows


class _NeedsCollate(UserDict[str, Any]):
    """Takes the place of an item's attention mask. Any collator that tries to pad or stack it gets a clear error.

    It is a mapping because a tokenizer's `pad` looks into those early, before it replaces errors with one of its own.
    """

    def _refuse(self, *_: object) -> NoReturn:
        raise DatakitError(_USE_COLLATE)

    __len__ = _refuse
    __getitem__ = _refuse
    __iter__ = _refuse

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _NeedsCollate)

    def __repr__(self) -> str:
        return "<none: use datakit.collate>"
