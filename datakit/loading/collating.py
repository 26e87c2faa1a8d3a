"""Turning packed rows into the keywords with which a transformers model keeps their examples apart.

The masks that transformers builds need `position_ids` that restart at each example, no `attention_mask`, and no cache.
FlashAttention needs the examples' boundaries instead, and convolution and state-space layers need each token's example
number. `collate` gives all of these, so it need not know the model.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from datakit.arrays.kernels import Array
from datakit.arrays.ragged import offsets_of
from datakit.errors import DatakitError
from datakit.shards.examples import IGNORED


def collate(items: Sequence[Mapping[str, Any]] | Mapping[str, Any]) -> dict[str, Any]:
    """The keywords for a transformers model: `model(**datakit.collate(items))`.

    It takes items of a PackedDataset, or a batch of the Loader. Each example gets the loss that it would have alone.
    The tensors have one row for each item, padded to the longest.
    """
    import torch

    if isinstance(items, Mapping):
        items = _rows_of(items)
    if not len(items):
        raise DatakitError("datakit.collate got no rows. Pass a list of items of a datakit.PackedDataset.")
    positions = [_positions(item) for item in items]
    shape = (len(items), max(map(len, positions)))
    input_ids = np.zeros(shape, np.int64)  # Any id will do as padding: nothing attends to it, and it has no label.
    labels = np.full(shape, IGNORED, np.int64)
    position_ids = np.empty(shape, np.int64)
    for row, (item, own_positions) in enumerate(zip(items, positions, strict=True)):
        size = len(own_positions)
        input_ids[row, :size] = item["input_ids"]
        labels[row, :size] = item.get("labels", item["input_ids"])
        position_ids[row, :size] = own_positions
        position_ids[row, size:] = np.arange(shape[1] - size)  # The padding is one more example.
    is_first = position_ids == 0
    labels[is_first] = IGNORED

    lengths = example_lengths(position_ids.reshape(-1))
    boundaries = torch.from_numpy(offsets_of(lengths).astype(np.int32))
    example_numbers = is_first.cumsum(dtype=np.int32).reshape(shape) - 1
    return {
        "input_ids": torch.from_numpy(input_ids),
        "labels": torch.from_numpy(labels),
        "position_ids": torch.from_numpy(position_ids),
        "seq_idx": torch.from_numpy(example_numbers),
        "cu_seq_lens_q": boundaries,
        "cu_seq_lens_k": boundaries,
        "max_length_q": int(lengths.max()),
        "max_length_k": int(lengths.max()),
        "use_cache": False,
    }


def _rows_of(batch: Mapping[str, Any]) -> list[dict[str, Any]]:
    ids = batch.get("input_ids", ())
    if len(ids) and np.ndim(ids[0]) == 0:
        raise DatakitError("datakit.collate got one row. Pass a list of rows.")
    return [{name: values[row] for name, values in batch.items()} for row in range(len(ids))]


def _positions(item: Mapping[str, Any]) -> Array:
    """Each token's position in its example. Trainer may have removed either of the two keys that tell."""
    keys = item.keys() if isinstance(item, Mapping) else ()
    if "position_ids" in keys:
        positions = np.asarray(item["position_ids"])
    elif "seq_lengths" in keys:
        positions = np.concatenate([np.arange(length) for length in np.asarray(item["seq_lengths"])])
    else:
        raise DatakitError(
            "datakit.collate got a row that does not say where its examples start. Pass a list of items of a "
            "datakit.PackedDataset, and leave its format as it is."
        )
    if len(positions) != len(item["input_ids"]):
        raise DatakitError(
            f"datakit.collate got a row of {len(item['input_ids']):,} tokens whose examples add up to "
            f"{len(positions):,}. Use a datakit.PackedDataset, and do not truncate or pad its rows."
        )
    return positions


def example_lengths(positions: Array) -> Array:
    """The lengths of the examples whose tokens have these positions."""
    return np.diff(np.flatnonzero(positions == 0), append=len(positions))
