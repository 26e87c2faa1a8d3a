"""What the tests of sources share: writing files, and reading them the way a job does."""

import json
import pickle
import subprocess

from datakit.documents import SCHEMA
from datakit.runtime.run import temporary_run
from datakit.sources.corpus import Corpus
from datakit.sources.settings import ReadingSettings, SourceSettings


def write(folder, files):
    for name, data in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data.encode() if isinstance(data, str) else data)
    return folder


def jsonl(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def portions(run, sources, target=1 << 20, out="", **options):
    """As workers get them. The scan for credentials has tests of its own."""
    settings = SourceSettings(**{"keep_secrets": True} | options)
    corpus = Corpus(sources, settings, ReadingSettings(task_bytes=target, on_error="skip"), str(out) or run.out)
    return pickle.loads(pickle.dumps(corpus.portions(run)))


def cut(source, target=1 << 20):
    with temporary_run() as run:
        return portions(run, [source], target)


def documents(*sources, **options):
    """Every row with its split, after checking what holds for any source."""
    rows = []
    with temporary_run() as run:
        for portion in portions(run, sources, **options):
            for batch in portion.read():
                batch.validate(full=True)
                assert batch.schema == SCHEMA and len(batch) and batch["content"].null_count == 0
                rows += [row | {"split": portion.split} for row in batch.to_pylist()]
    assert len({row["source"] for row in rows}) == len(rows)
    return rows


def read_batches(source):
    """As one task reads them."""
    with temporary_run() as run:
        for portion in portions(run, [source], 1 << 30):
            yield from portion.read()


def noted(*sources, **options):
    """All the notes of a run, as one text."""
    with temporary_run() as run:
        corpus = Corpus(sources, SourceSettings(**options), ReadingSettings(), run.out)
        corpus.portions(run)
    return "\n".join(corpus.notes)


def table(*sources, other_columns=False, **options):
    """Every document as a run reads it, with its split."""
    reading = {name: options.pop(name) for name in ("valid_fraction", "valid_by", "task_bytes") if name in options}
    with temporary_run() as run:
        settings = ReadingSettings(on_error="skip", **reading)
        corpus = Corpus(sources, SourceSettings(**{"keep_secrets": True} | options), settings, run.out, other_columns)
        rows = []
        for portion in pickle.loads(pickle.dumps(corpus.portions(run))):
            for batch in portion.read():
                batch.validate(full=True)
                assert batch.select(corpus.schema.names).schema == corpus.schema
                rows += [row | {"split": split} for split, own in portion.by_split(batch) for row in own.to_pylist()]
    return rows


def column(name, *sources, **options):
    return [row[name] for row in documents(*sources, **options)]


def outcomes(*sources, **options):
    """Each document's text, or its reason in angle brackets."""
    return [f"<{row['reason']}>" if row["reason"] else row["content"] for row in documents(*sources, **options)]


def saved(folder, name, data):
    return write(folder, {name: data}) / name


def git(folder, *words):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    subprocess.run(["git", "-C", folder, *identity, *words], check=True, capture_output=True)


def committed(folder, files):
    for words in (["init"], ["add", "."], ["commit", "-m", "first"]):
        git(write(folder, files), *words)
    return folder
