"""The documents that `eval` masks: a sample of held-out code, or the rows of a benchmark. And the files near them."""

import dataclasses
import logging
import posixpath
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from datakit import documents, languages
from datakit.arrays.ragged import from_column, from_texts
from datakit.arrays.randomness import content_keys, seed_key
from datakit.errors import DatakitError
from datakit.evaluation.scores import TRAINED_ON
from datakit.evaluation.settings import EvalCommand
from datakit.examples.editor.related import NO_CHUNK, SnippetIndex
from datakit.examples.editor.requests import Snippet
from datakit.filters.rules import filter_documents
from datakit.runtime.progress import progress
from datakit.runtime.run import temporary_run
from datakit.shards import document_list
from datakit.shards.ledger import Ledger, total
from datakit.sources.corpus import VALIDATION, Corpus, Paths, SourcePortion, iter_records
from datakit.trainers.data import VALIDATION_SPLITS
from datakit.wording import counted

log = logging.getLogger("datakit")

Span = tuple[int, int]  # In bytes.
_Place = tuple[str | None, str | None]  # A repository, and a folder in it or None for all of it.

_BENCHMARK_COLUMNS = ("prompt", "canonical_solution", "suffix")
_SANTACODER_COLUMNS = {"name", "language", "tests"}

# In training, snippets come from about 4 MB of neighbouring files.
_FOLDER_BYTES = 1 << 20
_REPOSITORY_BYTES = 3 << 20


class SourceFile(NamedTuple):
    key: int  # A hash of the text and the seed. It orders the sample, and seeds the choice of spans.
    source: str
    path: str | None
    language: str | None
    text: bytes
    repository: str | None = None


class TrainingDocuments:
    """The documents that these runs trained on, from the lists in their folders.

    A document counts as one of them if it has the same text, or the same path in the same repository. So a file is
    still known after it was moved, and after it was edited.
    """

    def __init__(self, runs: Sequence[str]) -> None:
        keys = [np.zeros(1, np.uint64)]  # So that there is always one to compare with.
        for run in runs:
            for rows in document_list.read(run, ["hash", "repository", "path"]):
                keys.append(_keys(rows["hash"]))
                keys.append(_keys(_full_paths(rows).drop_null()))
        self._keys = np.unique(np.concatenate(keys))

    def among(self, batch: pa.RecordBatch) -> NDArray[np.bool_]:
        same_text = self._knows(document_list.hashes(batch["content"]))
        return same_text | self._knows(_full_paths(batch).fill_null(""))

    def _knows(self, texts: pa.Array) -> NDArray[np.bool_]:
        keys = _keys(texts)
        return self._keys[np.searchsorted(self._keys, keys, side="right") - 1] == keys


def _keys(texts: pa.Array, seed: int = 0) -> NDArray[np.uint64]:
    return content_keys(*from_column(texts), seed_key(seed))


def _full_paths(batch: pa.RecordBatch) -> pa.Array:
    """Null where the repository or the path is unknown."""
    return pc.binary_join_element_wise(batch["repository"], batch["path"], pa.scalar("/", pa.large_string()))


def sample_documents(
    sources: Sequence[Paths], command: EvalCommand, runs: Sequence[str] = ()
) -> tuple[list[SourceFile], dict[str, Any]]:
    """The --samples distinct documents with the lowest keys, and how many were read, kept and dropped.

    Those that one of the `runs` trained on are dropped. Prose and configuration are taken only if --lang asks for them,
    or if the sources hold no code.
    """
    settings = command.eval
    filters = command.filters.with_preset("code")
    trained_on = TrainingDocuments(runs)
    by_fraction = command.reading.valid_fraction > 0
    code: dict[int, SourceFile] = {}
    others: dict[int, SourceFile] = {}
    has_trained_on_code = False
    ledger = Ledger()
    with temporary_run() as run:
        corpus = _held_out_corpus(sources, command, run.out)
        for read in _batches(corpus.portions(run), only_validation=by_fraction):
            batch = ledger.keep(filter_documents(read, filters))
            is_code = _is_code(batch) | bool(command.source.lang)
            is_new = ~trained_on.among(batch)
            ledger.settle(documents.drop(batch, ~is_new, TRAINED_ON))
            has_trained_on_code |= bool((is_code & ~is_new).any())
            code = _with_lowest_keys(code, documents.select(batch, is_new & is_code), settings.samples, settings.seed)
            others = _with_lowest_keys(
                others, documents.select(batch, is_new & ~is_code), settings.samples, settings.seed
            )
    counts: dict[str, Any] = total([ledger.counts])
    dropped = counts["documents"]["dropped"]
    chosen = code if code or has_trained_on_code else others
    if not chosen:
        if not by_fraction:
            corpus.check_found(counts)
        raise DatakitError(f"The sources have no document to mask: {_why_no_documents(dropped)}.")
    if TRAINED_ON in dropped:
        log.info("Leaving out %s that a model was trained on.", counted(dropped[TRAINED_ON], "document"))
    return list(chosen.values()), counts["documents"]


def _is_code(batch: pa.RecordBatch) -> NDArray[np.bool_]:
    return np.array([name in languages.CODE or name == "jupyter" for name in batch["language"].to_pylist()], bool)


