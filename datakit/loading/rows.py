"""Copying rows from Arrow's memory into a padded batch.

A shuffled batch draws on as many shards as it has rows. The kernel therefore reaches them by address, which takes one
call for the batch instead of one for each row. It checks every offset before it follows it.
"""

import weakref
from collections import deque
from typing import Any, NamedTuple

import numba
import numpy as np
import pyarrow as pa
from numba.extending import intrinsic

from datakit.arrays.kernels import Array, kernel
from datakit.shards.examples import IGNORED

Batch = dict[str, Array]

WAY_OUT = "Run `datakit verify` on its folder, then copy or make it again."

_WORDS_A_TOKEN = 3  # Of 64 bits: an id, a label, and a position with a segment.
_SPARE_BLOCKS = 3

# A RowTable's array holds its number of lines, and then a line for each record batch. These are the places in a line.
_STOP = 0  # The row after the batch's last.
_START = 1  # Its first row.
_ID_BYTES = 2
# Each list column takes three: the address of its offsets (0 if it is absent), that of its values, and their count.
_IDS = 3
_LENGTHS = 6
_LABELS = 9
_LINE_WIDTH = 12

_VALUE_TYPES = {"input_ids": (pa.uint16(), pa.uint32()), "seq_lengths": (pa.int32(),), "labels": (pa.int32(),)}
_INT32_BYTES = 4
_INT64_BYTES = 8
_DAMAGED = -1  # In place of a length.


class BatchMemory:
    """Getting fresh pages from the system costs more than filling them, so a released batch's memory is reused."""

    def __init__(self) -> None:
        self._spare: deque[Array] = deque(maxlen=_SPARE_BLOCKS)

    def new_batch(self, rows: int, seq_len: int) -> Batch:
        """Unfilled arrays. Ids and labels are int64, as torch's losses need, and the others narrower, for speed."""
        block = self._lend(_WORDS_A_TOKEN * rows * seq_len)
        ids, labels, rest = block.reshape(_WORDS_A_TOKEN, rows, seq_len)
        positions, segments = rest.reshape(-1).view(np.int32).reshape(2, rows, seq_len)
        return {"input_ids": ids, "labels": labels, "position_ids": positions, "segment_ids": segments}

    def _lend(self, words: int) -> Array:
        try:
            memory = self._spare.pop()
        except IndexError:  # Testing first would be a race between the threads that read ahead.
            memory = None
        if memory is None or len(memory) != words:
            memory = np.empty(words, np.int64)
        lent = np.frombuffer(memory.data, np.int64)  # Every view keeps `lent` alive; a view of `memory` would skip it.
        weakref.finalize(lent, self._spare.append, memory)
        return lent


