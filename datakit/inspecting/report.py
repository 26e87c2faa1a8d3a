"""What `inspect` finds out about an output: histograms, samples of its rows, and samples of what was dropped.

The terminal and the page only draw this report.
"""

import bisect
import functools
import itertools
import math
import random
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from datakit.arrays.ragged import from_column
from datakit.errors import DatakitError, UsageError
from datakit.inspecting.rows import DecodedExample, ExampleDecoder, SplitRows
from datakit.inspecting.summary import SummaryLine, summary_lines, warnings
from datakit.shards.examples import Examples
from datakit.shards.ledger import sample_dropped
from datakit.shards.manifest import Manifest, TokenManifest
from datakit.shards.output import DROPPED, MAKE_AGAIN, Output, TokenOutput, open_output
from datakit.wording import counted

_PICTURE_ROWS = 24
_CANDIDATES = 16  # Rows among which to look for an infilled one.

_LENGTH_BINS = 16
_FILL_EDGES = (0, 500, 800, 900, 950, 980, 990, 995, 1000)  # In thousandths. Nearly all rows are nearly full.

# A long text is shown by this much of each end, unless that leaves out too little to matter.
_KEPT_LINES = 4
_KEPT_CHARACTERS = 600
_LEAST_LEFT_OUT = 200


class Bin(msgspec.Struct):
    label: str
    low: int  # Both ends are included.
    high: int
    count: int = 0


class Histogram(msgspec.Struct):
    title: str
    rows: int  # How many were measured.
    sampled: bool
    bins: list[Bin]


class DroppedSamples(msgspec.Struct):
    count: int
    samples: list[dict[str, str | None]]  # Rows of the table, without their reason.


class DecodedRow(msgspec.Struct):
    row: int
    tokens: int
    examples: list[DecodedExample]


class DocumentRow(msgspec.Struct):
    row: int
    source: str
    text: str


class OutputReport(msgspec.Struct):
    folder: str
    manifest: Manifest
    summary: list[SummaryLine]
    splits: dict[str, dict[str, int]]
    split: str  # That of the histograms and the samples.
    histograms: dict[str, Histogram]
    samples: list[DecodedRow | DocumentRow]
    dropped: dict[str, DroppedSamples]

    def to_dict(self) -> dict[str, Any]:
        """docs/inspect.md describes the keys."""
        values = msgspec.to_builtins(self)
        manifest = values.pop("manifest")
        del manifest["shards"]
        return dict(manifest | values)


class Inspector:
    """Looks at one split of an output. The seed chooses the samples."""

    def __init__(self, folder: str, split: str | None, seed: int) -> None:
        self.output = open_output(folder)
        self._split = split or self.output.splits[0]
        self._rows = SplitRows(self.output, self._split)
        self._blocks = self._rows.blocks_to_measure()
        self._seed = seed

    def report(self, samples: int, rows: list[int]) -> OutputReport:
        """With these `rows` decoded or, if none are given, this many random `samples`."""
        for row in rows:
            if not 0 <= row < self._rows.count:
                size = counted(self._rows.count, "row")
                raise UsageError(f'--row {row}: the split "{self._split}" has {size}, from 0.')
        manifest = self.output.manifest
        read_row = self._decode if isinstance(manifest, TokenManifest) else self._document
        summary = summary_lines(self.output.folder, manifest)
        summary += [("warning", text) for text in warnings(manifest)]
        dropped = sample_dropped(self.output.path(DROPPED), manifest.dropped)
        return OutputReport(
            folder=self.output.folder,
            manifest=manifest,
            summary=summary,
            splits={split: _split_sizes(self.output, split) for split in self.output.splits},
            split=self._split,
            histograms=_histograms(manifest, list(self._blocks.values()), self._rows.count),
            samples=[read_row(row) for row in rows or self._samples(samples)],
            dropped={reason: DroppedSamples(count, dropped[reason]) for reason, count in manifest.dropped.items()},
        )

    def picture(self) -> list[DecodedRow]:
        """Some rows as their parts' roles and lengths, without text."""
        if not isinstance(self.output, TokenOutput):
            return []
        return [self._decode(row, with_text=False) for row in sorted(self._draw(_PICTURE_ROWS))]

    def _samples(self, count: int) -> list[int]:
        """Random rows. The first is an infilled one, which is what people come to see."""
        rows = self._draw(max(count, _CANDIDATES))
        manifest = self.output.manifest
        if count and isinstance(manifest, TokenManifest) and manifest.formats:
            infilled = next(filter(self._is_infilled, rows), None)
            rows.sort(key=lambda row: row != infilled)
        return rows[:count]

    def _is_infilled(self, row: int) -> bool:
        return any(example.infilled for example in self._decode(row, with_text=False).examples)

    def _draw(self, count: int) -> list[int]:
        """Random rows of the measured blocks, which are read already."""
        first_rows = list(self._blocks)
        starts = [0, *itertools.accumulate(map(len, self._blocks.values()))]
        rows = []
        for place in random.Random(self._seed).sample(range(starts[-1]), min(count, starts[-1])):
            block = bisect.bisect_right(starts, place) - 1
            rows.append(first_rows[block] + place - starts[block])
        return rows

    @functools.cached_property
    def _decoder(self) -> ExampleDecoder:
        assert isinstance(self.output, TokenOutput)
        return ExampleDecoder(self.output)

    def _document(self, number: int) -> DocumentRow:
        row = self._rows.row(number)
        return DocumentRow(number, row["source"][0].as_py(), row["content"][0].as_py())

    def _decode(self, number: int, with_text: bool = True) -> DecodedRow:
        examples = Examples.from_batch(self._rows.row(number))
        if examples.ids.values.max(initial=0) >= self._decoder.tokenizer.vocab_size:
            raise DatakitError(f"{self._rows.path(number)}: holds an id that the tokenizer lacks. {MAKE_AGAIN}")
        decoded = [self._decoder.decode(example, with_text) for example in examples.each()]
        return DecodedRow(number, sum(example.tokens for example in decoded), decoded)


