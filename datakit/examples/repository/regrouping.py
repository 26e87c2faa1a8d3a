"""Bringing each repository's files together, wherever the sources have them.

1. Gather: each task filters its documents, copies the kept ones to a scratch file, and lists them there. The lists are
   divided into buckets by the hash of the repository's name.
2. Order: each task reads one bucket's lists, sorts each repository's files by their imports, and divides them into
   sections that fit a batch. No example reaches beyond its section.
3. Each task that makes examples gets some sections, and fetches their documents from the scratch files.

So no task holds more than a few batches of text, and all of them can work on one large repository. Only a bucket's list
of files, with their imports, is in memory as a whole.
"""

import itertools
import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

from datakit import documents, storage
from datakit.arrays.ragged import from_column, from_texts, to_arrow, to_strings
from datakit.errors import DatakitError
from datakit.examples.repository.imports import find_imports, import_order
from datakit.examples.repository.reading import repositories_and_paths
from datakit.examples.settings import InfillCommand
from datakit.filters.rules import filter_documents
from datakit.runtime.run import DataRun, NothingToKeep
from datakit.runtime.tasks import Task
from datakit.shards.ledger import Account, Ledger
from datakit.sources.batches import strings
from datakit.sources.corpus import TRAIN, SourcePortion

log = logging.getLogger("datakit")

_NO_PATH = "no_path"
_OTHER_COLUMNS = [field for field in documents.SCHEMA if field.name != "content"]

_PORTIONS_PER_BUCKET = 2
_MOST_BUCKETS = 256
_WANTED_TASKS = 128
_LEAST_TASK_BYTES = 8 << 20
_MOST_TASK_BYTES = 128 << 20
_SECTION_BYTES_PER_TOKEN = 16  # A section holds this much text for each token of a row, if that is more than a batch.
_SORTED_BYTES = 32 << 20  # So much text is sorted at a time, so that a repository's can be fetched in few reads.

# Two blocks are read together if the gap between them is at most this long, and at most so many times the second.
_MOST_GAP_BYTES = 16 << 10
_MOST_GAP_RATIO = 4
_REMOTE_READS = 32  # At a time.


class _FileBlock(NamedTuple):
    """A part of a scratch file, which can be fetched and checked on its own."""

    file: int  # The number in the file's name.
    start: int
    size: int
    checksum: int


class _ListedFile(msgspec.Struct, array_like=True, gc=False):
    """What the order of the files depends on, and where the document is stored."""

    split: str
    repository: str
    path: str
    language: str | None
    package: str
    imports: list[str]
    size: int  # Of its text.
    document: Any  # Its text and the values of its other columns, until they are written to `block`.
    block: _FileBlock = _FileBlock(0, 0, 0, 0)

    def sort_key(self) -> tuple[str, str, str]:
        return self.split, self.repository, self.path


class _Section(msgspec.Struct, array_like=True):
    files: list[_ListedFile]
    size: int
    ends_repository: bool


T = TypeVar("T", _ListedFile, _Section)


class _Gathered(msgspec.Struct):
    text_bytes: int
    lists: list[tuple[int, _FileBlock]]  # Each bucket that has files, and its `_ListedFile`s.
    account: Account


class _Ordered(msgspec.Struct):
    portions: list[tuple[str, int, _FileBlock]]  # Each one's split, bytes of text and `_Section`s.
    in_several_splits: list[str]  # Repositories. A bucket has all files of each, whatever their split.


@dataclass(frozen=True)
class RepositoryPortion:
    """The documents of one task, in order.

    If it `marks_sections`, its batches have two more columns: `section` is equal for documents that may share an
    example, and `ends_repository` is 1 in a repository's last section.
    """

    split: str
    number: int
    size: int
    folder: str
    sections: _FileBlock
    marks_sections: bool

    @property
    def name(self) -> str:
        return f"{self.split}-{self.number}.ordered"

    def read(self) -> Iterator[pa.RecordBatch]:
        (data,) = _fetch(storage.join(self.folder, "sections"), [self.sections])
        for sections in _up_to(msgspec.msgpack.decode(data, type=list[_Section]), documents.BATCH_BYTES):
            blocks = [file.block for section in sections for file in section.files]
            batch = _to_batch(_fetch(storage.join(self.folder, "texts"), blocks))
            if self.marks_sections:
                counts = [len(section.files) for section in sections]
                numbers = np.repeat(np.arange(len(sections)), counts)
                ends = np.repeat([int(section.ends_repository) for section in sections], counts)
                batch = batch.append_column("section", to_arrow(numbers))
                batch = batch.append_column("ends_repository", to_arrow(ends))
            yield batch

    def by_split(self, batch: pa.RecordBatch) -> Iterator[tuple[str, pa.RecordBatch]]:
        yield self.split, batch


