"""The first stage: copy a portion's kept texts to a scratch file, and list them there in buckets by repository."""

from collections import defaultdict
from collections.abc import Iterator

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

from datakit import documents, storage
from datakit.arrays.kernels import Array
from datakit.arrays.ragged import from_column
from datakit.filters.rules import filter_documents
from datakit.infilling.imports import find_imports
from datakit.kinds.repository.names import repositories_and_paths
from datakit.kinds.repository.scratch import Block, BlockWriter
from datakit.kinds.settings import InfillCommand
from datakit.shards.ledger import Account, Ledger
from datakit.sources.batches import strings
from datakit.sources.corpus import SourcePortion

NO_PATH = "no_path"
LABEL_COLUMNS = ("repository", "path", "source", "language")

_SORTED_BYTES = 32 << 20  # So much text is sorted at a time, so that a repository's can be fetched in few reads.


class ListedFile(msgspec.Struct, array_like=True, gc=False):
    """All that is known of a kept document, but for its text."""

    split: str
    repository: str
    path: str
    source: str
    language: str | None
    repaired: bool
    package: str
    imports: list[str]
    size: int
    # Where its text is. A `Block` would repeat a file's name, and a large repository's whole list is in memory.
    portion: int = 0
    start: int = 0
    checksum: int = 0

    @property
    def text_block(self) -> Block:
        return Block(_scratch_name(self.portion), self.start, self.size, self.checksum)

    def sort_key(self) -> tuple[str, str, str]:
        return self.split, self.repository, self.path


class Gathered(msgspec.Struct):
    text_bytes: int
    lists: list[tuple[int, Block]]  # Each bucket that has files, and its `ListedFile`s.
    account: Account


def gather(
    portion: SourcePortion, number: int, settings: InfillCommand, buckets: int, folder: str, dropped_folder: str
) -> Gathered:
    def bucket_of(file: ListedFile) -> int:
        return xxhash.xxh3_64_intdigest(file.repository.encode()) % buckets

    ledger = Ledger()
    name = _scratch_name(number)
    lists: dict[int, list[ListedFile]] = defaultdict(list)
    with storage.create(storage.join(folder, name)) as scratch:
        writer = BlockWriter(scratch, name)
        for held in _handfuls(_kept_files(portion, settings, ledger)):
            held.sort(key=lambda pair: (bucket_of(pair[0]), pair[0].sort_key()))
            for file, text in held:
                block = writer.write(text)
                file.portion = number
                file.start = block.start
                file.checksum = block.checksum
                lists[bucket_of(file)].append(file)
        text_bytes = writer.size
        blocks = [(bucket, writer.write(msgspec.msgpack.encode(files))) for bucket, files in lists.items()]
    return Gathered(text_bytes, blocks, ledger.close(dropped_folder, portion.name))


def _scratch_name(portion: int) -> str:
    return f"texts-{portion}"


def _kept_files(portion: SourcePortion, settings: InfillCommand, ledger: Ledger) -> Iterator[tuple[ListedFile, bytes]]:
    """Editor examples only quote their neighbours. Their files are held out one by one, and imports do not matter."""
    repo_level = settings.infill.repo_level
    for batch in portion.read():
        batch = _screen(batch, settings, ledger)
        splits = portion.by_split(_with_names(batch), "repository") if repo_level else portion.by_split(batch)
        for split, own in splits:
            kept = _with_names(own)
            texts = from_column(kept["content"])
            columns = [kept[name].to_pylist() for name in (*LABEL_COLUMNS, "repaired")]
            for i, (repository, path, source, language, repaired) in enumerate(zip(*columns, strict=True)):
                text = texts.item(i).tobytes()
                package, imports = find_imports(text, language) if repo_level else ("", [])
                yield ListedFile(split, repository, path, source, language, repaired, package, imports, len(text)), text


def _screen(batch: pa.RecordBatch, settings: InfillCommand, ledger: Ledger) -> pa.RecordBatch:
    """The documents that pass the filters."""
    lacks_repository = _is_blank(batch["repository"])
    if settings.infill.repo_level:
        batch = documents.drop(batch, lacks_repository & _is_blank(batch["path"]), NO_PATH)
    batch = filter_documents(batch, settings.filters)
    ledger.add("documents.without_repository", (lacks_repository & documents.is_kept(batch)).sum())
    return ledger.keep(batch)


def _with_names(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Each document with a repository and a path."""
    for name, values in zip(("repository", "path"), repositories_and_paths(batch), strict=True):
        batch = documents.with_column(batch, name, strings(values))
    return batch


def _is_blank(column: pa.Array) -> Array:
    return np.array([not value for value in column.to_pylist()], bool)


def _handfuls(files: Iterator[tuple[ListedFile, bytes]]) -> Iterator[list[tuple[ListedFile, bytes]]]:
    """Consecutive files with about `_SORTED_BYTES` of text."""
    held = []
    size = 0
    for file, text in files:
        held.append((file, text))
        size += len(text)
        if size >= _SORTED_BYTES:
            yield held
            held = []
            size = 0
    yield held
