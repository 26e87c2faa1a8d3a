"""The last stages of `clean`: `write` reads each portion again and writes what is kept, and `list` what is dropped."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from datakit import documents, storage
from datakit.arrays.kernels import Array
from datakit.arrays.ragged import from_texts, to_strings
from datakit.chats.columns import merged_columns
from datakit.cleaning.scratch import SectionFile, from_batch, to_batch, write_sections
from datakit.cleaning.screening import Screen
from datakit.cleaning.verdicts import EXACT, NEAR, DuplicateMarker, Verdicts
from datakit.runtime.run import DataRun
from datakit.runtime.tasks import Task
from datakit.shards import ledger
from datakit.shards.document_list import ListWriter
from datakit.shards.files import ParquetWriter, shard_file
from datakit.shards.ledger import Account, Ledger
from datakit.shards.manifest import Manifest, Shard
from datakit.sources.corpus import Corpus, SourcePortion

_OURS = ("source", "content", "path", "repository", "language", "commit", "license")
_CHAT_COLUMN = "messages"
_CLASH_PREFIX = "input_"
_PARQUET_OPTIONS: dict[str, Any] = {
    "row_group_bytes": documents.BATCH_BYTES // 2,
    "compression": "zstd",
    "compression_level": 1,
    "use_dictionary": ["repository", "language", "commit", "license"],
    "write_statistics": False,
    "write_batch_size": 64,  # Pages end only between batches of values, and a document can be large.
}

_DUPLICATE_OF = pa.field("duplicate_of", pa.large_string())
DROPPED_SCHEMA = ledger.DROPPED_SCHEMA.append(_DUPLICATE_OF)


@dataclass(frozen=True)
class OutputColumns:
    """The columns of every shard of a run: ours, then those that a table brought along."""

    taken: list[str]  # The name in a batch of each column in `schema`.
    schema: pa.Schema
    notes: list[str]

    def select(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        return batch.select(self.taken).rename_columns(self.schema.names).cast(self.schema)


def choose_columns(batch_schema: pa.Schema, chat: bool) -> OutputColumns:
    taken = list(_OURS)
    names = [_CHAT_COLUMN if chat and name == "content" else name for name in _OURS]
    fields = [pa.field(name, pa.string()) for name in names]
    notes = []
    others = documents.other_names(batch_schema)
    # Under its own name, such a column would become a part of each chat when the output is read.
    chat_parts = merged_columns([_CHAT_COLUMN, *others], None) if chat else []
    for name in others:
        kind = batch_schema.field(name).type
        if not _fits_parquet(kind):
            notes.append(f'The column "{name}" is left out, since Parquet cannot hold its type: {kind}.')
            continue
        written = name
        while written in chat_parts or (written != name and written in others):
            written = _CLASH_PREFIX + written
        if written != name:
            notes.append(f'The column "{name}" is written as "{written}", so that it is not read as part of a chat.')
        taken.append(name)
        fields.append(pa.field(written, kind))
    return OutputColumns(taken, pa.schema(fields), notes)


def _fits_parquet(kind: pa.DataType) -> bool:
    try:
        pq.ParquetWriter(pa.BufferOutputStream(), pa.schema([("column", kind)])).close()
    except pa.ArrowNotImplementedError:
        return False
    return True


class WrittenPortion(msgspec.Struct):
    shards: list[Shard]
    list_files: dict[str, str]  # The checksum of its file in the list of documents.
    account: Account
    keepers: SectionFile | None  # The `duplicate_of` of each duplicate, in their order.


def write_output(
    run: DataRun, corpus: Corpus, portions: Sequence[SourcePortion], screen: Screen, verdicts: Sequence[Verdicts | None]
) -> Manifest:
    columns = choose_columns(corpus.schema, screen.chat)
    tasks = _OutputTasks(run.out, run.scratch("dropped"), screen, columns)
    pairs = zip(portions, verdicts, strict=True)
    results = run.stage("write", [Task(tasks.write, (portion, own), portion.size) for portion, own in pairs])
    counts = ledger.total(result.account.counts for result in results)
    corpus.check_found(counts)

    shards = [shard for result in results for shard in result.shards]
    corpus.check_splits(shards)
    empty_split = None if shards else corpus.splits[0]
    lists = [(result.account, result.keepers) for result in results if result.account.dropped]
    shards += run.stage("list", [Task(tasks.finish, (lists, empty_split), 1)])[0]
    shards.sort(key=lambda shard: corpus.splits.index(shard.split))
    return Manifest(
        kind="documents",
        inputs=corpus.describe(),
        counts=counts,
        notes=[*corpus.notes, *columns.notes],
        shards=shards,
        side_files={name: checksum for result in results for name, checksum in result.list_files.items()},
    )


@dataclass(frozen=True)
class _OutputTasks:
    out: str
    dropped_folder: str
    screen: Screen
    columns: OutputColumns

    def write(self, portion: SourcePortion, verdicts: Verdicts | None) -> WrittenPortion:
        """Write a portion's kept documents into one shard for each split."""
        account = Ledger()
        marker = DuplicateMarker(verdicts) if verdicts else None
        writers: dict[str, ParquetWriter] = {}
        rows: Counter[str] = Counter()
        with contextlib.ExitStack() as stack:
            document_list = stack.enter_context(ListWriter(self.out, f"{portion.split}-{portion.number:05d}"))
            for batch in portion.read():
                batch, emails = self.screen.apply(batch)
                if marker:
                    batch = marker.mark(batch)
                _count_emails(account, emails[documents.is_kept(batch)])
                batch = account.keep(batch)
                account.settle(batch)
                for split, kept in portion.by_split(batch):
                    if split not in writers:
                        writers[split] = stack.enter_context(self._shard_writer(split, portion.number))
                    writers[split].write(self.columns.select(kept))
                    rows[split] += len(kept)
                    document_list.add(kept, split)
            if marker:
                marker.check_unchanged(portion.name)
        shards = [_shard(writer, split, portion.number, rows[split]) for split, writer in writers.items()]
        keepers = None
        if marker and len(marker.keepers):
            keepers = write_sections(self.dropped_folder, f"keepers-{portion.name}", [from_batch(marker.keepers)])
        return WrittenPortion(
            shards, document_list.checksums, account.close(self.dropped_folder, portion.name), keepers
        )

    def finish(self, lists: list[tuple[Account, SectionFile | None]], empty_split: str | None) -> list[Shard]:
        """Write the table of dropped documents, and a shard without rows if there is no other."""
        batches = (batch for account, keepers in lists for batch in self._dropped(account, keepers))
        ledger.write_dropped(self.out, batches, DROPPED_SCHEMA)
        if empty_split is None:
            return []
        writer = self._shard_writer(empty_split, 0)
        writer.close()
        return [_shard(writer, empty_split, 0, rows=0)]

    def _shard_writer(self, split: str, number: int) -> ParquetWriter:
        path = storage.join(self.out, shard_file(split, number, "parquet"))
        return ParquetWriter(path, self.columns.schema, **_PARQUET_OPTIONS)

    def _dropped(self, account: Account, keepers_file: SectionFile | None) -> Iterator[pa.RecordBatch]:
        """One portion's dropped documents, with `duplicate_of`."""
        section = keepers_file.read(self.dropped_folder, 0, 1) if keepers_file else b""
        keepers = to_batch(section, pa.schema([_DUPLICATE_OF]))["duplicate_of"]
        duplicate_reasons = to_strings(from_texts([EXACT, NEAR]))
        for batch in ledger.read_dropped(self.dropped_folder, [account]):
            is_duplicate = pc.is_in(batch["reason"], duplicate_reasons)
            count = is_duplicate.true_count
            duplicate_of = pc.replace_with_mask(pa.nulls(len(batch), keepers.type), is_duplicate, keepers[:count])
            keepers = keepers[count:]
            yield pa.RecordBatch.from_arrays([*batch.columns, duplicate_of], schema=DROPPED_SCHEMA)


def _shard(writer: ParquetWriter, split: str, number: int, rows: int) -> Shard:
    file = shard_file(split, number, "parquet")
    return Shard(file, split, rows=rows, bytes=writer.file.size, checksum=writer.file.checksum)


def _count_emails(account: Ledger, emails: Array) -> None:
    if emails.any():
        account.add("documents.redacted", (emails > 0).sum())
        account.add("redacted.email", emails.sum())
