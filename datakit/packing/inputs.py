"""The outputs that `pack` reads, and what it takes over from them: tokenizer, counts, settings and lists."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import msgspec
import pyarrow as pa
import xxhash

from datakit import storage
from datakit.errors import DatakitError
from datakit.packing.rounds import Packer
from datakit.packing.rows import StoredShard, lengths_of
from datakit.runtime.outputs import saved_identity
from datakit.runtime.run import DataRun
from datakit.runtime.tasks import Task
from datakit.shards import document_list, ledger
from datakit.shards.examples import id_dtype
from datakit.shards.files import RowShape, finish_tokens
from datakit.shards.manifest import InputEntry, TokenizerEntry, TokenManifest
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
        self.splits = list(dict.fromkeys(split for output in outputs for split in output.splits))
        self._prefixes = {output.folder: "" for output in outputs}  # They keep the names in `source` unique.
        if len(outputs) > 1 and _may_share_names(outputs):
            self._prefixes = {output.folder: f"{number}:" for number, output in enumerate(outputs, 1)}

    def stamps(self) -> dict[str, str]:
        """For each folder, a text that changes when its rows or its list of documents do."""
        stamps = {}
        for output in self.outputs:
            parts = [output.fingerprint(split) for split in output.splits]
            if output.list_files:
                parts.append(xxhash.xxh3_64_hexdigest("".join(output.list_files.values()).encode()))
            stamps[output.folder] = " ".join(parts)
        return stamps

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

    def pack(self, seq_len: int, seed: int, strategy: str, run: DataRun) -> TokenManifest:
        """Write the rows, the tokenizer, and the lists of the kept and the dropped documents."""
        manifests = [output.manifest for output in self.outputs]
        labels = any(manifest.labels for manifest in manifests)
        tokenizer = self._save_tokenizer(run.out)
        stored = [each for output in self.outputs for each in self._stored(output)]
        stored.sort(key=lambda each: self.splits.index(each.shard.split))
        written = Packer(run.out, seq_len, seed, id_dtype(tokenizer.vocab_size), labels, strategy).pack(run, stored)
        ledger.write_dropped(run.out, self._dropped())

        counts = ledger.total(manifest.counts for manifest in manifests)
        counts["examples"] = {**counts.get("examples", {}), "cut": written.cut}  # The inputs' cuts were undone.
        formats = [format for manifest in manifests for format in manifest.formats]
        packed = TokenManifest(
            kind="packed",
            shards=written.shards,
            counts=counts,
            seq_len=seq_len,
            labels=labels,
            tokenizer=tokenizer,
            formats=[format for i, format in enumerate(formats) if format not in formats[:i]],
            inputs=list(self._input_entries()),
            notes=list(dict.fromkeys(note for manifest in manifests for note in manifest.notes)),
            side_files=self._copy_lists(run),
        )
        return finish_tokens(run.out, self.splits, packed)

    def _save_tokenizer(self, out: str) -> TokenizerEntry:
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

    def _copy_lists(self, run: DataRun) -> dict[str, str]:
        """Copy the inputs' lists of documents, and return the new files with their checksums."""
        tasks = []
        for number, output in enumerate(self.outputs, 1):
            for file, checksum in output.list_files.items():
                name = file.removeprefix(f"{DOCUMENTS}/").removesuffix(".parquet")
                if len(self.outputs) > 1:
                    name = f"{number}-{name}"
                arguments = (output.path(file), checksum, run.out, name, None, self._prefixes[output.folder])
                tasks.append(Task(document_list.copy_file, arguments, size=1))
        return {file: checksum for result in run.stage("list", tasks) for file, checksum in result.items()}

    def _dropped(self) -> Iterator[pa.RecordBatch]:
        for output in self.outputs:
            if not output.manifest.dropped:
                continue
            for batch in ledger.read_listed(output):
                sources = document_list.prefixed(batch["source"], self._prefixes[output.folder])
                yield batch.set_column(0, "source", sources)

    def _input_entries(self) -> Iterator[InputEntry]:
        """An input that `pack` made already has several, each with settings and a prefix."""
        for output in self.outputs:
            for entry in output.manifest.inputs:
                prefix = self._prefixes[output.folder] + (entry.prefix or "")
                yield msgspec.structs.replace(entry, settings=output.manifest.settings_of(entry), prefix=prefix)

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


def _may_share_names(outputs: list[TokenOutput]) -> bool:
    """Whether two of them were made from files of the same name, or that is not known."""
    names: list[str] = []
    for output in outputs:
        identity = saved_identity(output.folder)
        if identity is None or identity.command == "pack":  # The inputs of `pack` are folders, not files.
            return True
        names += identity.inputs
    return len(set(names)) < len(names)
