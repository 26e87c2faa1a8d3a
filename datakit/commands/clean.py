"""`clean`: sources in, Parquet shards of the documents worth keeping out.

The sources are read twice, first to find the duplicates and then to write the rest, so no text is held in between.
"""

import dataclasses
import functools
from typing import Any

from datakit import storage
from datakit.cleaning.contamination import Benchmarks
from datakit.cleaning.duplicates import find_duplicates
from datakit.cleaning.screening import Screen
from datakit.cleaning.writing import write_output
from datakit.commands.settings import CleanCommand
from datakit.inspecting.summary import log_warnings
from datakit.runtime.outputs import Identity
from datakit.runtime.run import DataRun, run_job
from datakit.settings import as_keywords, parse, recorded
from datakit.shards.manifest import Manifest
from datakit.sources.corpus import Corpus, Paths


def clean(*sources: Paths, **settings: Any) -> dict[str, Any]:
    """Filter, deduplicate, decontaminate and redact documents, and return the output's manifest.

    The keywords are the flags of `datakit clean`: `datakit.clean("crawl", decontaminate="HumanEval.jsonl.gz")`.
    """
    command = parse(CleanCommand, settings)
    chat = command.source.chat
    command = dataclasses.replace(command, filters=command.filters.with_preset("none" if chat else "code"))
    out = storage.normalize(command.out)
    corpus = Corpus(sources, command.source, command.reading, out, other_columns=True)
    benchmarks = Benchmarks(command.content.decontaminate, command.content.decontaminate_column)

    def work(run: DataRun) -> Manifest:
        screen = Screen(command.filters, command.content.redact, benchmarks.save(run.scratch("strings")), chat)
        portions = corpus.portions(run)
        verdicts = find_duplicates(run, portions, screen, command.deduplication)
        return write_output(run, corpus, portions, screen, verdicts)

    contents = {"decontaminate": benchmarks.checksum}
    identity = Identity("clean", recorded(command), corpus.stamps, corpus.splits, contents)
    again = functools.partial(clean, *sources, **as_keywords(command))
    manifest = run_job(out, command.run, identity, work, again)
    log_warnings(manifest, already_logged=corpus.notes)
    return manifest.to_dict()
