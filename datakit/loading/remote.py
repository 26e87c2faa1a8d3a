"""Fetching single rows of shards from object storage, many at a time, with nothing kept on the disk.

A shard is an uncompressed Arrow stream, so a row is one range of bytes in each column. To fetch a row:

1. The first time that its shard is needed, fetch the stream's headers, which say where each column is.
2. Fetch the row's entry in the shard's row index, which says where the row is in the columns.
3. Fetch the row's values, and compare their checksum with the entry's.

Older outputs have no row index. There, step 2 reads the columns' own offsets, and step 3 instead asks the store
whether the shard has been replaced since step 1.
"""

import bisect
import contextlib
import functools
import mmap
import os
import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from datakit import storage
from datakit.arrays.kernels import Array
from datakit.arrays.ragged import Ragged, offsets_of, to_arrow, to_lists
from datakit.errors import DatakitError
from datakit.loading.rows import WAY_OUT, RowTable, list_addresses
from datakit.shards.manifest import Shard
from datakit.shards.output import TokenOutput
from datakit.shards.row_index import INDEX_ENTRY, TRAINING_COLUMNS, index_file, row_checksums

T = TypeVar("T")

RETRY_SECONDS = (0.1, 0.3, 1, 2, 4, 8, 16)  # The longest wait before each further attempt at a request.

_REQUESTS_AT_ONCE = 64
# By default botocore opens only 10 connections, and its own retries would multiply ours.
_S3_CONFIG = {"max_pool_connections": _REQUESTS_AT_ONCE, "retries": {"total_max_attempts": 1}}
_HEADER_BYTES = 1024  # Enough for the schema and first header of a shard without labels, so one request gets both.
_PREFIX_BYTES = 8  # Each header starts with a marker and its own length, both int32.
_OFFSET = np.dtype("<i4")
_VERSION_KEYS = ("ETag", "etag", "mtime", "created")  # What fsspec's file systems call the version of a file.

_jitter = random.SystemRandom()  # Ranks must not retry in step, and the user's seeded generator must not be advanced.


def fetch_rows(shards: list["RemoteShard"], rows: list[int]) -> list[RowTable]:
    """Row `rows[i]` of each `shards[i]`, as a table of one row."""
    return list(_threads(os.getpid()).map(RemoteShard.fetch_row, shards, rows))


@functools.cache
def _threads(process: int) -> ThreadPoolExecutor:
    """A forked process has none of its parent's threads, so each process has its own pool."""
    return ThreadPoolExecutor(_REQUESTS_AT_ONCE, "datakit-fetch")


class RemoteOutput:
    """An output at a URL. Each process makes its own connection, and keeps the headers of the shards it has read."""

    def __init__(self, output: TokenOutput, split: str) -> None:
        self._output = output
        self._connect()
        first = next(shard for shard in output.shards(split) if shard.rows)
        try:
            RemoteFile(self._store, output.path(index_file(first))).read(0, 1)
            self._has_index = True
        except _Unavailable:  # S3 reports a missing file as forbidden to someone who may not list the bucket.
            self._has_index = False

    def open(self, shard: Shard) -> "RemoteShard":
        if self._process != os.getpid():
            self._connect()
        if shard.file not in self._shards:
            data = RemoteFile(self._store, self._output.path(shard.file), shard.bytes)
            index = RemoteFile(self._store, self._output.path(index_file(shard))) if self._has_index else None
            self._shards.setdefault(shard.file, RemoteShard(data, index, shard.rows))
        return self._shards[shard.file]

    def _connect(self) -> None:
        store = storage.filesystem(self._output.folder)
        if hasattr(store, "config_kwargs"):  # Only s3fs has this.
            config = _S3_CONFIG | store.config_kwargs
            store = type(store)(**store.storage_options | {"config_kwargs": config})
        self._store = store
        self._shards: dict[str, RemoteShard] = {}
        self._process = os.getpid()

    def __getstate__(self) -> dict[str, Any]:
        return {"_output": self._output, "_has_index": self._has_index, "_process": None}


