"""What the tasks of `clean` keep outside memory: files that they pass to each other, and arrays in temporary files.

One task writes a *section file*, and many read it, each its own section. It holds the sections one after another, then
where each starts and where the last ends, as int64.
"""

import mmap
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from datakit import storage
from datakit.arrays.kernels import Array
from datakit.arrays.ragged import offsets_of
from datakit.runtime.tasks import Stopped

_OFFSET = np.dtype("<i8")
_URL_THREADS = 16  # An object store is slow to answer.


class SectionFile(msgspec.Struct, frozen=True):
    name: str  # Without its folder, which may be moved before a run is resumed.
    index_start: int

    def read(self, folder: str, start: int, stop: int) -> bytes:
        """The sections from `start` up to `stop`."""
        path = storage.join(folder, self.name)
        first = self.index_start + start * _OFFSET.itemsize
        last = self.index_start + stop * _OFFSET.itemsize
        offsets = np.frombuffer(storage.read_range(path, first, last + _OFFSET.itemsize), _OFFSET).tolist()
        if offsets[0] == offsets[-1]:
            return b""
        return storage.read_range(path, offsets[0], offsets[-1])


def write_sections(folder: str, name: str, sections: Iterable[bytes]) -> SectionFile:
    with storage.create(storage.join(folder, name)) as file:
        return _finish(file, name, [file.write(section) for section in sections])


def write_joined(folder: str, name: str, pieces: Iterable[bytes], sizes: Sequence[int]) -> SectionFile:
    """For many small sections, which lie in a few pieces of data."""
    with storage.create(storage.join(folder, name)) as file:
        for piece in pieces:
            file.write(piece)
        return _finish(file, name, sizes)


def _finish(file: IO[bytes], name: str, sizes: Sequence[int]) -> SectionFile:
    offsets = offsets_of(sizes)
    file.write(offsets.astype(_OFFSET).tobytes())
    return SectionFile(name, int(offsets[-1]))


def read_each(folder: str, files: Sequence[SectionFile], start: int, stop: int) -> Iterator[bytes]:
    """The same sections of each file, with only a few of them in memory at once."""
    if not storage.is_url(folder):
        yield from (file.read(folder, start, stop) for file in files)
        return
    with ThreadPoolExecutor(_URL_THREADS) as pool:
        for first in range(0, len(files), _URL_THREADS):
            yield from pool.map(lambda file: file.read(folder, start, stop), files[first : first + _URL_THREADS])


def from_batch(batch: pa.RecordBatch) -> bytes:
    return bytes(batch.serialize().to_pybytes()) if len(batch) else b""


def to_batch(section: bytes, schema: pa.Schema) -> pa.RecordBatch:
    if not section:
        return pa.RecordBatch.from_arrays([pa.nulls(0, kind) for kind in schema.types], schema=schema)
    return pa.ipc.read_record_batch(pa.py_buffer(section), schema)


class ArrayAllocator:
    """Makes arrays of zeros, in memory or in temporary files that the system pages in as they are used."""

    def __init__(self, on_disk: bool) -> None:
        self._on_disk = on_disk
        self._mappings: list[mmap.mmap] = []

    def zeros(self, shape: int | tuple[int, int], dtype: DTypeLike) -> Array:
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        if not self._on_disk or size == 0:
            return np.zeros(shape, dtype)
        try:
            self._mappings.append(_mapped_file(size))
        except OSError as error:
            raise Stopped(
                f"{tempfile.gettempdir()}: {error.strerror}, for a temporary file of {size:,} bytes. "
                "Set TMPDIR to a folder with more room, and run the same command again to resume."
            ) from None
        return np.frombuffer(self._mappings[-1], dtype).reshape(shape)

    def page_out(self) -> None:
        """Hand the pages that were used so far back to the system's file cache. Their contents stay."""
        for mapping in self._mappings:
            mapping.madvise(mmap.MADV_DONTNEED)


def _mapped_file(size: int) -> mmap.mmap:
    with tempfile.TemporaryFile(prefix="datakit-") as file:
        file.truncate(size)
        if hasattr(os, "posix_fallocate"):  # Or a full disk would kill the process, at some later write.
            os.posix_fallocate(file.fileno(), 0, size)
        return mmap.mmap(file.fileno(), size)
