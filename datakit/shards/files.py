"""Writing the Arrow and Parquet files of an output with their checksums, and reading shards back."""

import contextlib
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import pyarrow as pa

from datakit import storage
from datakit.arrays.ragged import from_column
from datakit.errors import DatakitError
from datakit.shards import row_index
from datakit.shards.examples import id_dtype, shard_schema
from datakit.shards.manifest import Shard, TokenManifest
from datakit.shards.output import MAKE_AGAIN, MANIFEST, WORK, check_checksum
from datakit.storage import Checksum

_ROW_GROUP_BYTES = 8 << 20


def shard_file(split: str, number: int, extension: str = "arrow") -> str:
    return f"{split}/data-{number:05d}.{extension}"


class ShardWriter(contextlib.ExitStack):
    """Writes `folder/file`. The file appears, and `shard` describes it, once the `with` block ends without an error.

    Its row index is written too, unless it is a scratch file.
    """

    def __init__(self, folder: str, file: str, split: str, schema: pa.Schema) -> None:
        super().__init__()
        self.shard = Shard(file, split)
        self._folder = folder
        self._has_index = not file.startswith(f"{WORK}/")
        self._index = bytearray()
        self._sink = self.enter_context(storage.create(storage.join(folder, file)))
        self._stream = pa.ipc.new_stream(pa.PythonFile(self._sink, "w"), schema)
        self.push(self._end_stream)

    def write(self, batch: pa.RecordBatch) -> None:
        self._stream.write_batch(batch)
        if self._has_index:
            self._index += row_index.index_entries(batch)
        packed = "seq_lengths" in batch.schema.names
        self.shard.rows += len(batch)
        self.shard.examples += len(from_column(batch["seq_lengths"]).values) if packed else len(batch)
        self.shard.tokens += len(from_column(batch["input_ids"]).values)

    def _end_stream(self, error_type: object, *_: object) -> None:
        if error_type is not None:
            return
        self._stream.close()
        self.shard.bytes = self._sink.size
        self.shard.checksum = self._sink.checksum
        if self._index:
            storage.write_bytes(storage.join(self._folder, row_index.index_file(self.shard)), bytes(self._index))


def write_shard(folder: str, file: str, split: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> Shard:
    with ShardWriter(folder, file, split, schema) as writer:
        for batch in batches:
            writer.write(batch)
    return writer.shard


class ParquetWriter(contextlib.ExitStack):
    """Gathers batches into row groups. The file appears once the `with` block ends without an error.

    `file` then has its size and checksum. The `options` are those of pyarrow's writer.
    """

    def __init__(self, path: str, schema: pa.Schema, row_group_bytes: int = _ROW_GROUP_BYTES, **options: Any) -> None:
        import pyarrow.parquet as pq

        super().__init__()
        self.file = self.enter_context(storage.create(path))
        self._writer = pq.ParquetWriter(pa.PythonFile(self.file, "w"), schema, **options)
        self._row_group_bytes = row_group_bytes
        self._waiting: list[pa.RecordBatch] = []
        self._waiting_bytes = 0
        self.push(self._end_file)

    def write(self, batch: pa.RecordBatch) -> None:
        if not len(batch):
            return
        self._waiting.append(batch)
        self._waiting_bytes += batch.nbytes
        if self._waiting_bytes >= self._row_group_bytes:
            self._end_row_group()

    def _end_row_group(self) -> None:
        if self._waiting:
            self._writer.write_table(pa.Table.from_batches(self._waiting))
        self._waiting = []
        self._waiting_bytes = 0

    def _end_file(self, error_type: object, *_: object) -> None:
        if error_type is not None:
            with contextlib.suppress(OSError):  # Left open, it would write to a closed file when it is collected.
                self._writer.close()
            return
        with self._writer:
            self._end_row_group()


def read_shard(path: str, shard: Shard, check: bool = False) -> list[pa.RecordBatch]:
    """A shard's record batches, memory-mapped if it is local. A remote one's checksum is always checked."""
    try:
        if storage.is_url(path):
            data = pa.py_buffer(storage.read_bytes(path))
        else:
            data = pa.memory_map(os.fsencode(path)).read_buffer()  # As bytes, since a name need not be UTF-8.
    except FileNotFoundError:
        raise DatakitError(f"{path}: this shard is missing. {MAKE_AGAIN}") from None
    if data.size != shard.bytes:
        raise DatakitError(f"{path}: has {data.size:,} bytes, and the manifest says {shard.bytes:,}. {MAKE_AGAIN}")
    if check or storage.is_url(path):
        check_checksum(path, str(Checksum(data)), shard.checksum)
    try:
        return list(pa.ipc.open_stream(data))
    except (pa.ArrowException, OSError) as error:
        raise DatakitError(f"{path}: damaged ({error}). {MAKE_AGAIN}") from None


class RowShape(NamedTuple):
    """What a manifest says of its rows. Unlike the manifest, it is small enough to send with every task."""

    schema: pa.Schema
    seq_len: int

    @classmethod
    def of(cls, manifest: TokenManifest) -> "RowShape":
        dtype = id_dtype(manifest.tokenizer.vocab_size)
        return cls(shard_schema(manifest.kind, dtype, manifest.labels), manifest.seq_len)


def read_rows(path: str, shard: Shard, shape: RowShape) -> list[pa.RecordBatch]:
    """A shard's record batches, checked against the manifest. If only their shape differs, the manifest is at fault."""
    batches = read_shard(path, shard, check=True)
    if not all(batch.schema.equals(shape.schema) for batch in batches):
        problem = "other columns"
    elif any(from_column(batch["input_ids"]).lengths.max(initial=0) > shape.seq_len for batch in batches):
        problem = "longer rows"
    elif sum(map(len, batches)) != shard.rows:
        problem = "another number of rows"
    else:
        return batches
    raise DatakitError(f"{path}: has {problem} than {MANIFEST} says. Copy that again, or make the output again.")


def finish_tokens(out: str, splits: list[str], manifest: TokenManifest) -> TokenManifest:
    """Sort the manifest's shards, and add their sums to its counts. An empty output gets one empty shard."""
    if not manifest.shards:
        schema = RowShape.of(manifest).schema
        manifest.shards = [write_shard(out, shard_file(splits[0], 0), splits[0], schema, [])]
    manifest.shards.sort(key=lambda shard: (splits.index(shard.split), shard.draw))

    counts = manifest.counts
    tokens = sum(shard.tokens for shard in manifest.shards)
    counts["examples"] = {"total": 0, "cut": 0, **counts.get("examples", {})}
    counts["tokens"] = {"out": tokens, "source": 0, "sentinels": 0, **counts.get("tokens", {})}
    if manifest.kind == "packed":
        counts["rows"] = {"total": sum(shard.rows for shard in manifest.shards)}
        counts["rows"]["fill"] = manifest.fill
    return manifest