class _Unavailable(storage.StorageError):
    """The file is missing or forbidden, so asking again would not help."""


class RemoteFile:
    """A file in an fsspec file system. `size` is what the manifest says, if it lists the file."""

    def __init__(self, store: Any, url: str, size: int | None = None) -> None:
        self.url = url
        self.size = size
        self._store = store

    def read(self, start: int, count: int) -> bytes:
        return self._retrying(lambda: self._read_once(start, count)) if count else b""

    def version(self) -> object:
        """A value that changes when the file is replaced. Raises if the file has the wrong size."""
        info = self._retrying(lambda: self._store.info(self.url))
        self._check_size(info["size"])
        return next((info[key] for key in _VERSION_KEYS if key in info), None)

    def _read_once(self, start: int, count: int) -> bytes:
        data = bytes(self._store.cat_file(self.url, start=start, end=start + count))
        if len(data) > count:
            raise DatakitError(f"{self.url}: its server cannot send a part of a file. Copy the folder to a disk.")
        if len(data) < count:
            raise OSError(f"got {len(data):,} of the {count:,} bytes from {start:,} on")
        return data

    def _retrying(self, request: Callable[[], T]) -> T:
        """Throttling, a server's error and a reply that is cut short usually pass, so wait and ask again."""
        waits = list(RETRY_SECONDS)
        while True:
            try:
                return request()
            except FileNotFoundError:
                raise _Unavailable(f"{self.url}: this file is missing. {WAY_OUT}") from None
            except PermissionError as error:
                raise _Unavailable(str(storage.explain(self.url, error))) from None
            except DatakitError:
                raise
            except Exception as error:  # Each store's client has its own classes of errors.
                self._check_size(self._size_if_known())  # Reading past the end of a shortened file fails too.
                if not waits:
                    raise storage.explain(self.url, error) from None
            time.sleep(waits.pop(0) * _jitter.uniform(0.5, 1))

    def _size_if_known(self) -> int | None:
        with contextlib.suppress(Exception):
            return int(self._store.size(self.url))
        return None

    def _check_size(self, size: int | None) -> None:
        if self.size is not None and size is not None and size != self.size:
            raise DatakitError(f"{self.url}: has {size:,} bytes, and the manifest says {self.size:,}. {WAY_OUT}")


class _Column(NamedTuple):
    """Where a list column of one record batch is in its file."""

    offsets_start: int
    values_start: int
    value_count: int
    dtype: np.dtype


