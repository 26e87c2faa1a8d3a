"""The list of the documents that went into an output or a model: `documents/*.parquet`, with a row for each.

Every task writes its own file, so no process holds the whole list. An output's manifest has the checksum of each file.
A trainer's folder has no manifest, and there the list is whatever `documents/` holds.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, SupportsInt

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash
from numpy.typing import NDArray

from datakit import documents, storage
from datakit.arrays.ragged import Ragged, from_column, from_texts, to_arrow, to_numpy, to_strings
from datakit.errors import DatakitError
from datakit.shards.files import ParquetWriter
from datakit.shards.output import DOCUMENTS, MAKE_AGAIN, MANIFEST, check_checksum, open_output
from datakit.storage import Checksum

_LABELS = ("repository", "path", "commit", "license", "language")  # Taken from the document as they are.
SCHEMA = pa.schema(
    [
        *((name, pa.large_string()) for name in ("source", "split", *_LABELS, "hash")),
        ("bytes", pa.int64()),
        ("tokens", pa.int64()),  # In the document's examples, special tokens included. Null after `clean`.
    ]
)

_HASH_CHARACTERS = 32
_REPEATING = ["split", "repository", "commit", "license", "language"]  # The columns that are stored as dictionaries.


def hashes(content: pa.Array) -> pa.Array:
    """The XXH3-128 of each text, in hex."""
    texts = from_column(content)
    data = texts.values.data
    digests = [xxhash.xxh3_128_digest(data[start:stop]) for start, stop in itertools.pairwise(texts.offsets.tolist())]
    characters = np.frombuffer(b"".join(digests).hex().encode(), np.uint8)
    return to_strings(Ragged(characters, np.arange(len(digests) + 1) * _HASH_CHARACTERS))


class ListWriter(ParquetWriter):
    """Writes `folder/documents/NAME.parquet`."""

    def __init__(self, folder: str, name: str) -> None:
        self._name = _file_name(name)
        super().__init__(storage.join(folder, self._name), SCHEMA, use_dictionary=_REPEATING, write_statistics=False)

    @property
    def checksums(self) -> dict[str, str]:
        """The finished file's entry in the manifest's `side_files`."""
        return {self._name: self.file.checksum}

    def add(self, batch: pa.RecordBatch, split: str, tokens: NDArray[Any] | None = None) -> None:
        """List those of these documents that are kept."""
        splits = pa.repeat(_scalar(split), len(batch))
        labels = [batch[name] for name in _LABELS]
        sizes = to_arrow(from_column(batch["content"]).lengths)
        counts = pa.nulls(len(batch), pa.int64()) if tokens is None else to_arrow(tokens.astype(np.int64))
        columns = [batch["source"], splits, *labels, hashes(batch["content"]), sizes, counts]
        copies = [pa.concat_arrays([column]) for column in columns]  # A view would keep the batch's text in memory.
        self.write(documents.select(pa.RecordBatch.from_arrays(copies, schema=SCHEMA), documents.is_kept(batch)))


def files(folder: str) -> dict[str, str | None]:
    """The files of a folder's list, each with its checksum if the folder has a manifest."""
    if storage.exists(storage.join(folder, MANIFEST)):
        return dict(open_output(folder).list_files)
    names = storage.list_names(storage.join(folder, DOCUMENTS))
    return dict.fromkeys(f"{DOCUMENTS}/{name}" for name in names if name.endswith(".parquet"))


def read(folder: str, columns: Sequence[str] | None = None, split: str | None = None) -> Iterator[pa.RecordBatch]:
    """The list of an output or of a trainer's folder, or that of one split. Outputs of datakit 0.1 yield nothing."""
    for file, checksum in files(folder).items():
        path = storage.join(folder, file)
        yield from _decode(path, _read_bytes(path, checksum), columns or SCHEMA.names, split)


def copy(source_folder: str, target_folder: str, name: str, split: str | None = None) -> list[str]:
    """Add one folder's list, or that of one split, to another's. Returns the new files, named after `name`."""
    written: list[str] = []
    for number, (file, checksum) in enumerate(files(source_folder).items()):
        written += copy_file(storage.join(source_folder, file), checksum, target_folder, f"{name}-{number:05d}", split)
    return written


