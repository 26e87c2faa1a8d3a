"""The way from sources to shards, which `infill` and `tokenize` share.

1. `make_examples` loads the tokenizer, lists the sources and checks the settings. Nothing is written until all is well.
2. It divides the sources into portions, and runs `ExampleTasks.process` for each. That reads its portion in batches,
   filters them, and has the kind's maker turn them into examples. Those go into one shard for each split or, with
   --pack, through the first round of packing.
3. It runs the second round of packing, adds up the tasks' counts, and returns the manifest.

With --draws, each portion of the train split has one more task for each later draw. Such a task counts only its
examples and tokens, since draw 0 has counted and listed the documents.
"""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import xxhash

from datakit import storage
from datakit.arrays.ragged import from_column
from datakit.errors import UsageError
from datakit.examples.formats import all_sentinels
from datakit.examples.kind import Kind, Maker, kind_class
from datakit.examples.settings import MakingSettings
from datakit.inspecting.summary import log_warnings
from datakit.packing.rounds import Packer, WrittenShards
from datakit.runtime.outputs import Identity
from datakit.runtime.run import DataRun, run_job
from datakit.runtime.tasks import Task
from datakit.settings import as_keywords, recorded
from datakit.shards.document_list import ListWriter
from datakit.shards.examples import Examples, id_dtype
from datakit.shards.files import ShardWriter, finish_tokens, shard_file
from datakit.shards.ledger import Account, Ledger, read_dropped, total, write_dropped
from datakit.shards.manifest import Manifest, TokenizerEntry, TokenManifest
from datakit.shards.output import TOKENIZER
from datakit.sources.corpus import TRAIN, Corpus, Paths, Portion
from datakit.tokenization.encoder import Encoder
from datakit.tokenization.fetching import fetch
from datakit.tokenization.tokenizer import Tokenizer, prepare

_WARM_UP_BYTES = 128 << 10
_COUNTED_IN_DRAW_0 = ("documents.", "coverage.", "credentials.")

# This process's encoder and maker. They are kept from task to task, since the engine's cache of words saves much time.
_encoders: dict[tuple[str, str], Encoder] = {}
_makers: dict[tuple[str, str, str], Maker] = {}


def make_examples(function: Callable[..., Any], sources: tuple[Paths, ...], given: MakingSettings) -> Manifest:
    """Run or resume the work. `function` is the public one that was called, which a cluster's jobs call again."""
    out = storage.normalize(given.out)
    command = function.__name__
    spec, config = fetch(given.tokenizer.tokenizer)
    kind = kind_class(given).from_settings(given, spec, config)
    settings: MakingSettings = kind.settings
    corpus = Corpus(sources, settings.source, settings.reading, out)
    if given.draws > 1 and TRAIN not in corpus.splits:
        splits = ", ".join(corpus.splits)
        raise UsageError(f"--draws repeats the split {TRAIN}, and the sources have only {splits}. Leave it out.")
    tokenizer, entry = _with_sentinels(kind, spec, config)
    encoder = Encoder(tokenizer, settings.tokenizer.engine)
    maker = kind.maker(encoder)
    formats = [format.describe() for format in kind.formats]

    def write(run: DataRun) -> Manifest:
        tokenizer.save(storage.join(run.out, TOKENIZER))
        dropped_folder = run.scratch("dropped")
        portions, accounts = kind.divide(run, corpus.portions(run), dropped_folder)
        _warm_up(encoder, maker, portions)

        seq_len = settings.example.seq_len
        packer = Packer(run.out, seq_len, settings.run.seed, id_dtype(entry.vocab_size), kind.has_labels)
        tasks = ExampleTasks(run.out, dropped_folder, kind, entry.checksum, encoder.engine, packer)
        tasks.keep_loaded(encoder, maker, kind)
        results = run.stage(command, tasks.plan(portions))

        accounts += [result.account for result in results]
        counts = total(account.counts for account in accounts)
        corpus.check_found(counts)
        if settings.example.pack:
            shards = packer.second_round(run, [result.written for result in results])
        else:
            shards = [shard for result in results for shard in result.written.shards]
        corpus.check_splits(shards)
        write_dropped(run.out, read_dropped(dropped_folder, accounts))
        list_files = {file: checksum for result in results for file, checksum in result.list_files.items()}

        manifest = TokenManifest(
            kind="packed" if settings.example.pack else "examples",
            seq_len=seq_len,
            labels=kind.has_labels,
            tokenizer=msgspec.structs.replace(entry, engine=encoder.engine, engine_reason=encoder.reason),
            formats=formats,
            inputs=corpus.describe(),
            counts=counts,
            shards=shards,
            side_files=list_files or _write_empty_list(run.out),
        )
        manifest.notes = [*corpus.notes, *kind.warnings(manifest)]
        return finish_tokens(run.out, corpus.splits, manifest)

    contents = {"tokenizer": entry.checksum, "format": xxhash.xxh3_64_hexdigest(json.dumps(formats).encode())}
    identity = Identity(command, recorded(settings), corpus.stamps, corpus.splits, contents)
    again = functools.partial(function, *sources, **as_keywords(given))
    manifest = run_job(out, given.run, identity, write, again)
    log_warnings(manifest, already_logged=corpus.notes)
    return manifest


def _warm_up(encoder: Encoder, maker: Maker, portions: Sequence[Portion]) -> None:
    """Check the engine on real data, and load the kernels once, so that forked workers inherit them."""
    batch = next(portions[0].read(), None) if portions else None
    if batch is None:
        return
    texts = from_column(batch["content"])
    encoder.check_on_sample(texts)
    if len(portions) > 1:
        first_documents = batch[: int((texts.offsets[1:] < _WARM_UP_BYTES).sum())]
        unused_ledger = Ledger()
        maker.make(unused_ledger.keep(maker.screen(first_documents)), unused_ledger)


