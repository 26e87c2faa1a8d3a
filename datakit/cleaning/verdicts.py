"""Decides which candidates are duplicates. A document is dropped only for a similar one that is kept, its *keeper*.

1. An exact copy of an earlier candidate gets that candidate's keeper.
2. Any other candidate is compared with the latest candidates that share a key with it.
3. If its similarity to a kept one reaches the threshold, it is dropped, and the most similar one is its keeper.
4. It is also dropped if its similarity to a dropped one is 0.1 above the threshold, and that to this one's keeper is at
   most 0.1 below. Otherwise a slightly changed copy of a dropped document would often be kept.

The verdicts are found in the first reading of the sources, and applied in the second.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from datakit import documents
from datakit.arrays.copying import take_ranges
from datakit.arrays.kernels import Array, kernel
from datakit.arrays.ragged import Ragged, from_column, to_arrow, to_numpy, to_strings
from datakit.cleaning.candidates import DIGEST_BYTES, CandidateSizes, sketch_rows, slot_of, table_size
from datakit.cleaning.scratch import ArrayAllocator, SectionFile, read_each, to_batch
from datakit.runtime.tasks import NothingToKeep

EXACT = "exact_duplicate"
NEAR = "near_duplicate"

SCHEMA = pa.schema(
    [
        ("row", pa.int64()),  # Among the portion's documents that `screening` kept.
        ("exact", pa.uint8()),  # 1 for an exact copy of the kept document, else 0.
        ("duplicate_of", pa.large_string()),  # The kept document's source.
    ]
)

# A license header can put thousands of unrelated documents in one bucket. A candidate is compared with only so many
# of the latest kept ones, and as many dropped ones, so the time stays linear. True duplicates share other buckets too.
_REACH = 128
_MARGIN = 0.1
_ROUNDING = 1e-9

# A bucket's row holds its key, then the first links of its chains of kept and of dropped members, the latest first.
_KEPT = 1
_DROPPED = 2
# A link holds a candidate and the next link. Links are numbered from 1.
_MEMBER = 0
_NEXT = 1
_END = 0
_NOBODY = -1


class Duplicates(NamedTuple):
    numbers: Array
    is_exact: Array  # Whether each is an exact copy of the document that is kept for it.
    keepers: Ragged  # The source of the document that is kept for each.


class Judge:
    """Takes the candidates of whole components in batches: by rank, and within a rank by number.

    Its arrays have a row for each candidate, in that order.
    """

    def __init__(self, size: CandidateSizes, width: int, threshold: float, on_disk: bool) -> None:
        shares = (threshold, threshold + _MARGIN, threshold - _MARGIN)
        self._needed_bytes = [math.ceil(share * width - _ROUNDING) for share in shares]
        self._arrays = ArrayAllocator(on_disk)
        zeros = self._arrays.zeros
        self._digests = zeros((size.candidates, 2), np.int64)
        self._signatures = zeros((size.candidates, width), np.uint8)
        self._numbers = zeros(size.candidates, np.int64)
        self._keepers = zeros(size.candidates, np.int64)
        self._last_met_by = zeros(size.candidates, np.int64)
        self._names = zeros(size.name_bytes, np.uint8)
        self._name_offsets = zeros(size.candidates + 1, np.int64)
        self._buckets = zeros((table_size(size.buckets), 3), np.int64)
        self._links = zeros((size.keys + 1, 2), np.int64)
        self._link_count = 0
        self._count = 0

    def judge(self, batch: pa.RecordBatch) -> Duplicates:
        own = self._store(batch)
        candidates = (self._digests, self._signatures, self._numbers, self._keepers, self._last_met_by)
        chains = (self._buckets, self._links, self._link_count)
        keys, key_offsets = from_column(batch["keys"])
        self._link_count = _judge(own.start, keys, key_offsets, *candidates, *chains, *self._needed_bytes)

        dropped = own.start + np.flatnonzero(self._keepers[own] != np.arange(own.start, own.stop))
        keepers = self._keepers[dropped]
        is_exact = (self._digests[keepers] == self._digests[dropped]).all(axis=1)
        starts = self._name_offsets[keepers]
        names = take_ranges(self._names, starts, self._name_offsets[keepers + 1] - starts)
        duplicates = Duplicates(self._numbers[dropped], is_exact, names)
        self._arrays.page_out()
        return duplicates

    def _store(self, batch: pa.RecordBatch) -> slice:
        own = slice(self._count, self._count + len(batch))
        self._count = own.stop
        sketches = sketch_rows(batch)
        self._digests[own].view(np.uint8)[:] = sketches[:, :DIGEST_BYTES]
        self._signatures[own] = sketches[:, DIGEST_BYTES:]
        self._numbers[own] = to_numpy(batch["number"])
        names = from_column(batch["source"])
        name_start = self._name_offsets[own.start]
        self._names[name_start : name_start + len(names.values)] = names.values
        self._name_offsets[own.start : own.stop + 1] = name_start + names.offsets
        return own


@kernel
def _judge(
    first: int,
    keys: Array,
    key_offsets: Array,
    digests: Array,
    signatures: Array,
    numbers: Array,
    keepers: Array,
    last_met_by: Array,
    buckets: Array,
    links: Array,
    link_count: int,
    threshold: int,
    close: int,
    nearly: int,
) -> int:
    """Set `keepers` of the candidates from `first` on, link them into their buckets, and return the count of links.

    `threshold`, `close` and `nearly` are numbers of signature bytes that must agree: at the threshold, above and below.
    """
    for i in range(len(key_offsets) - 1):
        candidate = first + i
        own_keys = keys[key_offsets[i] : key_offsets[i + 1]]
        original = _original(candidate, own_keys, digests, buckets, links)
        if original != _NOBODY:
            keepers[candidate] = keepers[original]
            continue
        slots = np.array([slot_of(buckets, key) for key in own_keys])
        others = (signatures, numbers, keepers, last_met_by, links)
        keeper = _best_keeper(candidate, buckets[:, _KEPT][slots], threshold, nearly, *others)
        if keeper == _NOBODY:
            keeper = _best_keeper(candidate, buckets[:, _DROPPED][slots], close, nearly, *others)
        keepers[candidate] = candidate if keeper == _NOBODY else keeper
        chain = _KEPT if keeper == _NOBODY else _DROPPED
        for slot in slots:
            link_count += 1
            links[link_count, _MEMBER] = candidate
            links[link_count, _NEXT] = buckets[slot, chain]
            buckets[slot, chain] = link_count
    return link_count


@kernel
def _original(candidate: int, own_keys: Array, digests: Array, buckets: Array, links: Array) -> int:
    """The earlier candidate with the same digest. The first half of a digest is one of the keys, if it is shared."""
    for key in own_keys:
        if key != digests[candidate, 0]:
            continue
        slot = slot_of(buckets, key)
        for chain in (_KEPT, _DROPPED):
            link = buckets[slot, chain]
            while link != _END:
                other = links[link, _MEMBER]
                if digests[other, 1] == digests[candidate, 1]:
                    return other
                link = links[link, _NEXT]
    return _NOBODY


@kernel
def _best_keeper(
    candidate: int,
    chains: Array,
    needed: int,
    nearly: int,
    signatures: Array,
    numbers: Array,
    keepers: Array,
    last_met_by: Array,
    links: Array,
) -> int:
    """The keeper of the member of these chains that is most like the candidate. The first in the input wins a tie."""
    best_keeper = _NOBODY
    most_agreeing = needed
    for link in chains:
        for _ in range(_REACH):
            if link == _END:
                break
            other = links[link, _MEMBER]
            link = links[link, _NEXT]
            if last_met_by[other] == candidate:
                continue
            last_met_by[other] = candidate
            agreeing = _agreeing(signatures, candidate, other)
            if agreeing < most_agreeing:
                continue
            keeper = keepers[other]
            is_better = best_keeper == _NOBODY or agreeing > most_agreeing or numbers[keeper] < numbers[best_keeper]
            if is_better and _agreeing(signatures, candidate, keeper) >= nearly:
                most_agreeing = agreeing
                best_keeper = keeper
    return best_keeper


@kernel
def _agreeing(signatures: Array, first: int, second: int) -> int:
    count = np.int32(0)
    for i in range(signatures.shape[1]):
        count = np.int32(count + (signatures[first, i] == signatures[second, i]))
    return int(count)


class InputChecksum:
    """A checksum of a portion's screened documents, to notice a source that changes between the two readings."""

    def __init__(self) -> None:
        # One hash for each array, so that it does not matter where batches end.
        self._text = xxhash.xxh3_64()
        self._lengths = xxhash.xxh3_64()
        self._kept = xxhash.xxh3_64()

    def update(self, batch: pa.RecordBatch) -> None:
        texts = from_column(batch["content"])
        self._text.update(texts.values.data)
        self._lengths.update(texts.lengths.data)
        self._kept.update(documents.is_kept(batch).data)

    def hexdigest(self) -> str:
        return self._text.hexdigest() + self._lengths.hexdigest() + self._kept.hexdigest()


