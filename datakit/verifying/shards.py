"""Checking an output without its sources: each shard's checksum, columns and examples, and the manifest's counts."""

import fnmatch
from collections import Counter
from collections.abc import Mapping

import pyarrow as pa

from datakit import storage
from datakit.arrays.ragged import Ragged, from_column, offsets_of
from datakit.errors import DatakitError
from datakit.examples.digests import DigestWriter
from datakit.examples.kind import MixedReader
from datakit.examples.reading import index_examples
from datakit.packing.rows import rejoined
from datakit.shards.examples import IGNORED, Examples, id_dtype, shard_schema
from datakit.shards.files import read_shard
from datakit.shards.ledger import read_listed
from datakit.shards.manifest import Shard
from datakit.shards.output import DOCUMENTS, MANIFEST, TOKENIZER, Output, TokenOutput
from datakit.shards.row_index import index_entries, index_file
from datakit.tokenization.tokenizer import Tokenizer


class _InvalidShard(Exception):
    """What is wrong with the shard that is being checked."""


def check_documents(output: Output, shard: Shard) -> None:
    path = output.path(shard.file)
    way_out = "Copy it again, or make the output again."
    if not storage.exists(path):
        raise DatakitError(f"{path}: this shard is missing. {way_out}")
    if storage.checksum(path) != shard.checksum:
        raise DatakitError(f"{path}: its checksum differs from the manifest's. {way_out}")


def stray_files(output: Output) -> list[str]:
    """The files that the manifest does not list, but that other programs would read as a part of the output."""
    listed = {*(shard.file for shard in output.manifest.shards), *output.list_files}
    folders = [*output.splits, DOCUMENTS]
    present = [f"{folder}/{name}" for folder in folders for name in storage.list_names(output.path(folder))]
    return [
        f"{output.path(file)}: the manifest does not list this file. Move it out of the folder."
        for file in present
        if file not in listed and ("/data-" in file or fnmatch.fnmatch(file, f"{DOCUMENTS}/*.parquet"))
    ]


def wrong_counts(output: Output, counted: Mapping[str, int]) -> list[str]:
    """Compare the manifest's counts with those found in the shards, which `counted` holds by their dotted names."""
    manifest = output.manifest
    found = {"documents.read": manifest.count("documents.kept") + manifest.count("documents.dropped"), **counted}
    if manifest.kind == "packed":
        found["rows.total"] = sum(shard.rows for shard in manifest.shards)
    reasons = Counter(reason for batch in read_listed(output, ["reason"]) for reason in batch["reason"].to_pylist())

    comparisons: list[tuple[str, object, object]] = [(name, manifest.count(name), found[name]) for name in found]
    comparisons.append(("documents.dropped", manifest.dropped, dict(reasons)))
    return [
        f"{output.path(MANIFEST)}: counts.{name} is {stated}, but the data has {actual}. Make it again."
        for name, stated, actual in comparisons
        if stated != actual
    ]


