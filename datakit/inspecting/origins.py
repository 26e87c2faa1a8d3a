"""Where the tokens of an output or of a training run came from: by repository, language, license or file."""

import dataclasses
import heapq
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np

from datakit import storage
from datakit.arrays.ragged import to_arrow
from datakit.errors import DatakitError
from datakit.shards import document_list
from datakit.shards.document_list import Total
from datakit.shards.output import DOCUMENTS, is_training_run, open_output

TITLES = {
    "repository": "by repository",
    "language": "by language",
    "license": "by license",
    "file": "in the largest files",
}


class TrainedRun(msgspec.Struct):
    """What `inspect` reads of a trainer's run.json. A run of datakit 0.1 has none of it."""

    settings: dict[str, Any] = {}  # The flags that choose the batches.
    loader: dict[str, Any] = {}  # The Loader's state before the first step.
    unlisted: list[str] = []  # The data folders that had no list of documents.

    @classmethod
    def read(cls, folder: str) -> "TrainedRun":
        path = storage.join(folder, "run.json")
        try:
            return msgspec.json.decode(storage.read_bytes(path), type=cls)
        except ValueError as error:
            raise DatakitError(f"{path}: damaged, or not datakit's ({error}). Name the run's data instead.") from None


class Origin(msgspec.Struct):
    """One repository, language, license or file."""

    name: str | None  # None where it is not known.
    documents: int
    bytes: int
    tokens: int


class Bar(NamedTuple):
    label: str
    documents: int | None
    size: int
    length: float  # From 0 to 1.


class Breakdown(msgspec.Struct):
    by: str
    unit: str  # What the groups are sorted and drawn by: "tokens", or "bytes" for an output of `clean`.
    total: Total  # Of the listed documents.
    groups: list[Origin]  # The largest first.
    others: Total  # The groups that were left out, together.
    unlisted_tokens: int  # Those that `pack` took from outputs of datakit 0.1, which have no list.
    unlisted_data: list[str]  # For a training run: the data that it had from datakit 0.1, which no figure includes.

    def bars(self) -> list[Bar]:
        """Their sizes add up to the whole. The remainder has no length, since it could dwarf every group."""
        sizes = [getattr(group, self.unit) for group in self.groups]
        largest = max(sizes, default=0) or 1
        bars = [
            Bar(group.name or "(unknown)", group.documents, size, size / largest)
            for group, size in zip(self.groups, sizes, strict=True)
        ]
        if self.others.documents:
            bars.append(Bar("(all others)", self.others.documents, getattr(self.others, self.unit), 0))
        if self.unlisted_tokens:
            bars.append(Bar("(made by datakit 0.1, with no list)", None, self.unlisted_tokens, 0))
        return bars


def breakdowns(folder: str, groupings: Iterable[str], split: str | None, most: int | None) -> list[Breakdown]:
    """For each grouping, the `most` largest groups, or all of them. `folder` is an output or a trainer's folder."""
    unit = "tokens"
    stored_tokens = 0  # In one draw of the shards. A trainer's folder has none.
    unlisted_data = []
    if is_training_run(folder):
        unlisted_data = TrainedRun.read(folder).unlisted
    else:
        output = open_output(folder)
        shards = output.shards(split) if split else output.manifest.shards
        stored_tokens = sum(shard.tokens for shard in shards if shard.draw == 0)
        if output.manifest.kind == "documents":
            unit = "bytes"
    if not document_list.files(folder):
        cause = f"has no {DOCUMENTS}/, since datakit 0.1 did not list the documents"
        raise DatakitError(f"{folder}: {cause}. Make the data again to get that list.")
    if split and is_training_run(folder) and not any(document_list.read(folder, ["split"], split)):
        raise DatakitError(f'{folder}: was not trained on a split "{split}". Leave out --split.')

    def rank(group: Origin) -> tuple[int, str]:
        return -getattr(group, unit), group.name or ""

    results = []
    for by in groupings:
        total = Total()
        found = _files(folder, split, unit, most, total) if by == "file" else _groups(folder, split, by, total)
        groups = sorted(found, key=rank) if most is None else heapq.nsmallest(most, found, key=rank)
        others = dataclasses.replace(total)
        for group in groups:
            others.add(-group.documents, -group.bytes, -group.tokens)
        results.append(Breakdown(by, unit, total, groups, others, max(stored_tokens - total.tokens, 0), unlisted_data))
    return results


def _groups(folder: str, split: str | None, column: str, total: Total) -> Iterator[Origin]:
    """Each value of the column. All documents are added to `total`."""
    for name, own in document_list.totals(folder, column, split).items():
        total.add(own.documents, own.bytes, own.tokens)
        yield Origin(name, own.documents, own.bytes, own.tokens)


def _files(folder: str, split: str | None, unit: str, most: int | None, total: Total) -> Iterator[Origin]:
    """The `most` largest files of each batch of the list. All documents are added to `total`."""
    for batch in document_list.read(folder, ["source", "repository", "path", "bytes", "tokens"], split):
        total.add(len(batch), document_list.numbers(batch, "bytes").sum(), document_list.numbers(batch, "tokens").sum())
        largest = np.argsort(-document_list.numbers(batch, unit), kind="stable")[:most]
        for row in batch.take(to_arrow(largest)).to_pylist():
            name = row["path"] or row["source"]
            if row["path"] and row["repository"]:
                name = f"{row['repository']}/{name}"
            yield Origin(name, 1, row["bytes"], row["tokens"] or 0)
