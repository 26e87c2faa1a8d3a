"""What `infill` and `tokenize` share: sources in, shards of examples or of packed rows out, for any kind of example."""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import xxhash

from datakit import storage
from datakit.arrays.ragged import from_column
from datakit.commands.example_tasks import ExampleTasks
from datakit.errors import UsageError
from datakit.filters.advice import preset_notes
from datakit.infilling.formats import all_sentinels
from datakit.inspecting.drops import log_warnings
from datakit.kinds.base import Kind, Maker
from datakit.kinds.settings import MakingSettings
from datakit.kinds.table import kind_class
from datakit.packing.rounds import Packer
from datakit.runtime.identity import Identity
from datakit.runtime.run import Run, run_job
from datakit.settings import as_keywords, build, recorded
from datakit.shards import ledger
from datakit.shards.examples import id_dtype
from datakit.shards.files import finish_tokens
from datakit.shards.manifest import Manifest, TokenizerEntry, TokenManifest
from datakit.shards.output import TOKENIZER
from datakit.sources.corpus import Corpus, Paths, Portion
from datakit.sources.splits import TRAIN
from datakit.tokenization.encoder import Encoder
from datakit.tokenization.fetching import fetch
from datakit.tokenization.tokenizer import Tokenizer, prepare

_WARM_UP_BYTES = 128 << 10


def make_examples(function: Callable[..., Any], sources: tuple[Paths, ...], given: MakingSettings) -> Manifest:
    """Check all that can be checked before anything is written, then run or resume the work.

    `function` is the public one that was called, for a cluster's jobs to call again.
    """
    command = function.__name__
    out = storage.normalize(given.out)
    corpus = Corpus(sources, given.source, given.reading, out)
    if given.draws > 1 and TRAIN not in corpus.splits:
        splits = ", ".join(corpus.splits)
        raise UsageError(f"--draws repeats the split {TRAIN}, and the sources have only {splits}. Leave it out.")
    spec, config = fetch(given.tokenizer.tokenizer)
    kind = kind_class(given).settle(given, spec, config)
    settings: MakingSettings = kind.settings
    tokenizer, tokenizer_entry = _with_sentinels(kind, spec, config)
    encoder = Encoder(tokenizer, settings.tokenizer.engine)
    maker = kind.maker(encoder)
    formats = [format.describe() for format in kind.formats]

    def work(run: Run) -> Manifest:
        tokenizer.save(storage.join(run.out, TOKENIZER))
        dropped_folder = run.scratch("dropped")
        portions, accounts = kind.divide(run, corpus.portions(run), dropped_folder)
        _warm_up(encoder, maker, portions)
        packer = _packer(run.out, kind, tokenizer) if settings.example.pack else None
        tasks = ExampleTasks(run.out, dropped_folder, kind, tokenizer_entry.checksum, encoder.engine, packer)
        tasks.keep_loaded(encoder, maker, kind)
        results = run.stage(command, tasks.plan(portions))

        accounts += [result.account for result in results]
        counts = ledger.total(account.counts for account in accounts)
        corpus.check_found(counts)
        if packer:
            shards = packer.finish(run, [result.written for result in results])
        else:
            shards = [shard for result in results for shard in result.written.shards]
        ledger.write_dropped(run.out, ledger.read_dropped(dropped_folder, accounts))
        manifest = TokenManifest(
            kind="packed" if packer else "examples",
            seq_len=settings.example.seq_len,
            labels=kind.has_labels,
            tokenizer=msgspec.structs.replace(tokenizer_entry, engine=encoder.engine, engine_reason=encoder.reason),
            formats=formats,
            inputs=corpus.describe(),
            counts=counts,
            shards=shards,
            side_files={file: checksum for result in results for file, checksum in result.list_files.items()},
        )
        manifest.notes += [*corpus.notes, *preset_notes(settings.filters, counts), *kind.warnings(manifest)]
        log_warnings(manifest, already_logged=corpus.notes)
        return finish_tokens(run.out, corpus.splits, manifest)

    contents = {"tokenizer": tokenizer_entry.checksum, "format": xxhash.xxh3_64_hexdigest(json.dumps(formats).encode())}
    defaults = recorded(build(type(settings), {}))
    identity = Identity(command, recorded(settings), corpus.stamps, corpus.splits, contents, defaults)
    return run_job(out, settings.run, identity, work, functools.partial(function, *sources, **as_keywords(given)))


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


def _packer(out: str, kind: Kind[Any], tokenizer: Tokenizer) -> Packer:
    settings: MakingSettings = kind.settings
    return Packer(out, settings.example.seq_len, settings.run.seed, id_dtype(tokenizer.vocab_size), kind.has_labels)


def _warm_up(encoder: Encoder, maker: Maker, portions: Sequence[Portion]) -> None:
    """Try the engine on real data, and load the kernels once, for forked workers to inherit."""
    batch = next(portions[0].read(), None) if portions else None
    if batch is None:
        return
    texts = from_column(batch["content"])
    encoder.check_on_sample(texts)
    if len(portions) > 1:
        first_documents = batch[: int((texts.offsets[1:] < _WARM_UP_BYTES).sum())]
        unused_ledger = ledger.Ledger()
        maker.make(unused_ledger.keep(maker.screen(first_documents)), unused_ledger)
