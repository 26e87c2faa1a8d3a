"""Checking each shard by itself: its checksum, its columns, and the form of each example."""

from collections import Counter

import numpy as np
import pyarrow as pa

from datakit import storage
from datakit.arrays.ragged import Ragged, from_column, offsets_of
from datakit.errors import DatakitError
from datakit.kinds.digests import Notes
from datakit.kinds.table import Undoers
from datakit.packing.stored import rejoined
from datakit.shards.examples import Examples
from datakit.shards.files import read_shard
from datakit.shards.manifest import Shard
from datakit.shards.names import TOKENIZER
from datakit.shards.output import Output, TokenOutput
from datakit.shards.schema import IGNORED, id_dtype, shard_schema
from datakit.tokenization import anatomy
from datakit.tokenization.tokenizer import Tokenizer


class _Unsound(Exception):
    """What is wrong with the shard that is being checked."""


def check_documents(output: Output, shard: Shard) -> None:
    path = output.path(shard.file)
    way_out = "Copy it again, or make the output again."
    if not storage.exists(path):
        raise DatakitError(f"{path}: this shard is missing. {way_out}")
    if storage.checksum(path) != shard.checksum:
        raise DatakitError(f"{path}: its checksum differs from the manifest's. {way_out}")


def stray_shards(output: Output) -> list[str]:
    listed = {shard.file for shard in output.manifest.shards}
    present = [f"{split}/{name}" for split in output.splits for name in storage.list_names(output.path(split))]
    return [
        f"{output.path(file)}: the manifest does not list this shard. Move it out of the folder."
        for file in present
        if "/data-" in file and file not in listed
    ]


class TokenChecker:
    """Checks shards of tokens one by one, and counts what the manifest claims of them."""

    def __init__(self, output: TokenOutput, rebuilds: bool) -> None:
        self._output = output
        self._tokenizer = Tokenizer.load(output.path(TOKENIZER))
        if self._tokenizer.checksum != output.manifest.tokenizer.checksum:
            raise DatakitError(f"{output.path(TOKENIZER)}: is not the tokenizer that made the shards. Copy it again.")
        if rebuilds and anatomy.spellings(self._tokenizer) is None:
            raise DatakitError(
                f"{output.folder}: the ids of its tokenizer do not spell the text, so no document can be rebuilt. "
                "Leave out --source."
            )
        self.undoers = Undoers(output.manifest, self._tokenizer)

    def check(self, shard: Shard, counts: Counter[str], notes: Notes | None) -> None:
        path = self._output.path(shard.file)
        batches = read_shard(path, shard, check=True)
        try:
            for batch in batches:
                self._check_columns(batch)
            held = [Examples.from_batch(batch) for batch in batches]
            _check_sizes(shard, sum(map(len, batches)), held)
            if held and self._output.manifest.count("examples.cut"):
                held = [rejoined(batches)]
            for examples in held:
                self._check_examples(examples, shard, counts, notes)
        except _Unsound as problem:
            raise DatakitError(f"{path}: {problem}. Make the output again with --overwrite.") from None

    def _check_columns(self, batch: pa.RecordBatch) -> None:
        manifest = self._output.manifest
        vocab_size = self._tokenizer.vocab_size
        if not batch.schema.equals(shard_schema(manifest.kind, id_dtype(vocab_size), manifest.labels)):
            raise _Unsound("its columns are not those of the format")
        ids = from_column(batch["input_ids"])
        if ids.values.max(initial=0) >= vocab_size:
            raise _Unsound(f"it has the id {ids.values.max()}, and the tokenizer has only {vocab_size:,}")
        if ids.size and not 1 <= ids.lengths.min() <= ids.lengths.max() <= manifest.seq_len:
            raise _Unsound(f"it has a row that is empty, or longer than {manifest.seq_len} tokens")
        if manifest.kind == "packed":
            _check_boundaries(batch, ids)
        if manifest.labels:
            _check_labels(from_column(batch["labels"]), ids)

    def _check_examples(self, examples: Examples, shard: Shard, counts: Counter[str], notes: Notes | None) -> None:
        tokens = len(examples.ids.values)
        sentinels = int(np.count_nonzero(self._tokenizer.is_control.take(examples.ids.values)))
        counts["examples.total"] += examples.ids.size
        counts["tokens.out"] += tokens
        counts["tokens.sentinels"] += sentinels
        counts["tokens.source"] += tokens - sentinels
        for example in examples.each():
            found = self.undoers.read(example)
            if found is None:
                raise _Unsound(f"piece {example.piece} of {example.source} has its sentinels in no order of its format")
            undoer, reading = found
            fault = undoer.fault(example)
            if fault:
                raise _Unsound(f"{example.source} {fault}")
            counts["examples.infilled"] += reading.infilled
            if shard.draw == 0:
                counts["documents.kept"] += undoer.documents_started(example, reading)
            if notes:
                undoer.note(example, reading, notes)


def _check_sizes(shard: Shard, rows: int, held: list[Examples]) -> None:
    examples = sum(each.ids.size for each in held)
    tokens = sum(len(each.ids.values) for each in held)
    if (rows, examples, tokens) != (shard.rows, shard.examples, shard.tokens):
        raise _Unsound(f"it has {rows:,} rows, {examples:,} examples and {tokens:,} tokens, unlike the manifest")


def _check_boundaries(batch: pa.RecordBatch, ids: Ragged) -> None:
    lengths = from_column(batch["seq_lengths"])
    row_starts = offsets_of(lengths.values)[lengths.offsets]
    if lengths.values.min(initial=1) < 1 or (row_starts != ids.offsets).any():
        raise _Unsound("a row's seq_lengths do not add up to its length")
    for name in ("sources", "pieces"):
        if batch[name].value_lengths().to_pylist() != lengths.lengths.tolist():
            raise _Unsound("a row's sources and pieces do not match its seq_lengths")


def _check_labels(labels: Ragged, ids: Ragged) -> None:
    in_step = (labels.offsets == ids.offsets).all()
    if not in_step or ((labels.values != ids.values) & (labels.values != IGNORED)).any():
        raise _Unsound("its labels are not its ids")
