"""`verify` as two stages of tasks.

1. Each task checks some shards, and with --source writes the digests of their examples to a scratch file.
2. The driver joins the digests into one sorted index for each draw. The splits other than train count towards each, so
   that every draw can be compared with the sources as a whole output would be.
3. Each task compares a portion of the sources with the index. Each document must match, or be listed as dropped.
4. The driver looks for pieces that no document has claimed.
"""

import dataclasses
import functools
import io
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import numpy as np

from datakit import storage
from datakit.arrays.kernels import Array
from datakit.errors import DatakitError
from datakit.examples.digests import DigestIndex, DigestTables, DigestWriter, contains, digest
from datakit.examples.kind import recorded_settings
from datakit.examples.reading import ExampleReader, Mismatch, OriginalDocument
from datakit.examples.repository.reading import repositories_and_paths
from datakit.examples.settings import MakingSettings
from datakit.runtime.run import DataRun
from datakit.runtime.tasks import Task
from datakit.shards.ledger import read_listed
from datakit.shards.manifest import InputEntry, Shard
from datakit.shards.output import DROPPED, Output, TokenOutput, check_side_files, open_output
from datakit.sources.corpus import TRAIN, Corpus, SourcePortion
from datakit.sources.settings import ReadingSettings
from datakit.verifying.shards import TokenChecker, check_documents, stray_files, wrong_counts

_MOST_PROBLEMS = 20
_TASK_BYTES = 4 << 20  # Smaller shards share a task.


class Findings(msgspec.Struct):
    problems: list[str] = []  # The first ones.
    problem_count: int = 0
    counts: dict[str, int] = {}

    @classmethod
    def of(cls, problems: list[str], counts: dict[str, int] | None = None) -> "Findings":
        return cls(problems[:_MOST_PROBLEMS], len(problems), counts or {})

    @classmethod
    def total(cls, parts: Sequence["Findings"]) -> "Findings":
        counts: Counter[str] = Counter()
        for part in parts:
            counts.update(part.counts)
        problems = [problem for part in parts for problem in part.problems]
        return cls(problems[:_MOST_PROBLEMS], sum(part.problem_count for part in parts), counts)


class _Index(NamedTuple):
    dropped: Array  # The digests of the dropped documents' sources, sorted.
    draws: list[DigestTables]


