"""The last stages of `clean`: `write` reads each portion again and writes what is kept, and `list` lists the rest."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from datakit import documents
from datakit.arrays.kernels import Array
from datakit.arrays.ragged import from_texts, to_strings
from datakit.cleaning.columns import Columns, choose_columns
from datakit.cleaning.screening import Screen
from datakit.cleaning.sections import SectionFile, from_batch, to_batch, write_sections
from datakit.cleaning.shard_writer import DocumentWriter
from datakit.cleaning.verdicts import EXACT, NEAR, DuplicateMarker, Verdicts
from datakit.credentials.redaction import KINDS
from datakit.filters.advice import preset_notes
from datakit.runtime.run import Run
from datakit.runtime.tasks import Task
from datakit.shards import ledger
from datakit.shards.ledger import Account, Ledger
from datakit.shards.manifest import Manifest, Shard
from datakit.sources.corpus import Corpus, SourcePortion

_DUPLICATE_OF = pa.field("duplicate_of", pa.large_string())
DROPPED_SCHEMA = ledger.DROPPED_SCHEMA.append(_DUPLICATE_OF)


class Written(msgspec.Struct):
    shards: list[Shard]
    account: Account
    keepers: SectionFile | None  # The `duplicate_of` of each duplicate, in their order.


def write_output(
    run: Run, corpus: Corpus, portions: Sequence[SourcePortion], screen: Screen, verdicts: Sequence[Verdicts | None]
) -> Manifest:
    columns = choose_columns(corpus.schema, screen.chat)
    tasks = _OutputTasks(run.out, run.scratch("dropped"), screen, columns)
    pairs = zip(portions, verdicts, strict=True)
    results = run.stage("write", [Task(tasks.write, (portion, own), portion.size) for portion, own in pairs])
    counts = ledger.total(result.account.counts for result in results)
    corpus.check_found(counts)

    shards = [shard for result in results for shard in result.shards]
    empty_split = None if shards else corpus.splits[0]
    lists = [(result.account, result.keepers) for result in results if result.account.dropped]
    shards += run.stage("list", [Task(tasks.finish, (lists, empty_split), 1)])[0]
    shards.sort(key=lambda shard: corpus.splits.index(shard.split))
    notes = [*corpus.notes, *columns.notes, *preset_notes(screen.filters, counts)]
    return Manifest(kind="documents", inputs=corpus.describe(), counts=counts, notes=notes, shards=shards)


@dataclass(frozen=True)
class _OutputTasks:
    out: str
    dropped_folder: str
    screen: Screen
    columns: Columns

    def write(self, portion: SourcePortion, verdicts: Verdicts | None) -> Written:
        """Write a portion's kept documents into one shard for each split."""
        account = Ledger()
        marker = DuplicateMarker(verdicts) if verdicts else None
        writers: dict[str, DocumentWriter] = {}
        with contextlib.ExitStack() as stack:
            for batch in portion.read():
                batch, secrets = self.screen.apply(batch)
                if marker:
                    batch = marker.mark(batch)
                secrets = secrets[documents.is_kept(batch)]
                batch = account.keep(batch)
                batch, other_secrets = self.screen.redact_other_columns(batch)
                _count_secrets(account, secrets + other_secrets)
                account.settle(batch)
                for split, kept in portion.by_split(batch):
                    if split not in writers:
                        writer = DocumentWriter(self.out, split, portion.number, self.columns)
                        writers[split] = stack.enter_context(writer)
                    writers[split].write(kept)
            if marker:
                marker.check_unchanged(portion.name)
        shards = [writer.shard for writer in writers.values()]
        keepers = None
        if marker and len(marker.keepers):
            keepers = write_sections(self.dropped_folder, f"keepers-{portion.name}", [from_batch(marker.keepers)])
        return Written(shards, account.close(self.dropped_folder, portion.name), keepers)

    def finish(self, lists: list[tuple[Account, SectionFile | None]], empty_split: str | None) -> list[Shard]:
        """Write the table of dropped documents, and a shard without rows if there is no other."""
        batches = (batch for account, keepers in lists for batch in self._dropped(account, keepers))
        ledger.write_dropped(self.out, batches, DROPPED_SCHEMA)
        if empty_split is None:
            return []
        with DocumentWriter(self.out, empty_split, 0, self.columns) as writer:
            return [writer.shard]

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


def _count_secrets(account: Ledger, secrets: Array) -> None:
    """`secrets[document, kind]` is how many were replaced."""
    if not secrets.any():
        return
    account.add("documents.redacted", secrets.any(axis=1).sum())
    for kind, count in zip(KINDS, secrets.sum(axis=0), strict=True):
        if count:
            account.add(f"redacted.{kind}", count)