def copy_file(
    path: str, checksum: str | None, folder: str, name: str, split: str | None = None, prefix: str = ""
) -> dict[str, str]:
    """Copy one file of a list to `folder/documents/NAME.parquet`, and return its entry in `side_files`.

    With `split`, only those rows are copied. `prefix` is put before each `source`.
    """
    data = _read_bytes(path, checksum)
    is_whole = split is None or _row_count(path, data, split) == _row_count(path, data, None)
    if is_whole and not prefix:
        storage.write_bytes(storage.join(folder, _file_name(name)), data)
        return {_file_name(name): str(Checksum(data))}
    with ListWriter(folder, name) as writer:
        for batch in _decode(path, data, SCHEMA.names, split):
            writer.write(batch.set_column(0, "source", prefixed(batch["source"], prefix)))
    return writer.checksums


def prefixed(names: pa.Array, prefix: str) -> pa.Array:
    """Each of these large strings with the prefix before it."""
    if not prefix:
        return names
    import pyarrow.compute as pc

    return pc.binary_join_element_wise(_scalar(prefix), names, _scalar(""))


@dataclass
class Total:
    documents: int = 0
    bytes: int = 0
    tokens: int = 0

    def add(self, documents: SupportsInt, bytes: SupportsInt, tokens: SupportsInt) -> None:
        self.documents += int(documents)
        self.bytes += int(bytes)
        self.tokens += int(tokens)


def totals(folder: str, column: str, split: str | None = None) -> dict[str | None, Total]:
    """The listed documents of one split, or of all, summed by the values of a column. None stands for unknown."""
    sums: dict[str | None, Total] = {}
    for batch in read(folder, [column, "bytes", "tokens"], split):
        encoded = batch[column].dictionary_encode(null_encoding="encode")
        groups = to_numpy(encoded.indices)
        counts = np.bincount(groups).tolist()
        sizes = np.bincount(groups, numbers(batch, "bytes")).tolist()
        tokens = np.bincount(groups, numbers(batch, "tokens")).tolist()
        for group, value in enumerate(encoded.dictionary.to_pylist()):
            sums.setdefault(value, Total()).add(counts[group], sizes[group], tokens[group])
    return sums


def numbers(batch: pa.RecordBatch, column: str) -> NDArray[Any]:
    """The column `bytes` or `tokens`. The tokens of a list that `clean` wrote count as 0."""
    return np.zeros(len(batch), np.int64) if batch[column].null_count else to_numpy(batch[column])


def _file_name(name: str) -> str:
    return f"{DOCUMENTS}/{name}.parquet"


def _scalar(text: str) -> pa.Scalar:
    """`pa.scalar` would import pandas."""
    return to_strings(from_texts([text]))[0]


def _read_bytes(path: str, checksum: str | None) -> bytes:
    try:
        data = storage.read_bytes(path)
    except FileNotFoundError:
        raise DatakitError(f"{path}: is missing. {MAKE_AGAIN}") from None
    if checksum:
        check_checksum(path, str(Checksum(data)), checksum)
    return data


def _row_count(path: str, data: bytes, split: str | None) -> int:
    return sum(map(len, _decode(path, data, ["split"], split)))


def _decode(path: str, data: bytes, columns: Sequence[str], split: str | None) -> Iterator[pa.RecordBatch]:
    """These columns of the file's rows, or of those of one split. No batch is empty."""
    import pyarrow.compute as pc

    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        if not set(SCHEMA.names) <= set(file.schema_arrow.names):
            raise DatakitError(f"{path}: is not a part of datakit's list of documents. Move it out of that folder.")
        for batch in file.iter_batches(columns=list({*columns, "split"}), use_threads=False):
            wanted = batch if split is None else batch.filter(pc.equal(batch["split"], _scalar(split)))
            if len(wanted):
                yield wanted.select(list(columns))
    except (OSError, pa.ArrowException):
        raise DatakitError(f"{path}: is damaged. Copy it again.") from None
