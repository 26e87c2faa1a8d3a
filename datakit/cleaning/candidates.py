"""Finds the *candidates*, the documents that share a key with another, without holding the corpus in memory.

The documents of one key are a *bucket*.

1. Each portion's keys go to a file, in slices by their first bits.
2. `group` takes a few slices of every file, and notes in a hash table which keys come twice. It reads them again, and
   writes an entry for each member of a bucket. So it holds only distinct keys, however many documents share one.
3. `gather` collects a portion's candidates, with all that is needed to compare them without their text.
4. Candidates that no chain of buckets connects need not be compared. `divide` finds the connected *components* with
   a union-find, and fills *parts* with them, one for each task. A very large component gets a part of its own.
"""

import itertools
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np
import pyarrow as pa

from datakit.arrays.kernels import Array, kernel
from datakit.arrays.ragged import from_column, offsets_of, to_arrow, to_numpy
from datakit.cleaning.scratch import ArrayAllocator, SectionFile, read_each, to_batch, write_sections
from datakit.cleaning.signatures import Sketches

DIGEST_BYTES = 16

# `row` counts within the portion. `first` is the number of the bucket's first document in the whole corpus.
MEMBER = np.dtype([("key", "<i8"), ("first", "<i8"), ("row", "<u4")])

_ENTRY = np.dtype([("key", "<i8"), ("row", "<u4")])
_SLICE_BITS = 10
SLICES = 1 << _SLICE_BITS
_KEYS_PER_TASK = 1 << 20  # A task gets more only when there is already one task for each slice.
_SPARE_SLOTS = 1024
_SLOTS_PER_KEY = 1.5

_KEY = 0  # The columns of the hash table.
_FIRST = 1  # The first document's number + 1. It is negated when a second document comes.
_FREE = 0

PART = np.dtype("<i4")

_MOST_DOCUMENTS_IN_MEMORY = 1 << 23
# In the union-find's forest, a document holds its parent's number + 1. A root holds minus its component's size, and
# later minus (its part + 1). A root is its component's first document.
_NO_CANDIDATE = 0


class Grouped(msgspec.Struct):
    file: SectionFile
    members: int


def sliced(keys: Array) -> tuple[bytes, list[int]]:
    """The keys sorted into slices, and each slice's size in bytes. `keys` has a row of uint64 for each document."""
    slices = (keys.reshape(-1) >> np.uint64(64 - _SLICE_BITS)).astype(np.uint16)
    order = np.argsort(slices, kind="stable")
    entries = np.empty(len(order), _ENTRY)
    entries["key"] = keys.reshape(-1).view(np.int64)[order]
    entries["row"] = order // keys.shape[1]
    return entries.tobytes(), (np.bincount(slices, minlength=SLICES) * _ENTRY.itemsize).tolist()