def as_batch(duplicates: Duplicates, first: int) -> pa.RecordBatch:
    """`first` is the number of their portion's first document."""
    rows = to_arrow(duplicates.numbers - first)
    exact = to_arrow(duplicates.is_exact.view(np.uint8))
    return pa.RecordBatch.from_arrays([rows, exact, to_strings(duplicates.keepers)], schema=SCHEMA)


@dataclass(frozen=True)
class Verdicts:
    """Where one portion's duplicates are listed: in the same sections of each judge's file."""

    folder: str
    files: list[SectionFile]
    sections: list[int]
    checksum: str  # The `InputChecksum` of the first reading.

    def read(self) -> pa.RecordBatch:
        batches = [to_batch(b"", SCHEMA)]
        for section in self.sections:
            found = read_each(self.folder, self.files, section, section + 1)
            batches += [to_batch(data, SCHEMA) for data in found if data]
        listed = pa.concat_batches(batches)
        return listed.take(to_arrow(np.argsort(to_numpy(listed["row"]))))


class DuplicateMarker:
    """Drops the duplicates from a portion's screened batches, which it must be given in order."""

    def __init__(self, verdicts: Verdicts) -> None:
        listed = verdicts.read()
        self.keepers = listed.select(["duplicate_of"])
        rows = to_numpy(listed["row"])
        is_exact = to_numpy(listed["exact"]) > 0
        self._rows = {EXACT: rows[is_exact], NEAR: rows[~is_exact]}
        self._first_row = 0
        self._checksum = InputChecksum()
        self._expected_checksum = verdicts.checksum

    def mark(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        self._checksum.update(batch)
        passed = np.flatnonzero(documents.is_kept(batch))
        for reason, rows in self._rows.items():
            start, stop = np.searchsorted(rows, [self._first_row, self._first_row + len(passed)])
            is_duplicate = np.zeros(len(batch), bool)
            is_duplicate[passed[rows[start:stop] - self._first_row]] = True
            batch = documents.drop(batch, is_duplicate, reason)
        self._first_row += len(passed)
        return batch

    def check_unchanged(self, task_name: str) -> None:
        if self._checksum.hexdigest() != self._expected_checksum:
            raise NothingToKeep(
                f"The sources changed during the run (in task {task_name}). "
                "Run the command again when nothing writes to them."
            )