class TokenChecker:
    """Checks shards of tokens one by one, and counts what the manifest claims of them."""

    def __init__(self, output: TokenOutput, rebuilds: bool) -> None:
        self._output = output
        self._tokenizer = Tokenizer.load(output.path(TOKENIZER))
        if self._tokenizer.checksum != output.manifest.tokenizer.checksum:
            raise DatakitError(f"{output.path(TOKENIZER)}: is not the tokenizer that made the shards. Copy it again.")
        self._spellings = self._tokenizer.spellings if rebuilds else None
        if rebuilds and self._spellings is None:
            raise DatakitError(
                f"{output.folder}: its tokenizer cannot give the exact text back, so no document can be rebuilt. "
                "Leave out --source."
            )
        self.reader = MixedReader(output.manifest, self._tokenizer)

    def check(self, shard: Shard, counts: Counter[str], digests: DigestWriter | None) -> None:
        path = self._output.path(shard.file)
        batches = read_shard(path, shard, check=True)
        try:
            for batch in batches:
                self._check_columns(batch)
            self._check_row_index(shard, batches)
            held = [Examples.from_batch(batch) for batch in batches]
            _check_sizes(shard, sum(map(len, batches)), held)
            if held and self._output.manifest.count("examples.cut"):
                held = [rejoined(batches)]
            for examples in held:
                self._check_examples(examples, shard, counts, digests)
        except _InvalidShard as problem:
            raise DatakitError(f"{path}: {problem}. Make the output again with --overwrite.") from None

    def _check_row_index(self, shard: Shard, batches: list[pa.RecordBatch]) -> None:
        """Older outputs have none."""
        path = self._output.path(index_file(shard))
        if storage.exists(path) and storage.read_bytes(path) != b"".join(map(index_entries, batches)):
            raise DatakitError(f"{path}: is damaged. Copy it again, or make the output again with --overwrite.")

    def _check_columns(self, batch: pa.RecordBatch) -> None:
        manifest = self._output.manifest
        vocab_size = self._tokenizer.vocab_size
        if not batch.schema.equals(shard_schema(manifest.kind, id_dtype(vocab_size), manifest.labels)):
            raise _InvalidShard("its columns are not those of the format")
        ids = from_column(batch["input_ids"])
        if ids.values.max(initial=0) >= vocab_size:
            raise _InvalidShard(f"it has the id {ids.values.max()}, and the tokenizer has only {vocab_size:,}")
        if ids.size and not 1 <= ids.lengths.min() <= ids.lengths.max() <= manifest.seq_len:
            raise _InvalidShard(f"it has a row that is empty, or longer than {manifest.seq_len} tokens")
        if manifest.kind == "packed":
            _check_boundaries(batch, ids)
        if manifest.labels:
            _check_labels(from_column(batch["labels"]), ids)

    def _check_examples(
        self, examples: Examples, shard: Shard, counts: Counter[str], digests: DigestWriter | None
    ) -> None:
        sentinels = 0
        infilled = 0
        documents = 0
        for example in index_examples(examples, self._tokenizer, self._spellings):
            found = self.reader.read(example)
            if found is None:
                raise _InvalidShard(f"piece {example.piece} of {example.source} has wrong sentinels or labels")
            reader, parsed = found
            fault = reader.fault(example)
            if fault:
                raise _InvalidShard(f"{example.source} {fault}")
            if digests:
                reader.record(example, parsed, digests)
            sentinels += len(example.sentinels)
            infilled += parsed.infilled
            documents += reader.documents_started(example, parsed)
        counts["examples.total"] += examples.ids.size
        counts["examples.infilled"] += infilled
        counts["tokens.out"] += len(examples.ids.values)
        counts["tokens.sentinels"] += sentinels
        counts["tokens.source"] += len(examples.ids.values) - sentinels
        if shard.draw == 0:
            counts["documents.kept"] += documents


def _check_sizes(shard: Shard, rows: int, held: list[Examples]) -> None:
    examples = sum(each.ids.size for each in held)
    tokens = sum(len(each.ids.values) for each in held)
    if (rows, examples, tokens) != (shard.rows, shard.examples, shard.tokens):
        raise _InvalidShard(f"it has {rows:,} rows, {examples:,} examples and {tokens:,} tokens, unlike the manifest")


def _check_boundaries(batch: pa.RecordBatch, ids: Ragged) -> None:
    lengths = from_column(batch["seq_lengths"])
    row_starts = offsets_of(lengths.values)[lengths.offsets]
    if lengths.values.min(initial=1) < 1 or (row_starts != ids.offsets).any():
        raise _InvalidShard("a row's seq_lengths do not add up to its length")
    for name in ("sources", "pieces"):
        if batch[name].value_lengths().to_pylist() != lengths.lengths.tolist():
            raise _InvalidShard("a row's sources and pieces do not match its seq_lengths")


def _check_labels(labels: Ragged, ids: Ragged) -> None:
    in_step = (labels.offsets == ids.offsets).all()
    if not in_step or ((labels.values != ids.values) & (labels.values != IGNORED)).any():
        raise _InvalidShard("its labels are not its ids")