def shares(keys: int) -> list[range]:
    """The slices of each task, given how many keys there are."""
    count = min(keys // _KEYS_PER_TASK + 1, SLICES)
    return list(itertools.starmap(range, itertools.pairwise(SLICES * i // count for i in range(count + 1))))


def group(
    folder: str, name: str, key_files: Sequence[SectionFile], firsts: Sequence[int], share: range, keys: int
) -> Grouped:
    """Write the members of every bucket in some slices.

    File i's rows are numbered from `firsts[i]`. `keys` is how many there are in all the files.
    """

    def read() -> Iterator[tuple[Array, Array, int]]:
        for section, first in zip(read_each(folder, key_files, share.start, share.stop), firsts, strict=False):
            entries = np.frombuffer(section, _ENTRY)
            yield entries["key"].copy(), entries["row"].copy(), first

    # Keys are hashes, so the distinct ones are spread evenly over the slices.
    table = np.zeros((table_size(keys * len(share) // SLICES), 2), np.int64)
    for own_keys, rows, first in read():
        _insert(table, own_keys, rows, first)

    def sections() -> Iterator[bytes]:
        for own_keys, rows, _ in read():
            bucket_firsts = _bucket_firsts(table, own_keys)
            is_shared = bucket_firsts >= 0
            members = np.empty(np.count_nonzero(is_shared), MEMBER)
            members["key"] = own_keys[is_shared]
            members["first"] = bucket_firsts[is_shared]
            members["row"] = rows[is_shared]
            yield members.tobytes()

    file = write_sections(folder, name, sections())
    return Grouped(file, file.index_start // MEMBER.itemsize)


def table_size(keys: int) -> int:
    """The rows of a hash table for so many keys: a power of two."""
    return 1 << int(_SLOTS_PER_KEY * keys + _SPARE_SLOTS).bit_length()


@kernel
def slot_of(table: Array, key: int) -> int:
    """The key's row in a hash table whose first column holds the keys. A new key takes a free row."""
    if key == _FREE:
        key = ~key
    last = len(table) - 1
    for step in range(len(table)):
        slot = (key + step) & last
        if table[slot, _KEY] == key:
            return slot
        if table[slot, _KEY] == _FREE:
            table[slot, _KEY] = key
            return slot
    raise MemoryError


@kernel
def _insert(table: Array, keys: Array, rows: Array, first: int) -> None:
    for i in range(len(keys)):
        slot = slot_of(table, keys[i])
        noted = table[slot, _FIRST]
        table[slot, _FIRST] = -abs(noted) if noted else first + rows[i] + 1


@kernel
def _bucket_firsts(table: Array, keys: Array) -> Array:
    """For each key, the first document of its bucket, or a negative number if only one document has it."""
    firsts = np.empty(len(keys), np.int64)
    for i in range(len(keys)):
        firsts[i] = -table[slot_of(table, keys[i]), _FIRST] - 1
    return firsts


class CandidateSizes(msgspec.Struct):
    """How large the arrays of `verdicts.Judge` must be to hold some candidates."""

    candidates: int = 0
    name_bytes: int = 0
    keys: int = 0
    buckets: int = 0

    def add(self, other: "CandidateSizes") -> None:
        self.candidates += other.candidates
        self.name_bytes += other.name_bytes
        self.keys += other.keys
        self.buckets += other.buckets


def signed_schema(width: int) -> pa.Schema:
    """One row for each document that `screening` kept. `width` is the length of a signature."""
    return pa.schema(
        [
            ("source", pa.large_string()),
            ("rank", pa.uint8()),  # Of two duplicates, the one with the lower rank stays.
            ("sketch", pa.binary(DIGEST_BYTES + width)),  # The digest, then the signature.
        ]
    )


def candidate_schema(width: int) -> pa.Schema:
    more = [
        ("number", pa.int64()),  # In the whole corpus.
        ("keys", pa.large_list(pa.int64())),  # The keys that it shares with other documents.
        ("buckets", pa.int64()),  # The number of buckets whose first member it is.
    ]
    return pa.schema([*signed_schema(width), *more])


def signed_batch(sources: pa.Array, ranks: Array, sketches: Sketches) -> pa.RecordBatch:
    schema = signed_schema(sketches.signatures.shape[1])
    rows = np.hstack([sketches.digests.view(np.uint8), sketches.signatures])
    column = pa.Array.from_buffers(schema.field("sketch").type, len(rows), [None, pa.py_buffer(rows)])
    return pa.RecordBatch.from_arrays([sources, to_arrow(ranks), column], schema=schema)


def sketch_rows(batch: pa.RecordBatch) -> Array:
    """The column `sketch` as a table of bytes."""
    column = batch["sketch"]
    width = column.type.byte_width
    data = np.frombuffer(column.buffers()[1], np.uint8, len(column) * width, column.offset * width)
    return data.reshape(len(column), width)


def gather(
    folder: str, signed: SectionFile, member_files: Sequence[SectionFile], portion: int, first: int, width: int
) -> pa.RecordBatch:
    """A portion's candidates, in their order. `first` is the number of its first document."""
    members = np.frombuffer(b"".join(read_each(folder, member_files, portion, portion + 1)), MEMBER)
    if len(members) == 0:
        return to_batch(b"", candidate_schema(width))
    documents = to_batch(signed.read(folder, SLICES, SLICES + 1), signed_schema(width))
    member_rows = members["row"].astype(np.int64)
    key_counts = np.bincount(member_rows)
    rows = np.flatnonzero(key_counts)
    keys = members["key"][np.argsort(member_rows, kind="stable")]
    key_lists = pa.LargeListArray.from_arrays(to_arrow(offsets_of(key_counts[rows])), to_arrow(keys))
    opened = np.bincount(member_rows[members["first"] == member_rows + first], minlength=len(key_counts))
    columns = [*documents.take(to_arrow(rows)).columns, to_arrow(rows + first), key_lists, to_arrow(opened[rows])]
    return pa.RecordBatch.from_arrays(columns, schema=candidate_schema(width))


def size_of(batch: pa.RecordBatch) -> CandidateSizes:
    name_bytes = len(from_column(batch["source"]).values)
    keys = len(from_column(batch["keys"]).values)
    return CandidateSizes(len(batch), name_bytes, keys, int(to_numpy(batch["buckets"]).sum()))


class Parts(msgspec.Struct):
    file: SectionFile  # A section for each portion: the part of each of its candidates.
    count: int


def divide(folder: str, name: str, member_files: Sequence[SectionFile], firsts: Sequence[int], part_size: int) -> Parts:
    arrays = ArrayAllocator(on_disk=firsts[-1] > _MOST_DOCUMENTS_IN_MEMORY)
    forest = arrays.zeros(firsts[-1], np.int64)
    for portion, first in enumerate(firsts[:-1]):
        for section in read_each(folder, member_files, portion, portion + 1):
            members = np.frombuffer(section, MEMBER)
            _join(forest, members["row"] + np.int64(first), members["first"].copy())
        arrays.page_out()

    open_part = 0
    filled = 0

    def sections() -> Iterator[bytes]:
        nonlocal open_part, filled
        for start, stop in itertools.pairwise(firsts):
            open_part, filled = _assign(forest, start, stop, part_size, open_part, filled)
            own = forest[start:stop]
            yield (-own[own != _NO_CANDIDATE] - 1).astype(PART).tobytes()
            arrays.page_out()

    file = write_sections(folder, name, sections())
    return Parts(file, open_part + 1)


@kernel
def _join(forest: Array, documents: Array, others: Array) -> None:
    for i in range(len(documents)):
        one = _root(forest, documents[i])
        other = _root(forest, others[i])
        if one != other:
            root = min(one, other)
            child = max(one, other)
            forest[root] += forest[child]
            forest[child] = root + 1


@kernel
def _root(forest: Array, document: int) -> int:
    """A new document becomes a root. Each step points a document at its grandparent, which keeps the paths short."""
    if forest[document] == _NO_CANDIDATE:
        forest[document] = -1
    while forest[document] > 0:
        parent = forest[document] - 1
        if forest[parent] > 0:
            forest[document] = forest[parent]
        document = parent
    return document


@kernel
def _assign(forest: Array, start: int, stop: int, part_size: int, open_part: int, filled: int) -> tuple[int, int]:
    """Give these documents their parts. A parent comes before its children, and so has its part already."""
    for document in range(start, stop):
        value = forest[document]
        if value > 0:
            forest[document] = forest[value - 1]
        elif value < 0:
            size = -value
            if filled and filled + size > part_size:
                open_part += 1
                filled = 0
            filled += size
            forest[document] = -(open_part + 1)
    return open_part, filled
