"""The formats that shards are exported to. Each is a function that lists the files to write for an output."""

import functools
import json
import re
import shutil
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from datakit import storage
from datakit.arrays.ragged import offsets_of, to_arrow
from datakit.errors import DatakitError
from datakit.exporting.card import dataset_card
from datakit.exporting.writing import ExportFile, ExportPlan, text_file
from datakit.shards.examples import IGNORED, Examples, id_dtype
from datakit.shards.files import RowShape, read_rows
from datakit.shards.manifest import ALL_KINDS, TOKEN_KINDS, OutputKind, Shard
from datakit.shards.output import (
    MAKE_AGAIN,
    MANIFEST,
    SAVED_TOKENIZER_FILES,
    TOKENIZER,
    Output,
    TokenOutput,
    check_checksum,
    check_side_files,
    datasets_files,
)

_COPY_BYTES = 8 << 20

_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # The magic, the version, the type's code, and the lengths of two arrays.
_MEGATRON_MAGIC = b"MMIDIDX"
_MEGATRON_VERSION = 1
_MEGATRON_TYPE_CODES = {2: 8, 4: 4}  # By the bytes of an id: uint16, and int32 since Megatron has no uint32.

_PADDED_COLUMNS = {
    "input_ids": pa.int32(),
    "attention_mask": pa.int8(),
    "labels": pa.int32(),
    "position_ids": pa.int32(),
}
_PADDED_BATCH_TOKENS = 1 << 18

_ROW_GROUP_TOKENS = 1 << 22  # The hub's viewer reads one row group at a time.


def plan_megatron(output: TokenOutput) -> ExportPlan:
    """Megatron's indexed dataset: for each split, the ids end to end in `.bin`, and each example's place in `.idx`."""
    if output.manifest.labels:
        raise DatakitError(
            f"{output.path(MANIFEST)}: this data has labels, and Megatron's format has none, so it would train on the "
            "tokens that they leave out, such as the user's side of a chat. Train with datakit.PackedDataset, or use "
            "--to parquet."
        )
    splits = [_MegatronSplit(output, split) for split in output.splits]
    ids = [ExportFile(f"{split.name}.bin", split.write_ids) for split in splits]
    indexes = [ExportFile(f"{split.name}.idx", split.write_index) for split in splits]
    return ExportPlan(ids + _tokenizer_files(output), indexes)


class _MegatronSplit:
    """Writing the ids collects the examples' lengths, from which the index is then written."""

    def __init__(self, output: TokenOutput, name: str) -> None:
        self.name = name
        self._output = output
        self._lengths = [np.empty(0, "<i4")]

    def write_ids(self, file: IO[bytes]) -> None:
        for batch in _batches(self._output, self._output.shards(self.name)):
            ids = Examples.from_batch(batch).ids
            file.write(ids.values.view(np.uint8).data)
            self._lengths.append(ids.lengths.astype("<i4"))

    def write_index(self, file: IO[bytes]) -> None:
        """Each example is one sequence and one document."""
        lengths = np.concatenate(self._lengths)
        id_bytes = id_dtype(self._output.manifest.tokenizer.vocab_size).itemsize
        byte_offsets = (offsets_of(lengths)[:-1] * id_bytes).astype("<i8")
        document_offsets = np.arange(len(lengths) + 1, dtype="<i8")
        code = _MEGATRON_TYPE_CODES[id_bytes]
        file.write(_MEGATRON_HEADER.pack(_MEGATRON_MAGIC, _MEGATRON_VERSION, code, len(lengths), len(document_offsets)))
        for array in (lengths, byte_offsets, document_offsets):
            file.write(array.tobytes())


def plan_padded(output: TokenOutput) -> ExportPlan:
    """One example in each row, padded to one length, in the layout of `datasets.save_to_disk`."""
    manifest = output.manifest
    if manifest.kind == "packed":
        raise DatakitError(
            f"{output.folder}: holds packed rows. With an attention mask, the examples in a row would attend to each "
            "other. Train on this folder with datakit.PackedDataset and datakit.collate, which need no export, or "
            "export examples that were made without packing."
        )
    data = [ExportFile(shard.file, functools.partial(_write_padded, output, shard)) for shard in manifest.shards]
    files = datasets_files(output, f"-padded-{manifest.seq_len}-{manifest.tokenizer.padding_id}")
    entries = [text_file(name, json.dumps(value)) for name, value in files.items()]
    return ExportPlan(data + _tokenizer_files(output), entries)


