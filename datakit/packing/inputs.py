"""The outputs that `pack` reads, and what it takes over from them: tokenizer, counts, settings and lists."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import pyarrow as pa
import xxhash

from datakit import storage
from datakit.errors import DatakitError
from datakit.packing.rows import StoredShard, lengths_of
from datakit.runtime.outputs import saved_identity
from datakit.runtime.run import Run
from datakit.runtime.tasks import Task
from datakit.shards import document_list, ledger
from datakit.shards.files import RowShape
from datakit.shards.manifest import Counts, InputEntry, TokenizerEntry
from datakit.shards.output import (
    DOCUMENTS,
    DROPPED,
    SAVED_TOKENIZER_FILES,
    TOKENIZER,
    TOKENIZER_FILES,
    TokenOutput,
    check_side_files,
    widest_tokenizer,
)
from datakit.wording import counted

if TYPE_CHECKING:
    from datakit.tokenization.tokenizer import Tokenizer

_LIST_FILES_PER_TASK = 16


class _ListCopy(NamedTuple):
    path: str
    checksum: str
    name: str  # Of the copy.
    prefix: str


class PackInputs:
    """Making one checks that the outputs are whole and can be packed together, and writes nothing."""

    def __init__(self, outputs: list[TokenOutput]) -> None:
        for output in outputs:
            output.check_sums()
            for name in (TOKENIZER, DROPPED, DOCUMENTS):
                check_side_files(output, only=name)
        _check_draws(outputs)
        self.outputs = outputs
        self._widest = widest_tokenizer(outputs)
        has_one_tokenizer = len({output.manifest.tokenizer.checksum for output in outputs}) == 1
        self._joined_tokenizer = None if has_one_tokenizer else joined_tokenizer(outputs)
        self.seq_len = max(output.manifest.seq_len for output in outputs)
        self.labels = any(output.manifest.labels for output in outputs)
        self.splits = list(dict.fromkeys(split for output in outputs for split in output.splits))
        self._prefixes = _prefixes(outputs)

    def stamps(self) -> dict[str, str]:
        """For each folder, a text that changes when its rows or its list of documents do."""
        return {output.folder: _stamp(output) for output in self.outputs}

    def check_fit(self, seq_len: int) -> None:
        """Refuse rows that are too short for some example."""
        for output in self.outputs:
            if output.manifest.seq_len <= seq_len and not _is_cut(output):
                continue
            lengths = (lengths_of(stored.examples()) for stored in self._stored(output))
            longest = max((int(own.max()) for own in lengths), default=0)
            if longest > seq_len:
                raise DatakitError(
                    f"{output.folder}: its longest example has {longest} tokens, more than --seq-len {seq_len}, and "
                    f"best-fit never cuts one. Give --seq-len {longest} or more, or make the examples again with "
                    f"--seq-len {seq_len}."
                )

    def stored(self) -> list[StoredShard]:
        """The shards that have rows, split by split."""
        stored = [each for output in self.outputs for each in self._stored(output)]
        return sorted(stored, key=lambda each: self.splits.index(each.shard.split))

    def counts(self, cut: int) -> Counts:
        """The sum of the inputs' counts. Their cut examples were joined again, and `cut` examples are cut now."""
        counts = ledger.total(output.manifest.counts for output in self.outputs)
        counts["examples"] = {**counts.get("examples", {}), "cut": cut}
        return counts

    def notes(self) -> list[str]:
        return list(dict.fromkeys(note for output in self.outputs for note in output.manifest.notes))

    def save_tokenizer(self, out: str) -> TokenizerEntry:
        """Write the tokenizer that can read all inputs, and return its entry in the manifest."""
        for name in SAVED_TOKENIZER_FILES:
            path = self._widest.path(TOKENIZER, name)
            if name in TOKENIZER_FILES or storage.exists(path):
                storage.write_bytes(storage.join(out, TOKENIZER, name), storage.read_bytes(path))
        entry = self._widest.manifest.tokenizer
        if self._joined_tokenizer is None:
            return entry
        self._joined_tokenizer.save(storage.join(out, TOKENIZER))
        return msgspec.structs.replace(entry, checksum=self._joined_tokenizer.checksum)

    def copy_lists(self, run: Run) -> dict[str, str]:
        """Copy the inputs' lists of documents, and return the new files with their checksums."""
        copies = []
        for number, output in enumerate(self.outputs, 1):
            for file, checksum in output.list_files.items():
                name = file.removeprefix(f"{DOCUMENTS}/").removesuffix(".parquet")
                if len(self.outputs) > 1:
                    name = f"{number}-{name}"
                copies.append(_ListCopy(output.path(file), checksum, name, self._prefixes[output.folder]))
        starts = range(0, len(copies), _LIST_FILES_PER_TASK)
        groups = [copies[start : start + _LIST_FILES_PER_TASK] for start in starts]
        results = run.stage("list", [Task(_copy_lists, (group, run.out), len(group)) for group in groups])
        return {file: checksum for result in results for file, checksum in result.items()}

    def dropped(self) -> Iterator[pa.RecordBatch]:
        for output in self.outputs:
            if not output.manifest.dropped:
                continue
            for batch in ledger.read_listed(output):
                sources = document_list.prefixed(batch["source"], self._prefixes[output.folder])
                yield batch.set_column(0, "source", sources)

    def formats(self) -> list[dict[str, Any]]:
        formats = []
        for output in self.outputs:
            for format in output.manifest.formats:
                if format not in formats:
                    formats.append(format)
        return formats

    def entries(self) -> list[InputEntry]:
        """The manifest's `inputs`. An input that `pack` made already has several, each with settings and a prefix."""
        entries = []
        for output in self.outputs:
            for entry in output.manifest.inputs:
                settings = output.manifest.settings_of(entry)
                prefix = self._prefixes[output.folder] + (entry.prefix or "")
                entries.append(msgspec.structs.replace(entry, settings=settings, prefix=prefix))
        return entries

    def _stored(self, output: TokenOutput) -> list[StoredShard]:
        shape = RowShape.of(output.manifest)
        prefix = self._prefixes[output.folder]
        shards = [shard for shard in output.manifest.shards if shard.rows]
        return [StoredShard(output.folder, shard, shape, prefix, _is_cut(output)) for shard in shards]


