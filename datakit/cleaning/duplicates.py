"""The stages that find duplicates. Each task holds only a small part of the corpus.

1. `sign` reads each portion, and writes each document's signature and keys.
2. `group` finds the documents that share a key: the candidates (see candidates).
3. `divide` puts the candidates into parts that can be compared independently.
4. `route` sorts each portion's candidates by their parts.
5. `judge` decides which of a part's candidates stay (see verdicts), and writes that down.

Where all the candidates fit one part, 3 and 4 are left out.

The documents that `screening` kept are numbered in the order of the portions. Portion i starts at `firsts[i]`.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
import pyarrow as pa

from datakit import documents
from datakit.arrays.kernels import Array
from datakit.arrays.ragged import from_texts, offsets_of, to_arrow, to_numpy
from datakit.cleaning import candidates, scratch, verdicts
from datakit.cleaning.candidates import CandidateSizes, Parts
from datakit.cleaning.scratch import SectionFile
from datakit.cleaning.screening import Screen
from datakit.cleaning.settings import DeduplicationSettings
from datakit.cleaning.signatures import Sketcher
from datakit.cleaning.verdicts import InputChecksum, Judge, Verdicts
from datakit.runtime.run import DataRun
from datakit.runtime.tasks import Task
from datakit.sources.corpus import TRAIN, SourcePortion

PART_SIZE = 1 << 18  # The most candidates that one task compares in memory. More go to temporary files.

# If a document is in two splits, the copy with the lower rank is kept. So `train` loses its copy.
_SPLIT_RANKS = {"test": 0, TRAIN: 2}
_OTHER_SPLITS_RANK = 1


class Signed(msgspec.Struct):
    file: SectionFile  # A section for each slice of its keys, then one of its documents.
    rows: int
    ranks: list[int]  # The ranks of its documents' splits, each once.
    checksum: str


class Routed(msgspec.Struct):
    file: SectionFile  # A section for each part.
    sizes: dict[int, CandidateSizes]  # By part.


def find_duplicates(
    run: DataRun, portions: Sequence[SourcePortion], screen: Screen, settings: DeduplicationSettings
) -> Sequence[Verdicts | None]:
    """Where each portion's duplicates are listed. With --dedup none, that is None."""
    if settings.dedup == "none" or not portions:
        return [None] * len(portions)
    folder = run.scratch("duplicates")
    sketcher = Sketcher(settings, run.settings.seed)
    sample = from_texts(["a"])
    sketcher.sketch(sample, sample)  # Load the kernels once, for forked workers to inherit.
    signing = [Task(_sign, (folder, each, screen, settings, run.settings.seed), each.size) for each in portions]
    signed = run.stage("sign", signing)
    firsts = offsets_of([result.rows for result in signed]).tolist()

    grouped = _group(run, folder, signed, firsts, sketcher.keys)
    # The verdict files have a section for each of these pairs of a rank and a portion, in this order.
    order = sorted((rank, portion) for portion, result in enumerate(signed) for rank in result.ranks)
    tasks = _JudgingTasks(
        folder, firsts, order, [result.file for result in grouped], sketcher.width, settings.threshold
    )
    files = _judge(run, tasks, signed, members=sum(result.members for result in grouped))

    own_sections: list[list[int]] = [[] for _ in portions]
    for section, (_, portion) in enumerate(order):
        own_sections[portion].append(section)
    return [Verdicts(folder, files, own, result.checksum) for own, result in zip(own_sections, signed, strict=True)]


def _sign(folder: str, portion: SourcePortion, screen: Screen, settings: DeduplicationSettings, seed: int) -> Signed:
    sketcher = Sketcher(settings, seed)
    checksum = InputChecksum()
    batches = [scratch.to_batch(b"", candidates.signed_schema(sketcher.width))]
    keys = [np.empty((0, sketcher.keys), np.uint64)]
    for batch in portion.read():
        batch, _ = screen.apply(batch)
        checksum.update(batch)
        batch = documents.select(batch, documents.is_kept(batch))
        if len(batch):
            sketches = sketcher.sketch(*screen.compared_texts(batch))
            batches.append(candidates.signed_batch(batch["source"], _ranks(portion, batch), sketches))
            keys.append(sketches.keys)
    signed = pa.concat_batches(batches)
    slices, sizes = candidates.sliced(np.concatenate(keys))
    last_section = scratch.from_batch(signed)
    name = f"signed-{portion.name}"
    return Signed(
        file=scratch.write_joined(folder, name, [slices, last_section], [*sizes, len(last_section)]),
        rows=len(signed),
        ranks=np.flatnonzero(np.bincount(to_numpy(signed["rank"]))).tolist(),
        checksum=checksum.hexdigest(),
    )


def _ranks(portion: SourcePortion, batch: pa.RecordBatch) -> Array:
    ranks = np.empty(len(batch), np.uint8)
    numbered = batch.select(documents.SCHEMA.names).append_column("row", to_arrow(np.arange(len(batch))))
    for split, share in portion.by_split(numbered):
        ranks[to_numpy(share["row"])] = _SPLIT_RANKS.get(split, _OTHER_SPLITS_RANK)
    return ranks