def _split_sizes(output: Output, split: str) -> dict[str, int]:
    shards = output.shards(split)
    sums = {key: sum(getattr(shard, key) for shard in shards) for key in ("rows", "examples", "tokens", "bytes")}
    return {"shards": len(shards), **sums}


def _histograms(manifest: Manifest, blocks: list[pa.Table], row_count: int) -> dict[str, Histogram]:
    batches = [batch for block in blocks for batch in block.to_batches()]
    measured = sum(map(len, blocks))
    if not measured:
        return {}

    def histogram(title: str, values: NDArray[Any], bins: list[Bin]) -> Histogram:
        numbers = np.searchsorted([each.low for each in bins[1:]], values, side="right")
        for each, count in zip(bins, np.bincount(numbers, minlength=len(bins)).tolist(), strict=True):
            each.count = count
        return Histogram(title, measured, measured < row_count, bins)

    if not isinstance(manifest, TokenManifest):
        sizes = _lengths(batches, "content")
        bit_lengths = range(int(sizes.min()).bit_length(), int(sizes.max()).bit_length() + 2)
        return {"length": histogram("Bytes in a document", sizes, _bins([(1 << bits) // 2 for bits in bit_lengths]))}
    even_bins = _bins(sorted({manifest.seq_len * i // _LENGTH_BINS + 1 for i in range(_LENGTH_BINS + 1)}))
    row_lengths = _lengths(batches, "input_ids")
    if manifest.kind == "examples":
        return {"length": histogram("Tokens in an example", row_lengths, even_bins)}
    example_lengths = np.concatenate([from_column(batch["seq_lengths"]).values for batch in batches])
    return {
        "length": histogram("Tokens in an example", example_lengths, even_bins),
        "fill": histogram("Fill of a row", row_lengths, _fill_bins(manifest.seq_len)),
    }


def _lengths(batches: list[pa.RecordBatch], column: str) -> NDArray[Any]:
    return np.concatenate([from_column(batch[column]).lengths for batch in batches])


def _bins(edges: list[int]) -> list[Bin]:
    """Each bin goes from one edge to just before the next."""
    bins = []
    for low, stop in itertools.pairwise(edges):
        high = stop - 1
        bins.append(Bin(f"{low:,}-{high:,}" if low < high else f"{low:,}", low, high))
    return bins


def _fill_bins(seq_len: int) -> list[Bin]:
    bins = []
    for lower, upper in itertools.pairwise(_FILL_EDGES):
        low = math.ceil(lower * seq_len / 1000)
        high = math.ceil(upper * seq_len / 1000) - 1
        if low <= high:
            bins.append(Bin(f"{lower / 10:g}-{upper / 10:g}%", low, high))
    return [*bins, Bin("full", seq_len, seq_len)]


def shortened(text: str, full: bool) -> tuple[str, str, str]:
    """The start of a text, a remark on what is left out, and its end."""
    lines = text.split("\n")
    head = "\n".join(lines[:_KEPT_LINES])[:_KEPT_CHARACTERS]
    tail = "\n".join(lines[-_KEPT_LINES:])[-_KEPT_CHARACTERS:]
    if full or len(text) - len(head) - len(tail) < _LEAST_LEFT_OUT:
        return text, "", ""
    left_out = text[len(head) : len(text) - len(tail)]
    if left_out.startswith("\n") and left_out.endswith("\n"):
        whole_lines = left_out.count("\n") - 1
        return head + "\n", f"… {counted(whole_lines, 'line')} …", "\n" + tail
    return head, f" … {len(left_out):,} characters … ", tail
