"""Rows of one length with masks, labels and positions, laid out as `datasets.save_to_disk` would."""

import functools
import json
from typing import IO

import numpy as np
import pyarrow as pa

from datakit.arrays.ragged import from_column, to_arrow
from datakit.exporting.files import File, Plan, batches, text_file, tokenizer_files
from datakit.shards.examples import Examples
from datakit.shards.manifest import Shard
from datakit.shards.output import TokenOutput, datasets_files
from datakit.shards.schema import IGNORED

KINDS = ("examples", "packed")

_COLUMNS = {"input_ids": pa.int32(), "attention_mask": pa.int8(), "labels": pa.int32(), "position_ids": pa.int32()}
_TOKENS_A_BATCH = 1 << 18


def plan(output: TokenOutput) -> Plan:
    data = [File(shard.file, functools.partial(_write, output, shard)) for shard in output.manifest.shards]
    files = datasets_files(output, f"-padded-{output.manifest.seq_len}-{output.manifest.tokenizer.padding_id}")
    entries = [text_file(name, json.dumps(value)) for name, value in files.items()]
    return Plan(data + tokenizer_files(output), entries)


def _write(output: TokenOutput, shard: Shard, file: IO[bytes]) -> None:
    seq_len = output.manifest.seq_len
    schema = pa.schema([(name, pa.list_(kind, seq_len)) for name, kind in _COLUMNS.items()])
    step = max(_TOKENS_A_BATCH // seq_len, 1)
    with pa.ipc.new_stream(file, schema) as writer:
        for batch in batches(output, [shard]):
            for start in range(0, len(batch), step):
                columns = _pad(batch[start : start + step], seq_len, output.manifest.tokenizer.padding_id)
                writer.write_batch(pa.RecordBatch.from_arrays(columns, schema=schema))


def _pad(batch: pa.RecordBatch, seq_len: int, pad_id: int) -> list[pa.Array]:
    """The same ids, labels and positions as the Loader gives. Padding is told by its place, never by its id."""
    examples = Examples.from_batch(batch)
    values = examples.ids.values
    starts = examples.ids.offsets[:-1]
    lengths = examples.ids.lengths
    trained = (values if examples.labels is None else examples.labels).astype(np.int32)
    trained[starts[lengths > 0]] = IGNORED

    row_lengths = from_column(batch["input_ids"]).lengths.astype(np.int32)
    positions = np.arange(seq_len, dtype=np.int32) - row_lengths[:, None]  # Padding counts from 0, like an example.
    mask = positions < 0
    positions[mask] = np.arange(len(values)) - np.repeat(starts, lengths)
    ids = np.full(mask.shape, pad_id, np.int32)
    ids[mask] = values
    labels = np.full(mask.shape, IGNORED, np.int32)
    labels[mask] = trained
    columns = (ids, mask.view(np.int8), labels, positions)
    return [pa.FixedSizeListArray.from_arrays(to_arrow(column.reshape(-1)), seq_len) for column in columns]
