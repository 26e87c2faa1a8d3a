"""`verify` as two stages of tasks.

1. Each task checks some shards, and notes their examples' pieces in a scratch file.
2. The driver joins the notes into one sorted index for each draw. The splits other than train count towards each, so
   that every draw can be compared with the sources as a whole output would be.
3. Each task compares a portion of the sources with the index.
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
from datakit.kinds.digests import Notes, Tables, digest
from datakit.kinds.table import recorded_settings
from datakit.runtime.run import Run
from datakit.runtime.tasks import Task
from datakit.shards.ledger import read_listed
from datakit.shards.manifest import Shard
from datakit.shards.output import Output, TokenOutput, open_output
from datakit.shards.side_files import check_side_files
from datakit.sources.corpus import Corpus, SourcePortion
from datakit.sources.settings import ReadingSettings
from datakit.sources.splits import TRAIN
from datakit.verifying.comparing import Comparison, documents_of, unclaimed
from datakit.verifying.shards import TokenChecker, check_documents, stray_shards
from datakit.verifying.sums import wrong_sums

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
    draws: list[Tables]


@dataclass(frozen=True)
class Verifier:
    """It travels to the workers, which each open the output and the index once."""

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
        return _Index(dropped, [Tables(*own) for own in _in_groups(tables, len(Tables._fields))])

    @classmethod
    def forget(cls) -> None:
        cls.open.cache_clear()
        cls._index.cache_clear()

    def verify(self, run: Run, moved: list[Any]) -> Findings:
        """It stops after the first step that finds a problem."""
        output, checker = self.open()
        # Largest first: packing puts the shortest examples into the last shards, which would then run alone.
        groups = sorted(_task_shards(output.manifest.shards), key=_size, reverse=True)
        tasks = [Task(self._check, (own, number), _size(own)) for number, own in enumerate(groups)]
        checked = Findings.total([*run.stage("verify", tasks), Findings.of(stray_shards(output))])
        if checked.problems:
            return checked
        check_side_files(output)
        counts = {"documents.kept": sum(shard.rows for shard in output.manifest.shards)}
        if checker:
            counts = {"tokens.out": 0, "tokens.source": 0, **checked.counts}
        sums = Findings.of(wrong_sums(output, counts))
        if sums.problems or not self.rebuilds:
            return sums
        assert isinstance(output, TokenOutput)
        if not storage.exists(self._file("index")):  # A cluster's run comes here again after each stage.
            self._write_index(output, groups)
        return self._compare_all(run, output, moved)

    def _check(self, shards: list[Shard], number: int) -> Findings:
        output, checker = self.open()
        notes = Notes(self.has_moved) if self.rebuilds else None
        counts: Counter[str] = Counter()
        problems = []
        for shard in shards:
            try:
                if checker:
                    checker.check(shard, counts, notes)
                else:
                    check_documents(output, shard)
            except DatakitError as error:
                problems.append(str(error))
        if notes:
            _save(self._file(f"notes-{number}"), notes.tables())
        return Findings.of(problems, counts)

    def _write_index(self, output: TokenOutput, groups: list[list[Shard]]) -> None:
        listed = read_listed(output, ["source"])
        dropped = (digest(source.encode()) for batch in listed for source in batch["source"].to_pylist())
        arrays = [np.sort(np.fromiter(dropped, np.int64))]
        for draw in range(output.manifest.draws):
            numbers = [number for number, own in enumerate(groups) if own[0].split != TRAIN or own[0].draw == draw]
            parts = [Tables(*_load(self._file(f"notes-{number}"))) for number in numbers]
            arrays += Tables.join([Notes(self.has_moved).tables(), *parts])
        _save(self._file("index"), arrays)

    def _compare_all(self, run: Run, output: TokenOutput, moved: list[Any]) -> Findings:
        tasks: list[Task[Findings]] = []
        for position, entry in enumerate(output.manifest.inputs):
            # The rows that fail --where are found among the dropped documents.
            source = dataclasses.replace(recorded_settings(output.manifest, entry).source, where=None)
            corpus = Corpus(moved or entry.sources, source, ReadingSettings(on_error="skip"), self.folder)
            for portion in corpus.portions(run, name=f"-{position}" if position else ""):
                tasks.append(Task(self._compare, (portion, position, len(tasks)), portion.size))
        index = self._index()  # Before the stage, for forked workers to share.
        compared = Findings.total(run.stage("compare", tasks))
        found = [_in_groups(_load(self._file(f"found-{number}")), 2) for number in range(len(tasks))]
        problems = []
        for draw, tables in enumerate(index.draws):
            claimed = compared.counts.get(f"pieces.{draw}", 0)
            problems += unclaimed(self.folder, draw, tables, claimed, [own[draw] for own in found])
        return Findings.total([compared, Findings.of(problems)])

    def _compare(self, portion: SourcePortion, position: int, number: int) -> Findings:
        output, checker = self.open()
        assert checker and isinstance(output, TokenOutput)
        entry = output.manifest.inputs[position]
        settings = recorded_settings(output.manifest, entry)
        undoer = checker.undoers.of(settings)
        index = self._index()
        comparisons = [Comparison(draw, own, index.dropped, self.has_moved) for draw, own in enumerate(index.draws)]
        for document in documents_of(portion, entry.prefix or ""):
            for comparison in comparisons:
                comparison.compare(document, undoer, settings)
        _save(self._file(f"found-{number}"), [keys for comparison in comparisons for keys in comparison.found()])
        counts = {f"pieces.{draw}": comparison.pieces_claimed for draw, comparison in enumerate(comparisons)}
        counts["documents"] = comparisons[0].rebuilt
        return Findings.of([problem for comparison in comparisons for problem in comparison.problems], counts)

    def _file(self, name: str) -> str:
        return storage.join(self.scratch, f"{name}.npz")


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
