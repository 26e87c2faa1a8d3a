"""Reading the rows of one split by their numbers, and decoding their examples into text."""

import bisect
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from datakit import storage
from datakit.errors import DatakitError
from datakit.examples.kind import MixedReader
from datakit.shards.examples import IGNORED, Example
from datakit.shards.files import read_shard
from datakit.shards.output import MAKE_AGAIN, TOKENIZER, Output, TokenOutput
from datakit.tokenization.tokenizer import Tokenizer

# Within these limits, histograms count every row. A memory-mapped shard gives its lengths for four bytes a row, while
# Parquet and remote shards must be read whole.
_MOST_SHARDS = 128
_MOST_MAPPED_ROWS = 1 << 20
_MOST_READ_BYTES = 16 << 20
_LEAST_BLOCKS = 8  # Past the limits, they count at least this many blocks.


class SplitRows:
    """Rows are read in blocks, when they are first asked for. A block is an Arrow shard or a Parquet row group."""

    def __init__(self, output: Output, split: str) -> None:
        self._output = output
        self._shards = output.shards(split)
        self._starts = [0, *itertools.accumulate(shard.rows for shard in self._shards)]
        self._holds_documents = output.manifest.kind == "documents"
        self._block = functools.cache(self._read_block)
        self.count = self._starts[-1]

    def blocks_to_measure(self) -> dict[int, pa.Table]:
        """Each block by its first row. For a large split, only the blocks at even distances."""
        count = min(max(_MOST_MAPPED_ROWS * len(self._shards) // (self.count or 1), _LEAST_BLOCKS), _MOST_SHARDS)
        is_small = len(self._shards) <= count
        if self._holds_documents or storage.is_url(self._output.folder):
            count = _LEAST_BLOCKS
            is_small &= sum(shard.bytes for shard in self._shards) <= _MOST_READ_BYTES
        if not is_small and self.count:
            return dict(self._block_at(self.count * (2 * i + 1) // (2 * count)) for i in range(count))
        blocks = {}
        row = 0
        while row < self.count:
            _, blocks[row] = self._block_at(row)
            row += len(blocks[row])
        return blocks

    def first_row(self, file: str) -> int:
        return self._starts[[shard.file for shard in self._shards].index(file)]

    def path(self, row: int) -> str:
        return self._output.path(self._shards[bisect.bisect_right(self._starts, row) - 1].file)

    def row(self, number: int) -> pa.RecordBatch:
        first_row, block = self._block_at(number)
        batch = next(filter(len, block.slice(number - first_row, 1).to_batches()))
        with _naming_damage(self.path(number)):
            batch.validate(full=True)
        return batch

    def _block_at(self, row: int) -> tuple[int, pa.Table]:
        """The block that holds this row, and the number of its first row."""
        shard = bisect.bisect_right(self._starts, row) - 1
        starts = [self._starts[shard]]
        with _naming_damage(self.path(row)):
            if self._holds_documents:
                with storage.open_read(self.path(row)) as file:
                    metadata = pq.read_metadata(file)
                for group in range(metadata.num_row_groups - 1):
                    starts.append(starts[-1] + metadata.row_group(group).num_rows)
            group = bisect.bisect_right(starts, row) - 1
            block = self._block(shard, group)
        if row >= starts[group] + len(block):
            raise DatakitError(f"{self.path(row)}: has fewer rows than the manifest says. {MAKE_AGAIN}")
        return starts[group], block

    def _read_block(self, shard: int, group: int) -> pa.Table:
        path = self._output.path(self._shards[shard].file)
        if self._holds_documents:
            with storage.open_read(path) as file:
                return pq.ParquetFile(file).read_row_group(group, ["source", "content"], use_threads=False)
        block = pa.Table.from_batches(read_shard(path, self._shards[shard]))
        block.validate()
        return block


@contextlib.contextmanager
def _naming_damage(path: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError) as error:
        raise DatakitError(f"{path}: missing or damaged ({error}). {MAKE_AGAIN}") from None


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
        self._readers = MixedReader(output.manifest, self.tokenizer)

    def decode(self, example: Example, with_text: bool) -> DecodedExample:
        """A part ends at each sentinel, and where training starts or stops."""
        ids = example.ids
        roles: dict[int, str] = {}
        infilled = False
        found = self._readers.read(example)
        if found:
            reader, parsed = found
            roles = reader.roles(parsed)
            infilled = parsed.infilled
        is_control = self.tokenizer.is_control[ids]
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
        return DecodedExample(example.source, example.piece, len(ids), infilled, parts)


def speller(tokenizer: Tokenizer) -> Callable[[list[int]], str]:
    """Gives the text of ids. Unlike a tokenizer's decoder, it keeps a leading space, which after a cut is real."""
    spellings = tokenizer.spellings
    if spellings is None:
        return functools.partial(tokenizer.reference.decode, skip_special_tokens=False)
    return lambda ids: b"".join(spellings.item(i).tobytes() for i in ids).decode(errors="backslashreplace")
