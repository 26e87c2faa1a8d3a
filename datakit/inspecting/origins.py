"""Where the tokens of an output or of a training run came from: by repository, language, license or file."""

import heapq
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np

from datakit import storage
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


class Origins:
    """The list of documents of an output or a trainer's folder, or that of one split."""

    def __init__(self, folder: str, split: str | None = None) -> None:
        self._folder = folder
        self._split = split
        self._unit = "tokens"
        self._tokens = 0  # In one draw of the shards. A trainer's folder has none.
        self._unlisted_data: list[str] = []
        if is_training_run(folder):
            self._unlisted_data = TrainedRun.read(folder).unlisted
            if split and document_list.files(folder) and not any(document_list.read(folder, ["split"], split)):
                raise DatakitError(f'{folder}: was not trained on a split "{split}". Leave out --split.')
        else:
            output = open_output(folder)
            shards = output.shards(split) if split else output.manifest.shards
            self._tokens = sum(shard.tokens for shard in shards if shard.draw == 0)
            if output.manifest.kind == "documents":
                self._unit = "bytes"
        self.has_list = bool(document_list.files(folder))

    def breakdown(self, by: str, most: int | None) -> Breakdown:
        """The `most` largest groups, or all of them."""
        if not self.has_list:
            raise DatakitError(
                f"{self._folder}: has no {DOCUMENTS}/, since datakit 0.1 did not list the documents. "
                "Make the data again to get that list."
            )
        total = Total()
        found = self._files(most, total) if by == "file" else self._groups(by, total)
        groups = sorted(found, key=self._rank) if most is None else heapq.nsmallest(most, found, key=self._rank)
        others = Total(
            documents=total.documents - sum(group.documents for group in groups),
            bytes=total.bytes - sum(group.bytes for group in groups),
            tokens=total.tokens - sum(group.tokens for group in groups),
        )
        unlisted_tokens = max(self._tokens - total.tokens, 0)
        return Breakdown(by, self._unit, total, groups, others, unlisted_tokens, self._unlisted_data)

    def _rank(self, origin: Origin) -> tuple[int, str]:
        return -getattr(origin, self._unit), origin.name or ""

    def _groups(self, column: str, total: Total) -> Iterator[Origin]:
        """Each value of the column. All documents are added to `total`."""
        for name, own in document_list.totals(self._folder, column, self._split).items():
            total.add(own.documents, own.bytes, own.tokens)
            yield Origin(name, own.documents, own.bytes, own.tokens)

    def _files(self, most: int | None, total: Total) -> Iterator[Origin]:
        """The `most` largest files of each batch of the list. All documents are added to `total`."""
        columns = ["source", "repository", "path", "bytes", "tokens"]
        for batch in document_list.read(self._folder, columns, self._split):
            sizes = document_list.numbers(batch, "bytes")
            tokens = document_list.numbers(batch, "tokens")
            total.add(len(batch), sizes.sum(), tokens.sum())
            largest = np.argsort(-document_list.numbers(batch, self._unit), kind="stable")[:most]
            for i in largest.tolist():
                path = batch["path"][i].as_py()
                repository = batch["repository"][i].as_py()
                name = f"{repository}/{path}" if path and repository else path or batch["source"][i].as_py()
                yield Origin(name, 1, int(sizes[i]), int(tokens[i]))