def joined_tokenizer(outputs: list[TokenOutput]) -> "Tokenizer":
    """One tokenizer for a mix of outputs, whose ids agree.

    It is the one with the most sentinels, with the chats' template. A token that is special in any is special in it.
    """
    from datakit.tokenization.tokenizer import Tokenizer  # Most runs of `pack` need no tokenizer library.

    saved = {output.folder: Tokenizer.load(output.path(TOKENIZER)) for output in outputs}
    widest = saved[widest_tokenizer(outputs).folder]
    special_ids = {id for tokenizer in saved.values() for id in tokenizer.special_ids}
    added_tokens = [
        {**token, "special": token["special"] or token["id"] in special_ids} for token in widest.spec["added_tokens"]
    ]

    config = dict(widest.config)
    with_chats = [output for output in outputs if _has_chats(output)]
    for output in with_chats:
        config["chat_template"] = saved[with_chats[0].folder].config["chat_template"]
        if saved[output.folder].config["chat_template"] != config["chat_template"]:
            raise DatakitError(
                f"{output.folder}: its chats have another template than those of {with_chats[0].folder}, and a model "
                "is served with only one. Make both with the same --tokenizer and --chat-template."
            )
    return dataclasses.replace(widest, spec={**widest.spec, "added_tokens": added_tokens}, config=config)


def _has_chats(output: TokenOutput) -> bool:
    return any(output.manifest.settings_of(entry).get("chat") for entry in output.manifest.inputs)


def _copy_lists(copies: list[_ListCopy], out: str) -> dict[str, str]:
    checksums: dict[str, str] = {}
    for copy in copies:
        checksums |= document_list.copy_file(copy.path, copy.checksum, out, copy.name, prefix=copy.prefix)
    return checksums


def _stamp(output: TokenOutput) -> str:
    parts = [output.fingerprint(split) for split in output.splits]
    if output.list_files:
        parts.append(xxhash.xxh3_64_hexdigest("".join(output.list_files.values()).encode()))
    return " ".join(parts)


def _check_draws(outputs: list[TokenOutput]) -> None:
    """Refuse inputs with different numbers of draws. To even them out, some examples would be stored several times."""
    with_train = [output for output in outputs if "train" in output.splits]
    for first, second in itertools.pairwise(with_train):
        if first.manifest.draws != second.manifest.draws:
            raise DatakitError(
                f"{first.folder} has {counted(first.manifest.draws, 'draw')} and {second.folder} has "
                f"{second.manifest.draws}, so some draws would lack an input. Pack them separately, and mix them in "
                "the Loader or with a trainer's --data."
            )


def _is_cut(output: TokenOutput) -> bool:
    return output.manifest.kind == "packed" and output.manifest.count("examples.cut") > 0


def _prefixes(outputs: list[TokenOutput]) -> dict[str, str]:
    """What goes before the `source`s of each folder, to keep them unique: its number, or nothing."""
    if len(outputs) > 1 and _may_share_names(outputs):
        return {output.folder: f"{number}:" for number, output in enumerate(outputs, 1)}
    return {output.folder: "" for output in outputs}


def _may_share_names(outputs: list[TokenOutput]) -> bool:
    """Whether two of them were made from files of the same name, or that is not known."""
    names: list[str] = []
    for output in outputs:
        identity = saved_identity(output.folder)
        if identity is None or identity.command == "pack":  # The inputs of `pack` are folders, not files.
            return True
        names += identity.inputs
    return len(set(names)) < len(names)