class RowTable:
    """Record batches, with an array of their addresses for the kernel. They stay in memory while this object lives."""

    def __init__(self, batches: list[pa.RecordBatch]) -> None:
        self._batches = batches
        self.rows = 0
        lines: list[int] = []
        for batch in batches:
            batch.validate()
            if len(batch):
                lines += [self.rows + len(batch), self.rows, batch["input_ids"].type.value_type.byte_width]
                lines += [number for name in _VALUE_TYPES for number in list_addresses(batch, name)]
                self.rows += len(batch)
        self._array = np.array([len(lines) // _LINE_WIDTH, *lines], np.int64)
        self.address = self._array.ctypes.data


class ListAddresses(NamedTuple):
    """Where a list column is in memory. All are 0 if there is no such column."""

    offsets: int
    values: int
    value_count: int


def list_addresses(batch: pa.RecordBatch, name: str) -> ListAddresses:
    index = batch.schema.get_field_index(name)
    if index < 0:
        return ListAddresses(0, 0, 0)
    column = batch.column(index)
    if not pa.types.is_list(column.type) or column.type.value_type not in _VALUE_TYPES[name]:
        raise TypeError(f"{name} has the type {column.type}")
    _, offsets, _, values = column.buffers()
    return ListAddresses(offsets.address, values.address if values else 0, len(column.values))


@kernel
def copy_rows(tables: Array, rows: Array, pad_id: int, batch: tuple[Array, ...]) -> int:
    """Write row `rows[i]` of the RowTable at `tables[i]` to row i of the batch's four arrays.

    The address 0 stands for a row of padding. Returns the first i whose row is damaged, or -1.
    """
    for i in range(len(rows)):
        ids = batch[0][i]
        labels = batch[1][i]
        positions = batch[2][i]
        segments = batch[3][i]
        size = 0
        if tables[i]:
            line = _line_of_row(tables[i], rows[i])
            size = _copy_row(line, rows[i] - line[_START], ids, labels, positions, segments)
        if size == _DAMAGED:
            return i
        _pad(pad_id, ids[size:], labels[size:], positions[size:], segments[size:])
    return -1


@kernel
def _line_of_row(table_address: int, row: int) -> Array:
    count = numba.carray(_pointer(table_address), 1, np.int64)[0]
    lines = numba.carray(_pointer(table_address + _INT64_BYTES), (count, _LINE_WIDTH), np.int64)
    return lines[np.searchsorted(lines[:, _STOP], row, side="right")]


@kernel
def _copy_row(line: Array, row: int, ids: Array, labels: Array, positions: Array, segments: Array) -> int:
    """Copy a row of a record batch, example by example. Returns its number of tokens, or _DAMAGED."""
    id_bytes = line[_ID_BYTES]
    id_address, size = _list_at(line, _IDS, row, id_bytes)
    label_address, label_count = _list_at(line, _LABELS, row, _INT32_BYTES) if line[_LABELS] else (0, size)
    length_address, examples = _list_at(line, _LENGTHS, row, _INT32_BYTES) if line[_LENGTHS] else (0, 1)
    if not 0 <= size <= len(ids) or label_count != size or examples == _DAMAGED:
        return _DAMAGED

    lengths = numba.carray(_pointer(length_address), examples, np.int32)
    start = 0
    for example in range(examples):
        length = lengths[example] if line[_LENGTHS] else size
        if not 0 <= length <= size - start:
            return _DAMAGED
        source = _pointer(id_address + start * id_bytes)
        targets = (ids[start:], labels[start:], positions[start:], segments[start:])
        if id_bytes == 2:
            _copy_example(numba.carray(source, length, np.uint16), example + 1, *targets)
        else:
            _copy_example(numba.carray(source, length, np.uint32), example + 1, *targets)
        if line[_LABELS]:
            _widen(numba.carray(_pointer(label_address + start * _INT32_BYTES), length, np.int32), labels[start:])
        if length:
            labels[start] = IGNORED  # Nothing of its own example comes before it to predict it from.
        start += length
    return size if start == size else _DAMAGED


@kernel
def _list_at(line: Array, column: int, row: int, value_bytes: int) -> tuple[Any, Any]:
    """The address and the length of one row's list. The length is _DAMAGED if its offsets lie outside the column."""
    offsets_address, values_address, value_count = line[column : column + 3]
    offsets = numba.carray(_pointer(offsets_address + _INT32_BYTES * row), 2, np.int32)
    start = np.int64(offsets[0])
    stop = np.int64(offsets[1])
    length = stop - start if 0 <= start <= stop <= value_count else _DAMAGED
    return values_address + value_bytes * start, length


@kernel
def _copy_example(values: Array, segment: int, ids: Array, labels: Array, positions: Array, segments: Array) -> None:
    for i in range(len(values)):
        value = values[i]
        ids[i] = value
        labels[i] = value
        positions[i] = i
        segments[i] = segment


@kernel
def _widen(values: Array, out: Array) -> None:
    for i in range(len(values)):
        out[i] = values[i]


@kernel
def _pad(pad_id: int, ids: Array, labels: Array, positions: Array, segments: Array) -> None:
    for i in range(len(ids)):
        ids[i] = pad_id
        labels[i] = IGNORED
        positions[i] = i
        segments[i] = 0


@intrinsic
def _pointer(context: Any, address: Any) -> Any:
    """An integer as a pointer, for `numba.carray`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(numba.types.voidptr))

    return numba.types.voidptr(address), generate
