"""The outputs that `pack` reads, and what the packed output takes over from them."""

import itertools
from collections.abc import Iterator
from typing import Any

import msgspec
import pyarrow as pa

from datakit import storage
from datakit.arrays.ragged import from_column, to_strings
from datakit.errors import DatakitError
from datakit.packing.gather import lengths_of
from datakit.packing.stored import Stored, prefixed
from datakit.runtime.identity import saved_identity
from datakit.shards import ledger
from datakit.shards.files import RowShape
from datakit.shards.manifest import Counts, InputEntry, TokenizerEntry
from datakit.shards.output import (
    DROPPED,
    SAVED_TOKENIZER_FILES,
    TOKENIZER,
    TokenOutput,
    check_side_files,
    widest_tokenizer,
)
from datakit.sources.splits import TRAIN
from datakit.wording import counted


class Inputs:
    def __init__(self, outputs: list[TokenOutput]) -> None:
        for output in outputs:
            output.check_sums()
            check_side_files(output, only=TOKENIZER)
            check_side_files(output, only=DROPPED)
        _check_draws(outputs)
        self.outputs = outputs
        self._widest = widest_tokenizer(outputs)
        self.seq_len = max(output.manifest.seq_len for output in outputs)
        self.labels = any(output.manifest.labels for output in outputs)
        self.splits = list(dict.fromkeys(split for output in outputs for split in output.splits))
        self._prefixes = _prefixes(outputs)

    def stamps(self) -> dict[str, str]:
        """For each folder, a text that changes when its rows do."""
        return {output.folder: " ".join(map(output.fingerprint, output.splits)) for output in self.outputs}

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

    def stored(self) -> list[Stored]:
        """The shards that have rows, split by split."""
        stored = [each for output in self.outputs for each in self._stored(output)]
        return sorted(stored, key=lambda each: self.splits.index(each.shard.split))

    def counts(self, cut: int) -> Counts:
        """The sum of the inputs' counts. What they had cut is whole again, and `cut` examples are cut now."""
        counts = ledger.total(output.manifest.counts for output in self.outputs)
        counts["examples"] = {**counts.get("examples", {}), "cut": cut}
        return counts

    def save_tokenizer(self, out: str) -> TokenizerEntry:
        """Write the tokenizer that serves for all inputs, and return its entry in the manifest."""
        for name in storage.list_names(self._widest.path(TOKENIZER)):
            if name in SAVED_TOKENIZER_FILES:
                data = storage.read_bytes(self._widest.path(TOKENIZER, name))
                storage.write_bytes(storage.join(out, TOKENIZER, name), data)
        entry = self._widest.manifest.tokenizer
        if all(output.manifest.tokenizer.checksum == entry.checksum for output in self.outputs):
            return entry

        from datakit.packing.tokenizer import joined_tokenizer  # Most runs need no tokenizer library.

        joined = joined_tokenizer(self.outputs)
        joined.save(storage.join(out, TOKENIZER))
        return msgspec.structs.replace(entry, checksum=joined.checksum)

    def dropped(self) -> Iterator[pa.RecordBatch]:
        for output in self.outputs:
            if not output.manifest.dropped:
                continue
            for batch in ledger.read_listed(output):
                sources = prefixed(from_column(batch["source"]), self._prefixes[output.folder])
                yield batch.set_column(0, "source", to_strings(sources))

    def formats(self) -> list[dict[str, Any]]:
        formats = []
        for output in self.outputs:
            for format in output.manifest.formats:
                if format not in formats:
                    formats.append(format)
        return formats

    def entries(self) -> list[InputEntry]:
        """An input that `pack` made already has an entry for each run that it joined, with settings and a prefix."""
        entries = []
        for output in self.outputs:
            for entry in output.manifest.inputs:
                settings = output.manifest.settings_of(entry)
                prefix = self._prefixes[output.folder] + (entry.prefix or "")
                entries.append(msgspec.structs.replace(entry, settings=settings, prefix=prefix))
        return entries

    def _stored(self, output: TokenOutput) -> list[Stored]:
        shape = RowShape.of(output.manifest)
        prefix = self._prefixes[output.folder]
        shards = [shard for shard in output.manifest.shards if shard.rows]
        return [Stored(output.folder, shard, shape, prefix, _is_cut(output)) for shard in shards]


def _check_draws(outputs: list[TokenOutput]) -> None:
    """Evening them out would store one input's examples several times. The Loader mixes them with no copies."""
    with_train = [output for output in outputs if TRAIN in output.splits]
    for first, second in itertools.pairwise(with_train):
        if first.manifest.draws != second.manifest.draws:
            raise DatakitError(
                f"{first.folder} has {counted(first.manifest.draws, 'draw')} and {second.folder} has "
                f"{second.manifest.draws}, so some draws would lack an input. Pack them apart, and mix them in the "
                "Loader or with a trainer's --data."
            )


def _is_cut(output: TokenOutput) -> bool:
    return output.manifest.kind == "packed" and output.manifest.count("examples.cut") > 0


def _prefixes(outputs: list[TokenOutput]) -> dict[str, str]:
    """What goes before the `source`s of each folder, to keep them unique: its number, or nothing."""
    if len(outputs) > 1 and _may_share_names(outputs):
        return {output.folder: f"{number}:" for number, output in enumerate(outputs, 1)}
    return {output.folder: "" for output in outputs}


def _may_share_names(outputs: list[TokenOutput]) -> bool:
    """Whether two of them were made from files of the same name, or it cannot be told."""
    names: list[str] = []
    for output in outputs:
        identity = saved_identity(output.folder)
        if identity is None or identity.command == "pack":  # The inputs of `pack` are folders, not files.
            return True
        names += identity.inputs
    return len(set(names)) < len(names)
