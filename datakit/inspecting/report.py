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
import pyarrow.parquet as pq
from numpy.typing import NDArray

from datakit import storage
from datakit.arrays.ragged import from_column, to_numpy
from datakit.errors import DatakitError, UsageError
from datakit.inspecting.rows import WAY_OUT, DecodedExample, ExampleDecoder, SplitRows
from datakit.inspecting.summary import SummaryLine, summary_lines, warnings
from datakit.shards.examples import Examples
from datakit.shards.manifest import Manifest, TokenManifest
from datakit.shards.output import DROPPED, Output, TokenOutput, open_output
from datakit.wording import counted

_PICTURE_ROWS = 24
_CANDIDATES = 16  # Rows among which to look for an infilled one.

_LENGTH_BINS = 16
_FILL_EDGES = (0, 500, 800, 900, 950, 980, 990, 995, 1000)  # In thousandths. Nearly all rows are nearly full.

_SAMPLES_FOR_REASON = 3
_MOST_GROUPS = 32  # How many row groups of dropped.parquet are searched. A rare reason may then have no sample.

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

    @property
    def samples_lacking(self) -> int:
        return min(_SAMPLES_FOR_REASON, self.count) - len(self.samples)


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
        self._output = open_output(folder)
        self._split = split or self._output.splits[0]
        self._rows = SplitRows(self._output, self._split)
        self._ranges = self._rows.ranges_to_measure()
        self._seed = seed % 2**64

    def report(self, samples: int, rows: list[int]) -> OutputReport:
        """With these `rows` decoded or, if none are given, this many random `samples`."""
        for row in rows:
            if not 0 <= row < self._rows.count:
                size = counted(self._rows.count, "row")
                raise UsageError(f'--row {row}: the split "{self._split}" has {size}, from 0.')
        manifest = self._output.manifest
        read_row = self._decode if isinstance(manifest, TokenManifest) else self._document
        summary = summary_lines(self._output.folder, manifest)
        summary += [("warning", text) for text in warnings(manifest)]
        return OutputReport(
            folder=self._output.folder,
            manifest=manifest,
            summary=summary,
            splits={split: _split_sizes(self._output, split) for split in self._output.splits},
            split=self._split,
            histograms=_histograms(manifest, self._rows, self._ranges),
            samples=[read_row(row) for row in rows or self._samples(samples)],
            dropped=_dropped_samples(self._output, self._seed),
        )

    def picture(self) -> list[DecodedRow]:
        """Some rows as their parts' roles and lengths, without text."""
        if not isinstance(self._output, TokenOutput):
            return []
        return [self._decode(row, with_text=False) for row in sorted(self._draw(_PICTURE_ROWS))]

    def _samples(self, count: int) -> list[int]:
        """Random rows. The first is an infilled one, which is what people come to see."""
        rows = self._draw(max(count, _CANDIDATES))
        manifest = self._output.manifest
        if count and isinstance(manifest, TokenManifest) and manifest.formats:
            infilled = next(filter(self._is_infilled, rows), None)
            rows.sort(key=lambda row: row != infilled)
        return rows[:count]

    def _is_infilled(self, row: int) -> bool:
        return any(example.infilled for example in self._decode(row, with_text=False).examples)

    def _draw(self, count: int) -> list[int]:
        """Random rows of the measured ranges, whose shards are open already."""
        starts = [0, *itertools.accumulate(map(len, self._ranges))]
        rows = []
        for place in random.Random(self._seed).sample(range(starts[-1]), min(count, starts[-1])):
            number = bisect.bisect_right(starts, place) - 1
            rows.append(self._ranges[number][place - starts[number]])
        return rows

    @functools.cached_property
    def _decoder(self) -> ExampleDecoder:
        assert isinstance(self._output, TokenOutput)
        return ExampleDecoder(self._output)

    def _document(self, number: int) -> DocumentRow:
        row = self._rows.row(number)
        return DocumentRow(number, row["source"][0].as_py(), row["content"][0].as_py())

    def _decode(self, number: int, with_text: bool = True) -> DecodedRow:
        examples = Examples.from_batch(self._rows.row(number))
        if examples.ids.values.max(initial=0) >= self._decoder.tokenizer.vocab_size:
            raise DatakitError(f"{self._rows.path(number)}: holds an id that the tokenizer lacks. {WAY_OUT}")
        decoded = [self._decoder.decode(example, with_text) for example in examples.each()]
        return DecodedRow(number, sum(example.tokens for example in decoded), decoded)