@dataclass(frozen=True)
class Verifier:
    """It is sent to the workers, which each open the output and the index once."""

    folder: str
    scratch: str
    rebuilds: bool  # Whether documents are compared with the sources.
    has_moved: bool

    @functools.lru_cache(maxsize=1)  # noqa: B019 (`forget` clears it)
    def open(self) -> tuple[Output, TokenChecker | None]:
        output = open_output(self.folder)
        return output, TokenChecker(output, self.rebuilds) if isinstance(output, TokenOutput) else None

    @functools.lru_cache(maxsize=1)  # noqa: B019
    def _index(self) -> _Index:
        dropped, *tables = _load(self._file("index"))
        return _Index(dropped, [DigestTables(*own) for own in _in_groups(tables, len(DigestTables._fields))])

    @classmethod
    def forget(cls) -> None:
        cls.open.cache_clear()
        cls._index.cache_clear()

    def verify(self, run: DataRun, moved: list[Any]) -> Findings:
        """It stops after the first step that finds a problem."""
        output, checker = self.open()
        # Largest first: packing puts the shortest examples into the last shards, which would then run alone.
        groups = sorted(_task_shards(output.manifest.shards), key=_size, reverse=True)
        tasks = [Task(self._check, (own, number), _size(own)) for number, own in enumerate(groups)]
        checked = Findings.total([*run.stage("verify", tasks), Findings.of(stray_files(output))])
        if checked.problems:
            return checked
        check_side_files(output)
        counts = {"documents.kept": sum(shard.rows for shard in output.manifest.shards)}
        if checker:
            counts = {"tokens.out": 0, "tokens.source": 0, **checked.counts}
        wrong = Findings.of(wrong_counts(output, counts))
        if wrong.problems or not self.rebuilds:
            return wrong
        assert isinstance(output, TokenOutput)
        if not storage.exists(self._file("index")):  # A cluster's run comes here again after each stage.
            self._write_index(output, groups)
        return self._compare_all(run, output, moved)

    def _check(self, shards: list[Shard], number: int) -> Findings:
        output, checker = self.open()
        digests = DigestWriter(self.has_moved) if self.rebuilds else None
        counts: Counter[str] = Counter()
        problems = []
        for shard in shards:
            try:
                if checker:
                    checker.check(shard, counts, digests)
                else:
                    check_documents(output, shard)
            except DatakitError as error:
                problems.append(str(error))
        if digests:
            _save(self._file(f"digests-{number}"), digests.tables())
        return Findings.of(problems, counts)

    def _write_index(self, output: TokenOutput, groups: list[list[Shard]]) -> None:
        listed = read_listed(output, ["source"])
        dropped = (digest(source.encode()) for batch in listed for source in batch["source"].to_pylist())
        arrays = [np.sort(np.fromiter(dropped, np.int64))]
        for draw in range(output.manifest.draws):
            numbers = [number for number, own in enumerate(groups) if own[0].split != TRAIN or own[0].draw == draw]
            parts = [DigestTables(*_load(self._file(f"digests-{number}"))) for number in numbers]
            arrays += DigestTables.join([DigestWriter(self.has_moved).tables(), *parts])
        _save(self._file("index"), arrays)

    def _compare_all(self, run: DataRun, output: TokenOutput, moved: list[Any]) -> Findings:
        tasks: list[Task[Findings]] = []
        for position, entry in enumerate(output.manifest.inputs):
            corpus = _read_again(output, entry, moved)
            for portion in corpus.portions(run, name=f"-{position}" if position else ""):
                tasks.append(Task(self._compare, (portion, position, len(tasks)), portion.size))
        index = self._index()  # Before the stage, for forked workers to share.
        compared = Findings.total(run.stage("compare", tasks))
        found = [_in_groups(_load(self._file(f"found-{number}")), 2) for number in range(len(tasks))]
        problems = []
        for draw, tables in enumerate(index.draws):
            claimed = compared.counts.get(f"pieces.{draw}", 0)
            problems += _unclaimed(self.folder, draw, tables, claimed, [own[draw] for own in found])
        return Findings.total([compared, Findings.of(problems)])

    def _compare(self, portion: SourcePortion, position: int, number: int) -> Findings:
        output, checker = self.open()
        assert checker and isinstance(output, TokenOutput)
        entry = output.manifest.inputs[position]
        settings = recorded_settings(output.manifest, entry)
        reader = checker.reader.of(settings)
        index = self._index()
        comparisons = [
            _SourceComparison(draw, tables, index.dropped, _is_from_0_1(output, entry))
            for draw, tables in enumerate(index.draws)
        ]
        for batch in portion.read():
            sources = [(entry.prefix or "") + source for source in batch["source"].to_pylist()]
            repositories, paths = repositories_and_paths(batch)
            if self.has_moved:
                repositories = [""] * len(batch)
            documents = list(map(OriginalDocument, sources, batch["content"].to_pylist(), repositories, paths))
            for comparison in comparisons:
                comparison.compare(documents, reader, settings)
        _save(self._file(f"found-{number}"), [keys for comparison in comparisons for keys in comparison.found()])
        counts = {f"pieces.{draw}": comparison.pieces_claimed for draw, comparison in enumerate(comparisons)}
        counts["documents"] = comparisons[0].rebuilt
        return Findings.of([problem for comparison in comparisons for problem in comparison.problems], counts)

    def _file(self, name: str) -> str:
        return storage.join(self.scratch, f"{name}.npz")


def _is_from_0_1(output: TokenOutput, entry: InputEntry) -> bool:
    return "keep_secrets" not in output.manifest.settings_of(entry)


def _read_again(output: TokenOutput, entry: InputEntry, moved: list[Any]) -> Corpus:
    """An input's sources, as its run read them. Release 0.1 replaced no credentials, and passed over fewer files."""
    source = recorded_settings(output.manifest, entry).source
    is_old = _is_from_0_1(output, entry)
    # --where need not be run again: the rows that fail it are listed as dropped.
    source = dataclasses.replace(source, where=None, keep_secrets=source.keep_secrets or is_old)
    return Corpus(moved or entry.sources, source, ReadingSettings(on_error="skip"), output.folder, as_in_0_1=is_old)


