"""A finished output folder: opening one, and writing the manifest that finishes one."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import xxhash

from datakit import storage
from datakit.errors import DatakitError, suggest
from datakit.shards.manifest import ALL_KINDS, FORMAT_VERSION, TOKEN_KINDS, Manifest, OutputKind, Shard, TokenManifest
from datakit.shards.names import DROPPED, MANIFEST, SAVED_TOKENIZER_FILES, TOKENIZER, WORK

# How to get on from an output of each kind, where another is needed.
_NEXT_STEP = {
    "documents": "Run `datakit infill` or `datakit tokenize` on it first.",
    "examples": "Run `datakit pack` on it first.",
    "packed": "Name the sources that it was made from.",
}


@dataclass(frozen=True)
class Output:
    folder: str
    manifest: Manifest

    @property
    def splits(self) -> list[str]:
        return list(dict.fromkeys(shard.split for shard in self.manifest.shards))

    def shards(self, split: str) -> list[Shard]:
        if split not in self.splits:
            raise DatakitError(f'{self.folder}: no split "{split}". {suggest(split, self.splits)}')
        return [shard for shard in self.manifest.shards if shard.split == split]

    def path(self, *names: str) -> str:
        return storage.join(self.folder, *names)

    def check_sums(self) -> None:
        """Refuse a manifest that has lost a shard's entry, or in which one is repeated."""
        manifest = self.manifest
        if not manifest.counts:  # One that was written by hand may have none.
            return
        sums = {"tokens.out": sum(shard.tokens for shard in manifest.shards)}
        if manifest.kind != "examples":
            rows = "rows.total" if manifest.kind == "packed" else "documents.kept"
            sums[rows] = sum(shard.rows for shard in manifest.shards)
        for name, found in sums.items():
            if found != manifest.count(name):
                raise DatakitError(
                    f"{self.path(MANIFEST)}: damaged (its shards add up to {found:,}, and counts.{name} is "
                    f"{manifest.count(name):,}). Copy it again, or make the output again with --overwrite."
                )

    def fingerprint(self, split: str) -> str:
        """Equal for equal rows, wherever the folder is."""
        checksums = "".join(shard.checksum for shard in self.shards(split))
        return xxhash.xxh3_64_hexdigest(checksums.encode())


@dataclass(frozen=True)
class TokenOutput(Output):
    manifest: TokenManifest


def open_output(folder: str | os.PathLike[str], kinds: Sequence[OutputKind] = ALL_KINDS) -> Output:
    """Open a finished output of one of these kinds. Examples and packed rows come as a `TokenOutput`."""
    folder = storage.normalize(folder)
    manifest = _read_manifest(folder)
    if manifest.kind not in kinds:
        needed = " or ".join(kinds)
        raise DatakitError(
            f"{folder}: holds {manifest.kind} data, and this needs {needed}. {_NEXT_STEP[manifest.kind]}"
        )
    if isinstance(manifest, TokenManifest):
        return TokenOutput(folder, manifest)
    return Output(folder, manifest)


def open_tokens(folder: str | os.PathLike[str], kinds: Sequence[OutputKind] = TOKEN_KINDS) -> TokenOutput:
    output = open_output(folder, kinds)
    assert isinstance(output, TokenOutput)
    return output


class _Header(msgspec.Struct):
    """What tells how to read the rest of a manifest."""

    format_version: int
    kind: str


def _read_manifest(folder: str) -> Manifest:
    path = storage.join(folder, MANIFEST)
    try:
        data = storage.read_bytes(path)
    except (FileNotFoundError, NotADirectoryError):
        raise DatakitError(_why_no_manifest(folder)) from None
    except IsADirectoryError:
        raise DatakitError(f"{path}: is a folder, not a manifest. Name the folder given as --out.") from None
    except OSError as error:
        raise storage.explain(path, error) from None
    try:
        header = msgspec.json.decode(data, type=_Header)
        if header.format_version != FORMAT_VERSION:
            version = header.format_version
            raise DatakitError(f"{path}: format version {version} is unknown to this release. Upgrade datakit.")
        return msgspec.json.decode(data, type=TokenManifest if header.kind in TOKEN_KINDS else Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DatakitError(f"{path}: damaged, or not a datakit manifest ({error}). Make the output again.") from None


def _why_no_manifest(folder: str) -> str:
    if storage.exists(storage.join(folder, WORK)):
        return f"{folder}: no {MANIFEST}, because its run has not finished. Run the same command again to finish it."
    if not storage.exists(folder):
        return f"{folder}: no such folder. Name an output of `datakit infill`, `tokenize` or `pack`."
    return f"{folder}: no {MANIFEST}, so this is not a finished datakit output. Name the folder given as --out."


def widest_tokenizer(outputs: Sequence[TokenOutput]) -> TokenOutput:
    """The output whose tokenizer serves for all. Others may lack the last of its added sentinels."""
    widest = max(outputs, key=lambda output: output.manifest.tokenizer.vocab_size)
    ours = widest.manifest.tokenizer
    for output in outputs:
        theirs = output.manifest.tokenizer
        if (theirs.fingerprint, theirs.eos_id, theirs.bos_id) != (ours.fingerprint, ours.eos_id, ours.bos_id):
            problem = f"another tokenizer ({theirs.name}) than {widest.folder} ({ours.name})"
        elif theirs.added != ours.added[: len(theirs.added)]:
            problem = f"other sentinels added to its tokenizer than {widest.folder}"
        else:
            continue
        raise DatakitError(f"{output.folder}: has {problem}. Make it again with --tokenizer {widest.path(TOKENIZER)}")
    return widest


def datasets_files(output: Output, variant: str = "") -> dict[str, Any]:
    """The JSON files with which `datasets.load_from_disk` opens these shards, or a `variant` of them."""
    files: dict[str, Any] = {}
    for split in output.splits:
        files[f"{split}/dataset_info.json"] = {}
        files[f"{split}/state.json"] = {
            "_data_files": [{"filename": shard.file.rpartition("/")[2]} for shard in output.shards(split)],
            "_fingerprint": output.fingerprint(split) + variant,  # `datasets` names its cached results after it.
            "_format_columns": None,
            "_format_kwargs": {},
            "_format_type": None,
            "_output_all_columns": False,
            "_split": None,
        }
    files["dataset_dict.json"] = {"splits": output.splits}
    return files


def write_manifest(folder: str, manifest: Manifest) -> None:
    """The manifest comes last, and marks the folder as finished."""
    output = Output(folder, manifest)
    side_files = [DROPPED]
    if manifest.kind in TOKEN_KINDS:
        side_files += [f"{TOKENIZER}/{name}" for name in SAVED_TOKENIZER_FILES]
        for name, value in datasets_files(output).items():
            storage.write_json(output.path(name), value)
            side_files.append(name)
    written = [name for name in side_files if storage.exists(output.path(name))]
    manifest.side_files = {name: storage.checksum(output.path(name)) for name in written} | manifest.side_files
    storage.write_json(output.path(MANIFEST), manifest.to_dict())