def regroup(
    run: DataRun, portions: list[SourcePortion], settings: InfillCommand, dropped_folder: str
) -> tuple[list[RepositoryPortion], list[Account]]:
    """The portions of the next stage, and the accounts of the documents that were dropped on the way."""
    folder = run.scratch("repositories")
    buckets = min(len(portions) // _PORTIONS_PER_BUCKET + 1, _MOST_BUCKETS)
    tasks = [
        Task(_gather, (portion, number, settings, buckets, folder, dropped_folder), portion.size)
        for number, portion in enumerate(portions)
    ]
    gathered = run.stage("gather", tasks)
    accounts = [result.account for result in gathered]
    lacks_paths = any(account.counts.get(f"documents.dropped.{_NO_PATH}") for account in accounts)
    if lacks_paths and not any(result.lists for result in gathered):
        raise NothingToKeep(
            "--repo-level needs each file's path or repository, and these sources have neither. "
            "Name the table's columns path and repository, or leave out --repo-level."
        )

    ordered = run.stage("order", _order_tasks(gathered, settings, folder))
    divided = sorted(name for result in ordered for name in result.in_several_splits)
    if divided and settings.infill.repo_level:
        log.warning(
            "More than one split has files of the repository %r (%s in all), so held-out scores may be too high. "
            "To hold out whole repositories, read one split, with --valid-fraction and --valid-by repository.",
            divided[0],
            len(divided),
        )
    regrouped = []
    numbers: Counter[str] = Counter()
    for split, size, block in (portion for result in ordered for portion in result.portions):
        marks_sections = settings.infill.repo_level or split == TRAIN  # Held-out files give and get no snippets.
        regrouped.append(RepositoryPortion(split, numbers[split], size, folder, block, marks_sections))
        numbers[split] += 1
    return regrouped, accounts


def _gather(
    portion: SourcePortion, number: int, settings: InfillCommand, buckets: int, folder: str, dropped_folder: str
) -> _Gathered:
    def bucket_of(file: _ListedFile) -> int:
        return xxhash.xxh3_64_intdigest(file.repository.encode()) % buckets

    ledger = Ledger()
    lists: dict[int, list[_ListedFile]] = defaultdict(list)
    with storage.create(storage.join(folder, f"texts-{number}")) as scratch:
        for held in _up_to(_kept_files(portion, settings, ledger), _SORTED_BYTES):
            for file in sorted(held, key=lambda file: (bucket_of(file), file.sort_key())):
                file.block = _write_block(scratch, number, file.document)
                file.document = None
                lists[bucket_of(file)].append(file)
        blocks = [(bucket, _write_block(scratch, number, files)) for bucket, files in lists.items()]
    text_bytes = sum(file.size for files in lists.values() for file in files)
    return _Gathered(text_bytes, blocks, ledger.close(dropped_folder, portion.name))


def _kept_files(portion: SourcePortion, settings: InfillCommand, ledger: Ledger) -> Iterator[_ListedFile]:
    """Editor examples only quote their neighbors. Their files are held out one by one, and imports do not matter."""
    repo_level = settings.infill.repo_level
    for batch in portion.read():
        batch = _filter(batch, settings, ledger)
        for split, own in _by_repository(portion, batch) if repo_level else portion.by_split(batch):
            texts = from_column(own["content"])
            rows = zip(*(own[field.name].to_pylist() for field in _OTHER_COLUMNS), strict=True)
            labels = zip(*repositories_and_paths(own), own["language"].to_pylist(), rows, strict=True)
            for i, (repository, path, language, row) in enumerate(labels):
                text = texts.item(i).tobytes()
                package, imports = find_imports(text, language) if repo_level else ("", [])
                yield _ListedFile(split, repository, path, language, package, imports, len(text), (text, row))


def _filter(batch: pa.RecordBatch, settings: InfillCommand, ledger: Ledger) -> pa.RecordBatch:
    lacks_repository = np.array([not name for name in batch["repository"].to_pylist()], bool)
    if settings.infill.repo_level:
        lacks_path = np.array([not path for path in batch["path"].to_pylist()], bool)
        batch = documents.drop(batch, lacks_repository & lacks_path, _NO_PATH)
    batch = filter_documents(batch, settings.filters)
    ledger.add("documents.without_repository", (lacks_repository & documents.is_kept(batch)).sum())
    return ledger.keep(batch)


def _by_repository(portion: SourcePortion, batch: pa.RecordBatch) -> Iterator[tuple[str, pa.RecordBatch]]:
    """Hold out whole repositories, by their names in the examples. The documents keep the names that they came with."""
    repositories, _ = repositories_and_paths(batch)
    named = documents.with_column(batch, "repository", strings(repositories))
    for split, own in portion.by_split(named.append_column("given", batch["repository"]), "repository"):
        yield split, documents.with_column(own, "repository", own["given"])


def _to_batch(blocks: list[bytes]) -> pa.RecordBatch:
    """The documents that `_kept_files` gave, from their blocks."""
    texts, rows = zip(*map(msgspec.msgpack.decode, blocks), strict=True)
    columns = {"content": to_strings(from_texts(texts))}
    for field, values in zip(_OTHER_COLUMNS, zip(*rows, strict=True), strict=True):
        is_text = field.type == pa.large_string()
        columns[field.name] = strings(values) if is_text else to_arrow(np.array(values, str(field.type)))
    return pa.RecordBatch.from_arrays([columns[name] for name in documents.SCHEMA.names], schema=documents.SCHEMA)


def _order_tasks(gathered: list[_Gathered], settings: InfillCommand, folder: str) -> list[Task[_Ordered]]:
    even_share = sum(result.text_bytes for result in gathered) // _WANTED_TASKS
    task_bytes = settings.reading.task_bytes or min(max(even_share, _LEAST_TASK_BYTES), _MOST_TASK_BYTES)
    section_bytes = max(documents.BATCH_BYTES, _SECTION_BYTES_PER_TOKEN * settings.example.seq_len)
    lists_by_bucket = defaultdict(list)
    for result in gathered:
        for bucket, block in result.lists:
            lists_by_bucket[bucket].append(block)
    return [
        Task(_order, (folder, lists, bucket, section_bytes, task_bytes), sum(block.size for block in lists))
        for bucket, lists in sorted(lists_by_bucket.items())
    ]


def _order(folder: str, lists: list[_FileBlock], bucket: int, section_bytes: int, task_bytes: int) -> _Ordered:
    files = []
    for data in _fetch(storage.join(folder, "texts"), lists):
        files += msgspec.msgpack.decode(data, type=list[_ListedFile])
    files.sort(key=_ListedFile.sort_key)
    sections: dict[str, list[_Section]] = defaultdict(list)
    split_counts: Counter[str] = Counter()
    for (split, repository), members in itertools.groupby(files, lambda file: (file.split, file.repository)):
        by_path = list(members)
        parts = list(_up_to([by_path[i] for i in import_order(repository, by_path)], section_bytes))
        sections[split] += [_Section(part, _size(part), ends_repository=part is parts[-1]) for part in parts]
        split_counts[repository] += 1
    for file in files:
        file.imports = []  # No later step needs them.

    portions = []
    with storage.create(storage.join(folder, f"sections-{bucket}")) as scratch:
        for split, own in sections.items():
            portions += [(split, _size(part), _write_block(scratch, bucket, part)) for part in _up_to(own, task_bytes)]
    return _Ordered(portions, [repository for repository, count in split_counts.items() if count > 1])


def _size(items: Sequence[T]) -> int:
    return sum(item.size for item in items)


def _up_to(items: Iterable[T], most_bytes: int) -> Iterator[list[T]]:
    """Consecutive items of at most this size in all, or one larger item."""
    group: list[T] = []
    total = 0
    for item in items:
        if group and total + item.size > most_bytes:
            yield group
            group = []
            total = 0
        group.append(item)
        total += item.size
    if group:
        yield group


def _write_block(scratch: storage.NewFile, number: int, value: Any) -> _FileBlock:
    data = msgspec.msgpack.encode(value)
    block = _FileBlock(number, scratch.size, len(data), xxhash.xxh3_64_intdigest(data))
    scratch.write(data)
    return block


def _fetch(stem: str, blocks: Sequence[_FileBlock]) -> list[bytes]:
    """The bytes of each block, from the files whose names start with `stem`. Close neighbors are read together."""
    ranges: list[tuple[str, int, int]] = []
    range_numbers = {}
    for block in sorted(blocks):
        path = f"{stem}-{block.file}"
        start = block.start
        most_gap = min(_MOST_GAP_BYTES, _MOST_GAP_RATIO * block.size)
        if ranges and ranges[-1][0] == path and start - ranges[-1][2] <= most_gap:
            _, start, _ = ranges.pop()
        ranges.append((path, start, block.start + block.size))
        range_numbers[block] = len(ranges) - 1
    with ThreadPoolExecutor(_REMOTE_READS) as pool:
        read_all = pool.map if storage.is_url(stem) else map
        contents = list(read_all(storage.read_range, *zip(*ranges, strict=True)))

    found = []
    for block in blocks:
        path, range_start, _ = ranges[range_numbers[block]]
        start = block.start - range_start
        data = contents[range_numbers[block]][start : start + block.size]
        if xxhash.xxh3_64_intdigest(data) != block.checksum:
            raise DatakitError(f"{path}: this scratch file is damaged. Add --overwrite to start afresh.")
        found.append(data)
    return found
