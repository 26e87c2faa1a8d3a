"""What `inspect` knows of an output. The terminal and the page only draw it."""

import bisect
import functools
import itertools
import random
from typing import Any

import msgspec

from datakit.errors import DatakitError, UsageError
from datakit.inspecting.decoding import DecodedExample, Decoder
from datakit.inspecting.dropped import Dropped, dropped_samples
from datakit.inspecting.histograms import Histogram, histograms
from datakit.inspecting.rows import WAY_OUT, Rows
from datakit.inspecting.summary import Line, summary_lines
from datakit.shards.examples import Examples
from datakit.shards.manifest import Manifest, TokenManifest
from datakit.shards.output import MANIFEST, Output, TokenOutput, open_output
from datakit.wording import counted

_PICTURE_ROWS = 24
_CANDIDATES = 16  # Rows among which to look for an infilled one.


class DecodedRow(msgspec.Struct):
    row: int
    tokens: int
    examples: list[DecodedExample]


class DocumentRow(msgspec.Struct):
    row: int
    source: str
    text: str


class Report(msgspec.Struct):
    folder: str
    manifest: Manifest
    summary: list[Line]
    splits: dict[str, dict[str, int]]
    split: str  # That of the histograms and the samples.
    histograms: dict[str, Histogram]
    samples: list[DecodedRow | DocumentRow]
    dropped: dict[str, Dropped]

    def to_dict(self) -> dict[str, Any]:
        """docs/inspect.md describes the keys."""
        values = msgspec.to_builtins(self)
        manifest = values.pop("manifest")
        del manifest["shards"]
        return dict(manifest | values)


class View:
    """One split of an output, and the seed that chooses rows from it."""

    def __init__(self, folder: str, split: str | None, seed: int) -> None:
        self._output = open_output(folder)
        if not self._output.splits:
            raise DatakitError(f"{self._output.path(MANIFEST)}: damaged (it lists no shard). Make the output again.")
        self._split = split or self._output.splits[0]
        self._rows = Rows(self._output, self._split)
        self._windows = self._rows.windows()
        self._seed = seed % 2**64

    def report(self, samples: int, rows: list[int]) -> Report:
        """With these `rows` decoded or, if there are none, so many `samples`."""
        for row in rows:
            if not 0 <= row < self._rows.count:
                size = counted(self._rows.count, "row")
                raise UsageError(f'--row {row}: the split "{self._split}" has {size}, from 0.')
        manifest = self._output.manifest
        read_row = self._decode if isinstance(manifest, TokenManifest) else self._document
        return Report(
            folder=self._output.folder,
            manifest=manifest,
            summary=[("output", self._output.folder), *summary_lines(manifest)],
            splits={split: _split_sizes(self._output, split) for split in self._output.splits},
            split=self._split,
            histograms=histograms(manifest, self._rows, self._windows),
            samples=[read_row(row) for row in rows or self._samples(samples)],
            dropped=dropped_samples(self._output, self._seed),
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
        """Rows of the windows, whose shards are open anyway."""
        starts = [0, *itertools.accumulate(map(len, self._windows))]
        rows = []
        for place in random.Random(self._seed).sample(range(starts[-1]), min(count, starts[-1])):
            window = bisect.bisect_right(starts, place) - 1
            rows.append(self._windows[window][place - starts[window]])
        return rows

    @functools.cached_property
    def _decoder(self) -> Decoder:
        assert isinstance(self._output, TokenOutput)
        return Decoder(self._output)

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
