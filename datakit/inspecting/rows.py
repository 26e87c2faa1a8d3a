"""Reading the rows of one split by their numbers, and decoding their examples into text."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from datakit import storage
from datakit.errors import DatakitError
from datakit.examples.kind import MixedReader
from datakit.shards.examples import IGNORED, Example
from datakit.shards.files import read_shard
from datakit.shards.output import TOKENIZER, Output, TokenOutput
from datakit.tokenization.tokenizer import Tokenizer

WAY_OUT = "Run `datakit verify` on its folder, then copy or make it again."

# Within these limits, histograms count every row. A memory-mapped shard gives its lengths for four bytes a row, while
# Parquet and remote shards must be read whole.
_MOST_SHARDS = 256
_MOST_MAPPED_ROWS = 1 << 20
_MOST_READ_BYTES = 16 << 20
# Past the limits, they count this many ranges of at most this many rows.
_MAPPED_RANGES = 128
_READ_RANGES = 8
_RANGE_ROWS = 2048
_RANGE_DOCUMENTS = 128


class _ShardPart(NamedTuple):
    """Rows of a shard that were read together."""

    first_row: int  # In the shard.
    batches: list[pa.RecordBatch]


class SplitRows:
    """A shard is opened when a row of it is first asked for."""

    def __init__(self, output: Output, split: str) -> None:
        self._output = output
        self._shards = output.shards(split)
        self._starts = [0, *itertools.accumulate(shard.rows for shard in self._shards)]
        self._holds_documents = output.manifest.kind == "documents"
        self._blocks: dict[tuple[int, int], _ShardPart] = {}  # By shard and row group.
        self.count = self._starts[-1]

    def ranges_to_measure(self) -> list[range]:
        """All rows if their lengths are cheap to read, or else ranges at even distances, each within a shard."""
        if self._holds_documents or storage.is_url(self._output.folder):
            is_small = sum(shard.bytes for shard in self._shards) <= _MOST_READ_BYTES
            count = _READ_RANGES
        else:
            is_small = self.count <= _MOST_MAPPED_ROWS
            count = _MAPPED_RANGES
        if is_small and len(self._shards) <= _MOST_SHARDS:
            return [range(self.count)]
        widest = _RANGE_DOCUMENTS if self._holds_documents else _RANGE_ROWS
        width = max(1, min(widest, self.count // max(count, len(self._shards))))
        starts = sorted({self.count * (2 * i + 1) // (2 * count) for i in range(min(count, self.count))})
        return [range(start, min(start + width, self._shard_end(start))) for start in starts]

    def first_row(self, file: str) -> int:
        return self._starts[[shard.file for shard in self._shards].index(file)]

    def path(self, row: int) -> str:
        return self._output.path(self._shards[self._shard_of(row)].file)

    def row(self, number: int) -> pa.RecordBatch:
        batch = next(self.read(range(number, number + 1)))
        try:
            batch.validate(full=True)
        except pa.ArrowException as error:
            raise DatakitError(f"{self.path(number)}: damaged ({error}). {WAY_OUT}") from None
        return batch

    def read(self, rows: range) -> Iterator[pa.RecordBatch]:
        row = rows.start
        while row < rows.stop:
            stop = min(rows.stop, self._shard_end(row))
            block = self._block(row)
            batch_start = self._starts[self._shard_of(row)] + block.first_row
            row_before = row
            for batch in block.batches:
                if row < min(batch_start + len(batch), stop):
                    wanted = batch.slice(row - batch_start, stop - row)
                    yield wanted
                    row += len(wanted)
                batch_start += len(batch)
            if row == row_before:
                raise DatakitError(f"{self.path(row)}: has fewer rows than the manifest says. {WAY_OUT}")

    def _shard_of(self, row: int) -> int:
        return bisect.bisect_right(self._starts, row) - 1

    def _shard_end(self, row: int) -> int:
        return self._starts[self._shard_of(row) + 1]

    def _block(self, row: int) -> _ShardPart:
        """The Arrow shard, or the Parquet row group, that holds this row."""
        shard = self._shard_of(row)
        try:
            if self._holds_documents:
                return self._row_group(shard, row - self._starts[shard])
            return self._whole_shard(shard)
        except FileNotFoundError:
            raise DatakitError(f"{self.path(row)}: this shard is missing. {WAY_OUT}") from None
        except (pa.ArrowException, OSError) as error:
            raise DatakitError(f"{self.path(row)}: damaged ({error}). {WAY_OUT}") from None

    def _whole_shard(self, number: int) -> _ShardPart:
        if (number, 0) not in self._blocks:
            shard = self._shards[number]
            batches = read_shard(self._output.path(shard.file), shard)
            for batch in batches:
                batch.validate()
            self._blocks[number, 0] = _ShardPart(0, batches)
        return self._blocks[number, 0]

    def _row_group(self, number: int, row: int) -> _ShardPart:
        with storage.open_read(self._output.path(self._shards[number].file)) as file:
            table = pq.ParquetFile(file)
            sizes = (table.metadata.row_group(group).num_rows for group in range(table.num_row_groups))
            starts = [0, *itertools.accumulate(sizes)]
            if row >= starts[-1]:
                return _ShardPart(starts[-1], [])
            group = bisect.bisect_right(starts, row) - 1
            if (number, group) not in self._blocks:
                read = table.read_row_group(group, ["source", "content"], use_threads=False)
                self._blocks[number, group] = _ShardPart(starts[group], read.to_batches())
        return self._blocks[number, group]


class TextPart(msgspec.Struct):
    """Consecutive tokens of an example that have the same role."""

    role: str  # "sentinel", "text", or what the example's kind calls it.
    tokens: int
    trained: bool
    text: str

    @property
    def look(self) -> str:
        """How it is drawn: sentinel, middle, joined (a middle with no sentinel before it), text or untrained."""
        if self.role in ("sentinel", "middle"):
            return self.role
        if "middle" in self.role:
            return "joined"
        return "text" if self.trained else "untrained"


class DecodedExample(msgspec.Struct):
    source: str
    piece: int
    tokens: int
    infilled: bool
    parts: list[TextPart]


class ExampleDecoder:
    def __init__(self, output: TokenOutput) -> None:
        self.tokenizer = Tokenizer.load(output.path(TOKENIZER))
        self._spell = speller(self.tokenizer)
        self._controls = {token["id"]: token["content"] for token in self.tokenizer.spec["added_tokens"]}
        self._undoers = MixedReader(output.manifest, self.tokenizer)

    def decode(self, example: Example, with_text: bool) -> DecodedExample:
        roles: dict[int, str] = {}
        infilled = False
        found = self._undoers.read(example)
        if found:
            undoer, reading = found
            roles = undoer.roles(reading)
            infilled = reading.infilled
        parts = self._parts(example, roles, with_text) if len(example.ids) else []
        return DecodedExample(example.source, example.piece, len(example.ids), infilled, parts)

    def _parts(self, example: Example, roles: dict[int, str], with_text: bool) -> list[TextPart]:
        """A part ends at each sentinel, and where training starts or stops."""
        ids = example.ids
        is_control = np.isin(ids, self.tokenizer.special_ids)
        trained = np.ones(len(ids), bool) if example.labels is None else example.labels != IGNORED
        ends_part = is_control[1:] | is_control[:-1] | (trained[1:] != trained[:-1])
        edges = sorted({0, *(np.flatnonzero(ends_part) + 1).tolist(), *roles, len(ids)})
        parts = []
        role = "text"
        for start, stop in itertools.pairwise(edges):
            if is_control[start]:
                role = "sentinel"
                text = self._controls[int(ids[start])]
            else:
                role = roles.get(start, "text" if start == 0 or is_control[start - 1] else role)
                text = self._spell(ids[start:stop].tolist()) if with_text else ""
            parts.append(TextPart(role, stop - start, bool(trained[start]), text))
        return parts


def speller(tokenizer: Tokenizer) -> Callable[[list[int]], str]:
    """Gives the text of ids. Unlike a tokenizer's decoder, it keeps a leading space, which after a cut is real."""
    spellings = tokenizer.spellings
    if spellings is None:
        return functools.partial(tokenizer.reference.decode, skip_special_tokens=False)
    return lambda ids: b"".join(spellings.item(i).tobytes() for i in ids).decode(errors="backslashreplace")