class _SourceComparison:
    """Compares the examples of one draw with one task's documents."""

    def __init__(self, draw: int, tables: DigestTables, dropped: Array, is_from_0_1: bool) -> None:
        self.rebuilt = 0
        self.pieces_claimed = 0
        self.problems: list[str] = []
        self._draw = draw
        self._digests = DigestIndex(tables)
        self._dropped = dropped
        self._likely_cause = "Has it changed since they were made?"
        if is_from_0_1:
            self._likely_cause += " If not, datakit 0.1 read it differently: make the output again."

    def compare(self, documents: list[OriginalDocument], reader: ExampleReader[Any], settings: MakingSettings) -> None:
        self._digests.look_up([document.source for document in documents])
        for document in documents:
            self._compare_one(document, reader, settings)

    def _compare_one(self, document: OriginalDocument, reader: ExampleReader[Any], settings: MakingSettings) -> None:
        """What counts is the document's fate in the output, whatever the filters would do with it today."""
        pieces = len(self._digests.pieces(document.source))
        self.pieces_claimed += pieces
        may_be_unsampled = self._draw > 0 and not reader.keeps_all_text
        if not pieces and (may_be_unsampled or contains(self._dropped, digest(document.source.encode()))):
            return
        try:
            matches = reader.matches(document, settings, self._digests)
        except Mismatch as mismatch:
            self._report(document.source, str(mismatch))
            return
        if matches:
            self.rebuilt += 1
        elif pieces:
            self._report(document.source, f"differs from what the shards hold. {self._likely_cause}")
        else:
            self._report(document.source, f"is in the sources, and neither in the shards nor in {DROPPED}.")

    def found(self) -> list[Array]:
        """The unnamed pieces, and the snippets."""
        return [np.array(self._digests.found_unnamed, np.int64), np.array(self._digests.found_snippets, np.int64)]

    def _report(self, subject: str, problem: str) -> None:
        self.problems.append(_worded(subject, self._draw, problem))


def _unclaimed(
    folder: str, draw: int, tables: DigestTables, pieces_claimed: int, found: list[list[Array]]
) -> list[str]:
    """The problems that show only once all documents are compared. `found` is that of each task."""
    problems = []
    if len(tables.named) > pieces_claimed:
        problems.append(f"{len(tables.named) - pieces_claimed:,} examples are from no document of the sources.")
    in_examples = Counter(tables.unnamed.tolist())
    in_sources = Counter(key for unnamed, _ in found for key in unnamed.tolist())
    snippets_left = np.setdiff1d(
        tables.snippets, np.concatenate([tables.snippets[:0], *(snippets for _, snippets in found)])
    )
    unknown = (in_examples - in_sources).total() + len(snippets_left)
    if unknown:
        problems.append(f"{unknown:,} files in its examples are not in the sources.")
    repeats = (in_sources - in_examples).total()
    if repeats:
        problems.append(f"{repeats:,} files are in the sources more often than in its examples.")
    return [_worded(folder, draw, problem) for problem in problems]


def _worded(subject: str, draw: int, problem: str) -> str:
    return f"{subject} (draw {draw}): {problem}" if draw else f"{subject}: {problem}"


def _size(shards: list[Shard]) -> int:
    return sum(shard.bytes for shard in shards)


def _task_shards(shards: list[Shard]) -> Iterator[list[Shard]]:
    """Each task's shards, all of one split and draw."""
    for _, same in itertools.groupby(shards, lambda shard: (shard.split, shard.draw)):
        own: list[Shard] = []
        size = 0
        for shard in same:
            if size >= _TASK_BYTES:
                yield own
                own = []
                size = 0
            own.append(shard)
            size += shard.bytes
        yield own


def _in_groups(arrays: list[Array], size: int) -> list[list[Array]]:
    return [arrays[first : first + size] for first in range(0, len(arrays), size)]


def _save(path: str, arrays: Sequence[Array]) -> None:
    buffer = io.BytesIO()
    np.savez(buffer, *arrays)
    storage.write_bytes(path, buffer.getvalue())


def _load(path: str) -> list[Array]:
    with storage.open_read(path) as file, np.load(file) as arrays:
        return list(arrays.values())