def _why_no_documents(dropped: dict[str, int]) -> str:
    if TRAINED_ON in dropped:
        return (
            f"a model was trained on {counted(dropped[TRAINED_ON], 'document')} of them. Name code that it has not seen"
        )
    if dropped:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in dropped.items())
        return f"all were dropped ({reasons}). Try --filters none"
    return "none is held out. Raise --valid-fraction"


def all_documents(sources: Sequence[Paths], command: EvalCommand) -> Iterator[SourceFile]:
    """All that pass the filters, held out or not: an editor can quote any file."""
    filters = command.filters.with_preset("code")
    with temporary_run() as run:
        corpus = Corpus(sources, command.source, command.reading, run.out)
        for batch in _batches(corpus.portions(run), only_validation=False):
            for row in np.flatnonzero(documents.is_kept(filter_documents(batch, filters))).tolist():
                yield _source_file(batch, row, key=0)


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


def _with_lowest_keys(
    chosen: dict[int, SourceFile], batch: pa.RecordBatch, count: int, seed: int
) -> dict[int, SourceFile]:
    """The `count` documents of `chosen` and `batch` that have the lowest keys, in the order of those."""
    keys, rows = np.unique(_keys(batch["content"], seed), return_index=True)
    row_of = dict(zip(keys[:count].tolist(), rows[:count].tolist(), strict=True))

    lowest = sorted(chosen.keys() | row_of.keys())[:count]
    return {key: chosen.get(key) or _source_file(batch, row_of[key], key) for key in lowest}


def _source_file(batch: pa.RecordBatch, row: int, key: int) -> SourceFile:
    source, path, language, repository = (
        batch[name][row].as_py() for name in ("source", "path", "language", "repository")
    )
    return SourceFile(key, source, path, language, batch["content"][row].as_buffer().to_pybytes(), repository)


def read_benchmark(path: str, samples: int | None, seed: int) -> list[tuple[SourceFile, Span]]:
    """The rows of HumanEval-Infilling, SantaCoder-FIM or a table with their columns: all of them, or a sample.

    Each row is a document with one span. Rows that mask the same program share a `key`.
    """
    masks = []
    for number, record in enumerate(iter_records(path), 1):
        row = {name.lower(): value for name, value in record.items()}
        for name in _BENCHMARK_COLUMNS:
            if not isinstance(row.get(name), str):
                raise DatakitError(
                    f'{path}: row {number} has no text in the column "{name}" (found: {", ".join(record)}). '
                    f"A benchmark has the columns {', '.join(_BENCHMARK_COLUMNS)}."
                )
        prefix, middle, suffix = (row[name].encode(errors="replace") for name in _BENCHMARK_COLUMNS)
        if row.keys() >= _SANTACODER_COLUMNS:  # Its middle is one line, and the breaks on both sides are left out.
            prefix += b"\n" if prefix else b""
            suffix = b"\n" + suffix
        text = prefix + middle + suffix
        source = str(row.get("task_id") or f"{path}:{number}")
        language = str(row["language"]).lower() if row.get("language") else None
        key = xxhash.xxh3_64_intdigest(b"".join(text.split()))  # HumanEval's rows differ in their blank lines.
        document = SourceFile(key, source, None, language, text)
        masks.append((document, (len(prefix), len(prefix) + len(middle))))
    if not masks:
        raise DatakitError(f"{path}: has no rows. Name a benchmark's file.")
    if samples is not None and samples < len(masks):
        return random.Random(seed).sample(masks, samples)
    return masks


class RelatedFiles:
    """The files that snippets come from: the first ones of each masked document's folder and repository."""

    def __init__(self, masked: list[SourceFile], everything: Iterable[SourceFile]) -> None:
        room: dict[_Place, int] = {}
        for document in masked:
            room[_folder(document)] = _FOLDER_BYTES
            room[document.repository, None] = _REPOSITORY_BYTES
        self._files: dict[_Place, list[SourceFile]] = defaultdict(list)
        for document in everything:
            for place in (_folder(document), (document.repository, None)):
                if document.path and len(document.text) <= room.get(place, 0):
                    room[place] -= len(document.text)
                    self._files[place].append(document)

    def snippets(self, document: SourceFile, span: Span) -> list[Snippet]:
        """The snippets that training would pick for this span, the best first."""
        start, stop = span
        near = [*self._files[_folder(document)], *self._files[document.repository, None]]
        others = {other.source: other for other in near if other.source != document.source}
        files = [document, *others.values()]
        texts = from_texts(file.text for file in files)
        paths = [file.path or "" for file in files]
        index = SnippetIndex(texts, paths, np.zeros(len(files), np.int64), np.arange(len(files)) > 0)
        (picked,) = index.pick(np.zeros(1, np.int64), np.array([start]), np.array([stop]))
        numbers, starts, stops = (column[picked[picked != NO_CHUNK]].tolist() for column in index.chunks)
        return [
            Snippet(paths[number], texts.values[first:last].tobytes().decode())
            for number, first, last in zip(numbers, starts, stops, strict=True)
        ]


def _folder(document: SourceFile) -> _Place:
    return document.repository, posixpath.dirname(document.path or "")
