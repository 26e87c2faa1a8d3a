"""The list of the documents that went into an output or a model: `documents/*.parquet`, with a row for each.

Every task writes its own file, so no process holds the whole list. An output's manifest has the checksum of each file.
A trainer's folder has no manifest, and there the list is whatever `documents/` holds.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from datakit import storage
from datakit.arrays.ragged import Ragged, from_column, from_texts, to_arrow, to_numpy, to_strings
from datakit.errors import DatakitError
from datakit.shards.names import DOCUMENTS, MANIFEST
from datakit.shards.output import open_output
from datakit.storage.checksums import Checksum

_LABELS = ("repository", "path", "commit", "license", "language")  # Taken from the document as they are.
SCHEMA = pa.schema(
    [
        *((name, pa.large_string()) for name in ("source", "split", *_LABELS, "hash")),
        ("bytes", pa.int64()),
        ("tokens", pa.int64()),  # In the document's examples, special tokens included. Null after `clean`.
    ]
)

_HASH_CHARACTERS = 32
_ROW_GROUP_ROWS = 1 << 16


def hashes(content: pa.Array) -> pa.Array:
    """The XXH3-128 of each text, in hex."""
    texts = from_column(content)
    data = memoryview(texts.values)
    digests = [xxhash.xxh3_128_digest(data[start:stop]) for start, stop in itertools.pairwise(texts.offsets.tolist())]
    characters = np.frombuffer(b"".join(digests).hex().encode(), np.uint8)
    return to_strings(Ragged(characters, np.arange(len(digests) + 1) * _HASH_CHARACTERS))


class ListWriter(contextlib.ExitStack):
    """Writes `folder/documents/NAME.parquet`, which appears once the `with` block ends without an error.

    `checksums` then holds what the manifest's `side_files` must say of it.
    """

    def __init__(self, folder: str, name: str) -> None:
        import pyarrow.parquet as pq

        super().__init__()
        self.checksums: dict[str, str] = {}
        self._file = _file_name(name)
        self._sink = self.enter_context(storage.create(storage.join(folder, self._file)))
        self._writer = pq.ParquetWriter(
            pa.PythonFile(self._sink, "w"),
            SCHEMA,
            use_dictionary=["split", "repository", "commit", "license", "language"],
            write_statistics=False,
        )
        self._waiting: list[pa.RecordBatch] = []
        self._waiting_rows = 0
        self.push(self._end_file)

    def add(self, batch: pa.RecordBatch, split: str, tokens: NDArray[Any] | None = None) -> None:
        """List these documents, which are all kept."""
        splits = pa.repeat(to_strings(from_texts([split]))[0], len(batch))
        labels = [
            batch[name] if name in batch.schema.names else pa.nulls(len(batch), pa.large_string()) for name in _LABELS
        ]
        sizes = to_arrow(from_column(batch["content"]).lengths)
        counts = pa.nulls(len(batch), pa.int64()) if tokens is None else to_arrow(tokens.astype(np.int64))
        columns = [batch["source"], splits, *labels, hashes(batch["content"]), sizes, counts]
        copies = [pa.concat_arrays([column]) for column in columns]  # A view would keep the batch's text in memory.
        self.write(pa.RecordBatch.from_arrays(copies, schema=SCHEMA))

    def write(self, rows: pa.RecordBatch) -> None:
        """Add rows that already have the list's columns."""
        self._waiting.append(rows)
        self._waiting_rows += len(rows)
        if self._waiting_rows >= _ROW_GROUP_ROWS:
            self._end_row_group()

    def _end_row_group(self) -> None:
        if self._waiting_rows:
            self._writer.write_table(pa.Table.from_batches(self._waiting))
        self._waiting = []
        self._waiting_rows = 0

    def _end_file(self, error_type: object, *_: object) -> None:
        if error_type is not None:
            with contextlib.suppress(OSError):  # Left open, it would write to a closed file when it is collected.
                self._writer.close()
            return
        with self._writer:
            self._end_row_group()
        self.checksums[self._file] = self._sink.checksum


def _file_name(name: str) -> str:
    return f"{DOCUMENTS}/{name}.parquet"


def files(folder: str) -> dict[str, str | None]:
    """The files of a folder's list, each with its checksum if the folder has a manifest."""
    if storage.exists(storage.join(folder, MANIFEST)):
        return dict(open_output(folder).manifest.list_files)
    names = storage.list_names(storage.join(folder, DOCUMENTS))
    return {f"{DOCUMENTS}/{name}": None for name in names if name.endswith(".parquet")}


def read(folder: str, columns: Sequence[str] | None = None) -> Iterator[pa.RecordBatch]:
    """The list of an output or of a trainer's folder. An output of datakit 0.1 has none, and yields nothing."""
    for file, checksum in files(folder).items():
        yield from _read_file(storage.join(folder, file), checksum, columns)


def copy(source_folder: str, target_folder: str, name: str) -> None:
    """Add one folder's list to another's. Copying it again under the same `name` replaces the first copy."""
    for number, (file, checksum) in enumerate(files(source_folder).items()):
        data = _checked_bytes(storage.join(source_folder, file), checksum)
        storage.write_bytes(storage.join(target_folder, _file_name(f"{name}-{number:05d}")), data)


def _read_file(path: str, checksum: str | None, columns: Sequence[str] | None = None) -> Iterator[pa.RecordBatch]:
    import pyarrow.parquet as pq

    names = list(columns or SCHEMA.names)
    data = _checked_bytes(path, checksum)
    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        if not file.schema_arrow.equals(SCHEMA):
            raise DatakitError(f"{path}: is not a part of datakit's list of documents. Move it out of that folder.")
        for batch in file.iter_batches(_ROW_GROUP_ROWS, columns=names, use_threads=False):
            yield batch.select(names)
    except (OSError, pa.ArrowException):
        raise DatakitError(f"{path}: is damaged. Copy it again.") from None


def _checked_bytes(path: str, checksum: str | None) -> bytes:
    way_out = "Copy it again, or make the output again with --overwrite."
    try:
        data = storage.read_bytes(path)
    except FileNotFoundError:
        raise DatakitError(f"{path}: is missing. {way_out}") from None
    if checksum and str(Checksum(data)) != checksum:
        raise DatakitError(f"{path}: is damaged or was changed: its checksum differs from the manifest's. {way_out}")
    return data


@dataclass
class Total:
    documents: int = 0
    bytes: int = 0
    tokens: int = 0


def totals(folder: str, column: str, split: str | None = None) -> dict[str | None, Total]:
    """The listed documents of one split, or of all, summed by the values of a column. None stands for unknown."""
    import pyarrow.compute as pc

    sums: dict[str | None, Total] = {}
    for batch in read(folder, list(dict.fromkeys([column, "split", "bytes", "tokens"]))):
        if split is not None:
            batch = batch.filter(pc.equal(batch["split"], to_strings(from_texts([split]))[0]))
        encoded = batch[column].dictionary_encode(null_encoding="encode")
        groups = to_numpy(encoded.indices)
        documents = np.bincount(groups)
        sizes = np.bincount(groups, to_numpy(batch["bytes"]))
        has_tokens = batch["tokens"].null_count == 0
        tokens = np.bincount(groups, to_numpy(batch["tokens"])) if has_tokens else np.zeros_like(documents)
        for group, value in enumerate(encoded.dictionary.to_pylist()):
            total = sums.setdefault(value, Total())
            total.documents += int(documents[group])
            total.bytes += int(sizes[group])
            total.tokens += int(tokens[group])
    return sums
