"""The held-out documents to mask: a sample that depends on their content and the seed, not on their order."""

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from datakit.arrays.ragged import from_column
from datakit.arrays.randomness import content_keys, seed_key
from datakit.documents import is_kept
from datakit.errors import DatakitError
from datakit.evaluation.settings import EvalCommand
from datakit.filters.rules import filter_documents
from datakit.runtime.progress import progress
from datakit.runtime.run import temporary_run
from datakit.shards.ledger import Ledger, total
from datakit.sources.corpus import VALIDATION, Corpus, Paths, SourcePortion
from datakit.trainers.core.data import VALIDATION_SPLITS

log = logging.getLogger("datakit")


class Document(NamedTuple):
    key: int
    source: str
    path: str | None
    language: str | None
    text: bytes
    repository: str | None = None


def sample_documents(sources: Sequence[Paths], command: EvalCommand) -> tuple[list[Document], dict[str, Any]]:
    """The --samples distinct documents with the lowest keys, and how many were read, kept and dropped."""
    filters = command.filters.with_preset("code")
    by_fraction = command.reading.valid_fraction > 0
    chosen: dict[int, Document] = {}
    ledger = Ledger()
    with temporary_run() as run:
        corpus = _held_out_corpus(sources, command, run.out)
        for batch in _batches(corpus.portions(run), only_validation=by_fraction):
            kept = ledger.keep(filter_documents(batch, filters))
            ledger.settle(kept)
            chosen = _with_lowest_keys(chosen, kept, command.eval.samples, command.eval.seed)
    counts: dict[str, Any] = total([ledger.counts])
    if chosen:
        return list(chosen.values()), counts["documents"]
    if not by_fraction:
        corpus.check_found(counts)
    dropped = ", ".join(f"{count:,} {reason}" for reason, count in counts["documents"]["dropped"].items())
    why = f"all were dropped ({dropped}). Try --filters none" if dropped else "none is held out. Raise --valid-fraction"
    raise DatakitError(f"The sources have no document to mask: {why}.")


def all_documents(sources: Sequence[Paths], command: EvalCommand) -> Iterator[Document]:
    """Those that pass the filters, held out or not: an editor can quote any file."""
    filters = command.filters.with_preset("code")
    with temporary_run() as run:
        corpus = Corpus(sources, command.source, command.reading, run.out)
        for batch in _batches(corpus.portions(run), only_validation=False):
            for row in np.flatnonzero(is_kept(filter_documents(batch, filters))).tolist():
                yield _document(batch, row, key=0)


def _held_out_corpus(sources: Sequence[Paths], command: EvalCommand, scratch: str) -> Corpus:
    """The test or validation split of sources that have one, unless the flags say what is held out."""
    corpus = Corpus(sources, command.source, command.reading, scratch)
    if command.source.split or command.reading.valid_fraction or len(corpus.splits) == 1:
        return corpus
    for split in ("test", *VALIDATION_SPLITS):
        if split in corpus.splits:
            log.info('Reading only the split "%s" of the sources. Choose others with --split.', split)
            return Corpus(sources, dataclasses.replace(command.source, split=(split,)), command.reading, scratch)
    return corpus


def _batches(portions: list[SourcePortion], only_validation: bool) -> Iterator[pa.RecordBatch]:
    with progress("read", sum(portion.size for portion in portions), 0) as advance:
        for portion in portions:
            for batch in portion.read():
                for split, rows in portion.by_split(batch):
                    if split == VALIDATION or not only_validation:
                        yield rows
            advance(portion.size)


def _with_lowest_keys(chosen: dict[int, Document], batch: pa.RecordBatch, count: int, seed: int) -> dict[int, Document]:
    """The `count` documents of `chosen` and `batch` that have the lowest keys, in the order of those."""
    texts = from_column(batch["content"])
    keys, rows = np.unique(content_keys(*texts, seed_key(seed)), return_index=True)
    row_of = dict(zip(keys[:count].tolist(), rows[:count].tolist(), strict=True))

    lowest = sorted(chosen.keys() | row_of.keys())[:count]
    return {key: chosen.get(key) or _document(batch, row_of[key], key) for key in lowest}


def _document(batch: pa.RecordBatch, row: int, key: int) -> Document:
    source, path, language, repository = (
        batch[name][row].as_py() for name in ("source", "path", "language", "repository")
    )
    return Document(key, source, path, language, batch["content"][row].as_buffer().to_pybytes(), repository)