def _write_padded(output: TokenOutput, shard: Shard, file: IO[bytes]) -> None:
    seq_len = output.manifest.seq_len
    schema = pa.schema([(name, pa.list_(kind, seq_len)) for name, kind in _PADDED_COLUMNS.items()])
    step = max(_PADDED_BATCH_TOKENS // seq_len, 1)
    with pa.ipc.new_stream(file, schema) as writer:
        for batch in _batches(output, [shard]):
            for start in range(0, len(batch), step):
                examples = Examples.from_batch(batch[start : start + step])
                columns = _pad(examples, seq_len, output.manifest.tokenizer.padding_id)
                writer.write_batch(pa.RecordBatch.from_arrays(columns, schema=schema))


def _pad(examples: Examples, seq_len: int, pad_id: int) -> list[pa.Array]:
    """The same ids, labels and positions as the Loader gives. The mask comes from the lengths, never from the ids."""
    places = np.arange(seq_len, dtype=np.int32)
    lengths = examples.ids.lengths.astype(np.int32)[:, None]
    mask = places < lengths
    ids = np.full(mask.shape, pad_id, np.int32)
    ids[mask] = examples.ids.values
    labels = np.full(mask.shape, IGNORED, np.int32)
    labels[mask] = examples.ids.values if examples.labels is None else examples.labels
    labels[:, 0] = IGNORED
    positions = np.where(mask, places, places - lengths)
    columns = (ids, mask.view(np.int8), labels, positions)
    return [pa.FixedSizeListArray.from_arrays(to_arrow(column.reshape(-1)), seq_len) for column in columns]


def plan_parquet(output: Output) -> ExportPlan:
    """Parquet files and a dataset card, in the layout of a dataset repository on the Hugging Face hub."""
    data = []
    split_rows = {}
    for split, hub_name in _hub_names(output.splits).items():
        shards = output.shards(split)
        split_rows[hub_name] = sum(shard.rows for shard in shards)
        for number, shard in enumerate(shards):
            name = f"data/{hub_name}-{number:05d}-of-{len(shards):05d}.parquet"
            if isinstance(output, TokenOutput):
                data.append(ExportFile(name, functools.partial(_write_parquet, output, shard)))
            else:
                data.append(ExportFile(name, functools.partial(_copy, output.path(shard.file), shard.checksum)))
    card = text_file("README.md", dataset_card(output.manifest, split_rows, _column_names(output)))
    return ExportPlan(data + _tokenizer_files(output), [card])


def _hub_names(splits: list[str]) -> dict[str, str]:
    """The hub allows only letters, digits and underscores in a split's name."""
    names: dict[str, str] = {}
    for split in splits:
        name = re.sub(r"\W", "_", split)
        while name != split and (name in splits or name in names.values()):
            name += "_"
        names[split] = name
    return names


def _column_names(output: Output) -> list[str]:
    """Cleaned documents keep the other columns of their sources, which the manifest does not list."""
    if isinstance(output, TokenOutput):
        return list(RowShape.of(output.manifest).schema.names)
    path = output.path(output.manifest.shards[0].file)
    try:
        with storage.open_read(path) as file:
            return list(pq.read_schema(file).names)
    except (OSError, pa.ArrowException):
        raise DatakitError(f"{path}: missing or damaged. {MAKE_AGAIN}") from None


def _write_parquet(output: TokenOutput, shard: Shard, file: IO[bytes]) -> None:
    table = pa.Table.from_batches(list(_batches(output, [shard])))
    group_rows = max(_ROW_GROUP_TOKENS // output.manifest.seq_len, 1)
    pq.write_table(table, file, group_rows, compression="zstd", write_statistics=False, write_page_index=True)


class ExportFormat(NamedTuple):
    kinds: tuple[OutputKind, ...]  # The kinds of output that it takes.
    plan: Callable[..., ExportPlan]


EXPORT_FORMATS = {
    "megatron": ExportFormat(TOKEN_KINDS, plan_megatron),
    "padded": ExportFormat(TOKEN_KINDS, plan_padded),
    "parquet": ExportFormat(ALL_KINDS, plan_parquet),
}


def check_shards(output: Output) -> None:
    """Read every shard as an export would, and raise for the first that is damaged."""
    for shard in output.manifest.shards:
        path = output.path(shard.file)
        if isinstance(output, TokenOutput):
            read_rows(path, shard, RowShape.of(output.manifest))
        else:
            check_checksum(path, storage.checksum(path), shard.checksum)


def _batches(output: TokenOutput, shards: Iterable[Shard]) -> Iterator[pa.RecordBatch]:
    for shard in shards:
        yield from read_rows(output.path(shard.file), shard, RowShape.of(output.manifest))


def _tokenizer_files(output: Output) -> list[ExportFile]:
    """Every export of ids has a copy of their tokenizer, which may have sentinels that the original lacks."""
    check_side_files(output, only=TOKENIZER)
    present = storage.list_names(output.path(TOKENIZER))
    names = [f"{TOKENIZER}/{name}" for name in present if name in SAVED_TOKENIZER_FILES]
    return [ExportFile(name, functools.partial(_copy, output.path(name), None)) for name in names]


def _copy(path: str, checksum: str | None, file: storage.NewFile) -> None:
    if not storage.exists(path):
        raise DatakitError(f"{path}: is missing. {MAKE_AGAIN}")
    with storage.open_read(path) as original:
        shutil.copyfileobj(original, file, _COPY_BYTES)
    if checksum is not None:
        check_checksum(path, file.checksum, checksum)