def _split_sizes(output: Output, split: str) -> dict[str, int]:
    shards = output.shards(split)
    sums = {key: sum(getattr(shard, key) for shard in shards) for key in ("rows", "examples", "tokens", "bytes")}
    return {"shards": len(shards), **sums}


def _histograms(manifest: Manifest, rows: SplitRows, ranges: list[range]) -> dict[str, Histogram]:
    batches = [batch for each in ranges for batch in rows.read(each)]
    measured = sum(map(len, ranges))
    if not measured:
        return {}

    def histogram(title: str, values: NDArray[Any], bins: list[Bin]) -> Histogram:
        numbers = np.searchsorted([each.low for each in bins[1:]], values, side="right")
        for each, count in zip(bins, np.bincount(numbers, minlength=len(bins)).tolist(), strict=True):
            each.count = count
        return Histogram(title, measured, measured < rows.count, bins)

    if not isinstance(manifest, TokenManifest):
        sizes = _lengths(batches, "content")
        return {"length": histogram("Bytes in a document", sizes, _doubling_bins(int(sizes.min()), int(sizes.max())))}
    row_lengths = _lengths(batches, "input_ids")
    if manifest.kind == "examples":
        return {"length": histogram("Tokens in an example", row_lengths, _even_bins(manifest.seq_len))}
    example_lengths = np.concatenate([from_column(batch["seq_lengths"]).values for batch in batches])
    return {
        "length": histogram("Tokens in an example", example_lengths, _even_bins(manifest.seq_len)),
        "fill": histogram("Fill of a row", row_lengths, _fill_bins(manifest.seq_len)),
    }


def _lengths(batches: list[pa.RecordBatch], column: str) -> NDArray[Any]:
    return np.concatenate([from_column(batch[column]).lengths for batch in batches])


def _doubling_bins(least: int, most: int) -> list[Bin]:
    return _bins([(1 << bits) // 2 for bits in range(least.bit_length(), most.bit_length() + 2)])


def _even_bins(seq_len: int) -> list[Bin]:
    return _bins(sorted({seq_len * i // _LENGTH_BINS + 1 for i in range(_LENGTH_BINS + 1)}))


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


def _dropped_samples(output: Output, seed: int) -> dict[str, DroppedSamples]:
    """By reason, the most common first."""
    found = {reason: DroppedSamples(count, []) for reason, count in output.manifest.dropped.items() if count}
    if found:
        try:
            _add_samples(output.path(DROPPED), found, np.random.default_rng(seed))
        except (pa.ArrowException, OSError, KeyError) as error:
            raise DatakitError(f"{output.path(DROPPED)}: missing or damaged ({error}). {WAY_OUT}") from None
    return found


def _add_samples(path: str, found: dict[str, DroppedSamples], rng: np.random.Generator) -> None:
    """Look at the reasons of random row groups, and read a whole group only if it has a reason that lacks samples."""
    with storage.open_read(path) as file:
        table = pq.ParquetFile(file, read_dictionary=["reason"])
        for group in rng.permutation(table.num_row_groups)[:_MOST_GROUPS].tolist():
            if not any(entry.samples_lacking for entry in found.values()):
                return
            reasons = table.read_row_group(group, ["reason"], use_threads=False)["reason"].combine_chunks()
            chosen = []
            for code, reason in enumerate(reasons.dictionary.to_pylist()):
                rows = rng.permutation(np.flatnonzero(to_numpy(reasons.indices) == code))
                lacking = found[reason].samples_lacking if reason in found else 0
                chosen += [(reason, row) for row in rows[:lacking]]
            if chosen:
                listed = table.read_row_group(group, use_threads=False).drop_columns("reason")
                for reason, row in chosen:
                    found[reason].samples += listed.slice(row, 1).to_pylist()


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