def _group(
    run: DataRun, folder: str, signed: list[Signed], firsts: list[int], keys_each: int
) -> list[candidates.Grouped]:
    key_files = [result.file for result in signed]
    keys = firsts[-1] * keys_each
    shares = candidates.shares(keys)
    size = sum(file.index_start for file in key_files) // len(shares) + 1
    tasks = [
        Task(candidates.group, (folder, f"members-{number}", key_files, firsts, share, keys), size)
        for number, share in enumerate(shares)
    ]
    return run.stage("group", tasks)


def _judge(run: DataRun, tasks: "_JudgingTasks", signed: list[Signed], members: int) -> list[SectionFile]:
    """Compare the candidates, in one task if they fit, and return the files that list the duplicates."""
    signed_files = [result.file for result in signed]
    member_bytes = members * candidates.MEMBER.itemsize + 1
    if min(members, tasks.firsts[-1]) <= PART_SIZE:
        return run.stage("judge", [Task(tasks.judge_all, (signed_files,), member_bytes)])

    arguments = (tasks.folder, "parts", tasks.member_files, tasks.firsts, PART_SIZE)
    parts = run.stage("divide", [Task(candidates.divide, arguments, member_bytes)])[0]
    routing = [Task(tasks.route, (i, file, parts), file.index_start + 1) for i, file in enumerate(signed_files)]
    routed = run.stage("route", routing)

    sizes = [CandidateSizes() for _ in range(parts.count)]
    files_by_part: list[dict[int, SectionFile]] = [{} for _ in range(parts.count)]
    for portion, result in enumerate(routed):
        for part, size in result.sizes.items():
            sizes[part].add(size)
            files_by_part[part][portion] = result.file
    judging = [
        Task(
            tasks.judge_part,
            (part, files_by_part[part], size, size.candidates > PART_SIZE),
            size.candidates * tasks.width + 1,
        )
        for part, size in enumerate(sizes)
    ]
    return run.stage("judge", judging)


@dataclass(frozen=True)
class _JudgingTasks:
    folder: str
    firsts: list[int]
    order: list[tuple[int, int]]
    member_files: list[SectionFile]
    width: int
    threshold: float

    def judge_all(self, signed_files: list[SectionFile]) -> SectionFile:
        gathered = [self._gather(portion, file) for portion, file in enumerate(signed_files)]
        size = CandidateSizes()
        for batch in gathered:
            size.add(candidates.size_of(batch))
        judge = Judge(size, self.width, self.threshold, on_disk=False)
        return self._write_verdicts(0, judge, (gathered[portion] for _, portion in self.order))

    def route(self, portion: int, signed_file: SectionFile, parts: Parts) -> Routed:
        gathered = self._gather(portion, signed_file)
        own_parts = np.frombuffer(parts.file.read(self.folder, portion, portion + 1), candidates.PART)
        gathered = gathered.take(to_arrow(np.argsort(own_parts, kind="stable")))
        offsets = offsets_of(np.bincount(own_parts, minlength=parts.count)).tolist()
        batches = [gathered[start:stop] for start, stop in itertools.pairwise(offsets)]
        file = scratch.write_sections(self.folder, f"routed-{portion}", map(scratch.from_batch, batches))
        return Routed(file, {part: candidates.size_of(batch) for part, batch in enumerate(batches) if len(batch)})

    def judge_part(
        self, part: int, routed_files: dict[int, SectionFile], size: CandidateSizes, on_disk: bool
    ) -> SectionFile:
        """`routed_files` are those of the portions that have candidates in this part."""
        schema = candidates.candidate_schema(self.width)

        def batches() -> Iterator[pa.RecordBatch]:
            for _, portion in self.order:
                file = routed_files.get(portion)
                yield scratch.to_batch(file.read(self.folder, part, part + 1) if file else b"", schema)

        return self._write_verdicts(part, Judge(size, self.width, self.threshold, on_disk), batches())

    def _gather(self, portion: int, signed_file: SectionFile) -> pa.RecordBatch:
        return candidates.gather(self.folder, signed_file, self.member_files, portion, self.firsts[portion], self.width)

    def _write_verdicts(self, part: int, judge: Judge, batches: Iterable[pa.RecordBatch]) -> SectionFile:
        """`batches` has the portion's candidates, of any rank, for each entry of `order`."""

        def judged() -> Iterator[bytes]:
            for (rank, portion), batch in zip(self.order, batches, strict=True):
                batch = documents.select(batch, to_numpy(batch["rank"]) == rank)
                if len(batch) == 0:
                    yield b""
                    continue
                duplicates = judge.judge(batch)
                yield scratch.from_batch(verdicts.as_batch(duplicates, self.firsts[portion]))

        return scratch.write_sections(self.folder, f"verdicts-{part}", judged())
