"""Lists of lists as flat values plus offsets: the shape in which Arrow columns reach the kernels."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, DTypeLike, NDArray


class Ragged(NamedTuple):
    """Item `i` is `values[offsets[i]:offsets[i + 1]]`. Offsets are int64, from 0 to `len(values)`.

    Texts are UTF-8 bytes and always read-only, because numba compiles a kernel again for a writable array.
    """

    values: NDArray[Any]
    offsets: NDArray[np.int64]

    @property
    def size(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> NDArray[np.int64]:
        return self.offsets[1:] - self.offsets[:-1]

    def item(self, i: int) -> NDArray[Any]:
        return self.values[self.offsets[i] : self.offsets[i + 1]]

    def items(self, first: int, stop: int) -> "Ragged":
        """A view of some consecutive items."""
        offsets = self.offsets[first : stop + 1]
        return Ragged(self.values[offsets[0] : offsets[-1]], offsets - offsets[0])

    def text(self, i: int) -> str:
        return self.item(i).tobytes().decode()


class RaggedBuilder:
    """Grows in place, where joining a list of parts would hold every value twice."""

    def __init__(self, dtype: DTypeLike) -> None:
        self._dtype = np.dtype(dtype)
        self._bytes = bytearray()
        self._offsets = [0]

    def extend_item(self, values: ArrayLike) -> None:
        self._bytes += np.ascontiguousarray(values, self._dtype).data

    def end_item(self) -> None:
        self._offsets.append(len(self._bytes) // self._dtype.itemsize)

    def add_item(self, values: ArrayLike) -> None:
        self.extend_item(values)
        self.end_item()

    def add_items(self, items: Ragged) -> None:
        self._offsets += (self._offsets[-1] + items.offsets[1:]).tolist()
        self.extend_item(items.values)

    def finish(self) -> Ragged:
        return Ragged(np.frombuffer(self._bytes, self._dtype), np.array(self._offsets, np.int64))


def offsets_of(lengths: Sequence[int] | NDArray[Any]) -> NDArray[np.int64]:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def read_only(values: NDArray[Any]) -> NDArray[Any]:
    view = values.view()
    view.flags.writeable = False
    return view


def to_numpy(array: pa.Array) -> NDArray[Any]:
    """A view of an integer array without nulls. Arrow's own `to_numpy` imports pandas, which takes 0.3 s."""
    dtype = np.dtype(str(array.type))
    return read_only(np.frombuffer(array.buffers()[1] or b"", dtype, len(array), array.offset * dtype.itemsize))


def to_arrow(values: NDArray[Any]) -> pa.Array:
    """Numbers or booleans as an Arrow array. `pa.array` imports pandas too."""
    data = np.packbits(values, bitorder="little") if values.dtype == bool else np.ascontiguousarray(values)
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(data)])


def from_column(array: pa.Array) -> Ragged:
    """A view of a string, binary or list-of-integers column."""
    kind = array.type
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind)
    values = to_numpy(array.values) if is_list else np.frombuffer(array.buffers()[2] or b"", np.uint8)
    if len(array) == 0:
        return Ragged(read_only(values[:0]), np.zeros(1, np.int64))
    width = 8 if str(kind).startswith("large_") else 4
    offsets = np.frombuffer(array.buffers()[1], f"i{width}", len(array) + 1, array.offset * width).astype(np.int64)
    return Ragged(read_only(values[offsets[0] : offsets[-1]]), offsets - offsets[0])


def from_texts(texts: Iterable[str | bytes]) -> Ragged:
    encoded = [text.encode() if isinstance(text, str) else text for text in texts]
    return Ragged(np.frombuffer(b"".join(encoded), np.uint8), offsets_of([len(text) for text in encoded]))


def to_strings(texts: Ragged) -> pa.Array:
    """A large_string column over the same bytes, which must be valid UTF-8."""
    buffers = [None, pa.py_buffer(texts.offsets), pa.py_buffer(texts.values)]
    return pa.Array.from_buffers(pa.large_string(), texts.size, buffers)


def to_lists(values: pa.Array, offsets: NDArray[np.int64]) -> pa.Array:
    return pa.ListArray.from_arrays(to_arrow(offsets.astype(np.int32)), values)


def replace_items(ragged: Ragged, items: dict[int, NDArray[Any]]) -> Ragged:
    """With some items swapped for others of any length."""
    if not items:
        return ragged
    lengths = ragged.lengths
    parts = []
    copied = 0  # The values before this one are dealt with.
    for i in sorted(items):
        parts.append(ragged.values[copied : ragged.offsets[i]])
        parts.append(items[i])
        lengths[i] = len(items[i])
        copied = ragged.offsets[i + 1]
    parts.append(ragged.values[copied:])
    values = np.concatenate(parts, dtype=ragged.values.dtype)
    return Ragged(values if ragged.values.flags.writeable else read_only(values), offsets_of(lengths))


def with_texts(column: pa.Array, texts: Mapping[int, bytes]) -> pa.Array:
    """A large_string column with this UTF-8 in these rows. Arrow's own functions for it are slow to import."""
    if not texts:
        return column
    changed = replace_items(from_column(column), {row: np.frombuffer(text, np.uint8) for row, text in texts.items()})
    validity = None
    if column.null_count:
        bits = np.unpackbits(np.frombuffer(column.buffers()[0], np.uint8), bitorder="little")
        is_valid = bits[column.offset : column.offset + len(column)]
        is_valid[list(texts)] = 1
        validity = pa.py_buffer(np.packbits(is_valid, bitorder="little"))
    buffers = [validity, pa.py_buffer(changed.offsets), pa.py_buffer(changed.values)]
    return pa.Array.from_buffers(pa.large_string(), len(column), buffers)