def _with_sentinels(kind: Kind[Any], spec: dict[str, Any], config: dict[str, Any]) -> tuple[Tokenizer, TokenizerEntry]:
    """The run's tokenizer. Refuses a sentinel of the user's own that ordinary text would produce."""
    name = kind.settings.tokenizer.tokenizer
    sentinels = [text for format in kind.formats for text in format.sentinels]
    tokenizer, entry = prepare(name, spec, config, sentinels, all_sentinels())
    added_tokens = {token["content"] for token in spec.get("added_tokens") or []}
    for text in sorted(set(sentinels) - all_sentinels() - added_tokens):
        if tokenizer.vocab[text] in tokenizer.reference.encode(text, add_special_tokens=False).ids:
            raise UsageError(f'"{text}" is an ordinary token of {name}. Choose another sentinel.')
    return tokenizer, entry


def _write_empty_list(out: str) -> dict[str, str]:
    """For a run in which every document was dropped before there was a task to list it."""
    writer = ListWriter(out, "empty")
    writer.close()
    return writer.checksums


class TaskResult(msgspec.Struct):
    written: WrittenShards
    account: Account
    list_files: dict[str, str]  # The task's part of the list of documents, with its checksum.


@dataclass(frozen=True)
class ExampleTasks:
    """The part of a run that happens in the workers. It is sent with every task, so it stays small."""

    out: str
    dropped_folder: str
    kind: Kind[Any]
    tokenizer_checksum: str
    engine: str
    packer: Packer

    def plan(self, portions: Sequence[Portion]) -> list[Task[TaskResult]]:
        """The tasks, draw by draw. A later draw's shards are numbered after those of the draw before."""
        tasks = [Task(self.process, (portion, 0, portion.number), portion.size) for portion in portions]
        train = [portion for portion in portions if portion.split == TRAIN]
        for draw in range(1, self.kind.settings.draws):
            for portion in train:
                number = draw * len(train) + portion.number
                tasks.append(Task(self.process, (portion, draw, number), portion.size))
        return tasks

    def process(self, portion: Portion, draw: int, number: int) -> TaskResult:
        if draw == 0:
            with ListWriter(self.out, f"{portion.split}-{number:05d}") as document_list:
                ledger = Ledger(document_list)
                written = self._write(portion, draw, number, ledger)
            return TaskResult(written, ledger.close(self.dropped_folder, portion.name), document_list.checksums)
        ledger = Ledger()
        written = self._write(portion, draw, number, ledger)
        counts = {name: count for name, count in ledger.counts.items() if not name.startswith(_COUNTED_IN_DRAW_0)}
        return TaskResult(written, Account(counts, dropped=None), list_files={})

    def _write(self, portion: Portion, draw: int, number: int, ledger: Ledger) -> WrittenShards:
        examples = self._examples(portion, draw, ledger)
        if self.kind.settings.example.pack:
            written = _write_packed(self.packer, examples, number)
        else:
            written = _write_examples(self.out, examples, number)
        written.set_draw(draw)
        return written

    def _examples(self, portion: Portion, draw: int, ledger: Ledger) -> Iterator[tuple[str, Examples]]:
        """Each batch's examples, with their split."""
        encoder, maker = self._load(self.kind.for_draw(draw))
        for position, batch in enumerate(portion.read()):
            if position == 0:
                encoder.spot_check(from_column(batch["content"]))
            passed = ledger.keep(maker.screen(batch))
            for split, documents in portion.by_split(passed):
                if draw > 0 and split != TRAIN:
                    continue
                ledger.split = split
                examples = maker.make(documents, ledger)
                if examples.ids.size:
                    yield split, examples

    def keep_loaded(self, encoder: Encoder, maker: Maker, kind: Kind[Any]) -> None:
        """Let this process's tasks, and those of workers forked from it, use these."""
        _encoders.clear()
        _encoders[self.tokenizer_checksum, self.engine] = encoder
        _makers.clear()
        _makers[self.tokenizer_checksum, self.engine, repr(kind)] = maker

    def _load(self, kind: Kind[Any]) -> tuple[Encoder, Maker]:
        encoder = _encoders.get((self.tokenizer_checksum, self.engine))
        if encoder is None:
            tokenizer = Tokenizer.load(storage.join(self.out, TOKENIZER))
            encoder = Encoder(tokenizer, "tokenizers" if self.engine == "tokenizers" else "auto")
        maker = _makers.get((self.tokenizer_checksum, self.engine, repr(kind)))
        if maker is None:
            maker = kind.maker(encoder)
            self.keep_loaded(encoder, maker, kind)
        return encoder, maker


def _write_examples(out: str, made: Iterator[tuple[str, Examples]], number: int) -> WrittenShards:
    writers: dict[str, ShardWriter] = {}
    with contextlib.ExitStack() as stack:
        for split, examples in made:
            rows = examples.to_batch()
            if split not in writers:
                writers[split] = stack.enter_context(ShardWriter(out, shard_file(split, number), split, rows.schema))
            writers[split].write(rows)
    return WrittenShards([writer.shard for writer in writers.values()])


def _write_packed(packer: Packer, made: Iterator[tuple[str, Examples]], number: int) -> WrittenShards:
    by_split: dict[str, list[Examples]] = {}
    for split, examples in made:
        by_split.setdefault(split, []).append(examples)
    written = WrittenShards([])
    for split, window in by_split.items():
        own = packer.first_round(window, split, number)
        written.shards += own.shards
        written.leftovers += own.leftovers
    return written