class RemoteShard:
    def __init__(self, data: RemoteFile, index: RemoteFile | None, rows: int) -> None:
        self._data = data
        self._index = index
        self._rows = rows
        self._opening = threading.Lock()
        self._version: object = None
        self._first_rows: list[int] = []  # Of each record batch.
        self._columns: list[dict[str, _Column]] = []  # Of each record batch.

    def fetch_row(self, row: int) -> RowTable:
        with self._opening:
            if not self._columns:
                self._open()
        number = bisect.bisect_right(self._first_rows, row) - 1
        columns = self._columns[number]
        entry = self._entry(row, columns, row - self._first_rows[number])

        values: dict[str, Array] = {}
        for name, column in columns.items():
            start, stop = entry["examples" if name == "seq_lengths" else "tokens"].tolist()
            if not 0 <= start <= stop <= column.value_count:
                raise self._changed(row)
            if name == "seq_lengths" and stop - start == 1:  # Most rows hold one example. This saves them a request.
                values[name] = np.array([len(values["input_ids"])], column.dtype)
            else:
                values[name] = self._read(column.values_start, column.dtype, start, stop)

        lists = {name: Ragged(array, offsets_of([len(array)])) for name, array in values.items()}
        is_right = row_checksums(lists)[0] == entry["checksum"] if self._index else self._is_same_version()
        if not is_right:
            raise self._changed(row)
        arrays = [to_lists(to_arrow(each.values), each.offsets) for each in lists.values()]
        return RowTable([pa.RecordBatch.from_arrays(arrays, list(lists))])

    def _entry(self, row: int, columns: dict[str, _Column], row_in_batch: int) -> Any:
        if self._index:
            return np.frombuffer(self._index.read(row * INDEX_ENTRY.itemsize, INDEX_ENTRY.itemsize), INDEX_ENTRY)[0]
        entry = np.zeros((), INDEX_ENTRY)
        for field, name in (("tokens", "input_ids"), ("examples", "seq_lengths")):
            if name in columns:
                entry[field] = self._read(columns[name].offsets_start, _OFFSET, row_in_batch, row_in_batch + 2)
        return entry

    def _read(self, array_start: int, dtype: np.dtype, start: int, stop: int) -> Array:
        """The items `start:stop` of the array that begins at this byte of the file."""
        data = self._data.read(array_start + start * dtype.itemsize, (stop - start) * dtype.itemsize)
        return np.frombuffer(data, dtype)

    def _is_same_version(self) -> bool:
        return self._data.version() == self._version

    def _changed(self, row: int) -> DatakitError:
        return DatakitError(f"{self._data.url}: has changed or is damaged, at row {row:,}. {WAY_OUT}")

    def _open(self) -> None:
        """Find the columns of each record batch, by having Arrow read a copy that has only the headers."""
        if not self._index:
            self._version = self._data.version()
        first_rows = []
        columns = []
        rows = 0
        try:
            image = _Image(self._data)
            image.fetch_header()
            stream = pa.ipc.open_stream(image.reader)
            while rows < self._rows and image.fetch_header():
                batch = stream.read_next_batch()
                if len(batch):
                    first_rows.append(rows)
                    columns.append(image.columns(batch))
                rows += len(batch)
        except (pa.ArrowException, OSError, KeyError, TypeError, ValueError) as error:
            raise DatakitError(f"{self._data.url}: has changed or is damaged ({error}). {WAY_OUT}") from None
        if rows != self._rows:
            raise DatakitError(f"{self._data.url}: has {rows:,} rows, and the manifest says {self._rows:,}. {WAY_OUT}")
        self._first_rows = first_rows
        self._columns = columns


class _Image:
    """A stand-in for a shard, of its size, that holds only the headers. Pages that are never written cost no memory."""

    def __init__(self, file: RemoteFile) -> None:
        self._file = file
        self._memory = mmap.mmap(-1, file.size or 0, mmap.MAP_PRIVATE)
        self._buffer = pa.py_buffer(self._memory)
        self._fetched = 0  # The byte after the last that was fetched.
        self.reader = pa.BufferReader(self._buffer)

    def fetch_header(self) -> bool:
        """Fill in the header at the reader's position. False if that is the end of the stream."""
        start = self.reader.tell()
        body = start + _PREFIX_BYTES
        self._fill(start, body)
        length = int.from_bytes(self._memory[start + 4 : body], "little")
        if body + length > len(self._memory):
            raise ValueError("a header runs past the end of the file")
        self._fill(body, body + length)
        return length > 0

    def columns(self, batch: pa.RecordBatch) -> dict[str, _Column]:
        found = {}
        for name in TRAINING_COLUMNS:
            if name == "input_ids" or name in batch.schema.names:
                offsets, values, count = list_addresses(batch, name)
                dtype = np.dtype(str(batch[name].type.value_type))
                found[name] = _Column(offsets - self._buffer.address, values - self._buffer.address, count, dtype)
        return found

    def _fill(self, start: int, stop: int) -> None:
        if stop > self._fetched:
            start = max(start, self._fetched)
            self._fetched = min(max(stop, start + _HEADER_BYTES), len(self._memory))
            self._memory[start : self._fetched] = self._file.read(start, self._fetched - start)
