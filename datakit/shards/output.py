"""An output folder: the names of its files, and opening, checking and finishing one."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import xxhash

from datakit import __version__, storage
from datakit.errors import DatakitError, suggest
from datakit.shards.manifest import ALL_KINDS, FORMAT_VERSION, TOKEN_KINDS, Manifest, OutputKind, Shard, TokenManifest
from datakit.wording import first_names

MANIFEST = "manifest.json"
DROPPED = "dropped.parquet"
DOCUMENTS = "documents"  # The folder with the list of kept documents.
TOKENIZER = "tokenizer"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")  # What that folder always holds.
SAVED_TOKENIZER_FILES = (*TOKENIZER_FILES, "tokenizer.model")  # All that it may hold.
WORK = ".datakit"  # Holds an unfinished run's receipts and scratch files.
EXPORT_RECORD = ".datakit-export"  # Marks an export's folder, and lists its files.
RESERVED = (MANIFEST, DROPPED, DOCUMENTS, TOKENIZER, "run.json", "dataset_dict.json")  # No split can have these names.

MAKE_AGAIN = "Copy it again, or make the output again with --overwrite."  # The way out for any damaged file.

_MOST_NAMES = 20  # How many entries of a wrong folder are searched for an output to suggest.

# What to do with an output of each kind when a command needs another kind.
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

    @property
    def list_files(self) -> dict[str, str]:
        """The files of the list of kept documents, with their checksums."""
        side_files = self.manifest.side_files
        return {name: checksum for name, checksum in side_files.items() if name.startswith(f"{DOCUMENTS}/")}

    def check_sums(self) -> None:
        """Refuse a manifest whose shards do not add up to its counts, as when an entry is lost or repeated."""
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
                    f"{manifest.count(name):,}). {MAKE_AGAIN}"
                )

    def fingerprint(self, split: str) -> str:
        """A hash of the split's rows. It stays the same when the folder is moved."""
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
    """The keys that say how to read the rest of a manifest."""

    format_version: int
    kind: str


def _read_manifest(folder: str) -> Manifest:
    path = storage.join(folder, MANIFEST)
    try:
        data = storage.read_bytes(path)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise DatakitError(_why_no_manifest(folder)) from None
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


def is_training_run(folder: str) -> bool:
    """Whether this is a trainer's --out."""
    names = ("metrics.jsonl", "train.log", "checkpoints", "final")
    if storage.exists(storage.join(folder, MANIFEST)) or not storage.exists(storage.join(folder, "run.json")):
        return False
    return any(storage.exists(storage.join(folder, name)) for name in names)


def _why_no_manifest(folder: str) -> str:
    if is_training_run(folder):
        return f"{folder}: is a trainer's folder, and holds no shards. Name the folder that the trainer got as --data."
    if storage.exists(storage.join(folder, "config.json")):
        return f"{folder}: holds a model, and no shards. Name an output of `datakit infill`, `tokenize` or `pack`."
    if storage.exists(storage.join(folder, WORK)):
        return f"{folder}: no {MANIFEST}, because its run has not finished. Run the same command again to finish it."
    if not storage.exists(folder):
        return f"{folder}: no such folder. Name an output of `datakit infill`, `tokenize` or `pack`."
    names = storage.list_names(folder) if storage.is_url(folder) or os.path.isdir(folder) else []
    outputs = [name for name in names[:_MOST_NAMES] if storage.exists(storage.join(folder, name, MANIFEST))]
    way_out = f"Name one in it: {first_names(outputs)}." if outputs else "Name the folder given as --out."
    return f"{folder}: no {MANIFEST}, so this is not a finished datakit output. {way_out}"


def check_side_files(output: Output, only: str = "") -> None:
    """Compare the files beside the shards with their checksums, or just those whose names start with `only`."""
    for name, checksum in output.manifest.side_files.items():
        if not name.startswith(only):
            continue
        path = output.path(name)
        try:
            found = storage.checksum(path)
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            raise DatakitError(f"{path}: is missing. {MAKE_AGAIN}") from None
        check_checksum(path, found, checksum)


def check_checksum(path: str, found: str, expected: str) -> None:
    if found != expected:
        raise DatakitError(f"{path}: is damaged or was changed: its checksum differs from the manifest's. {MAKE_AGAIN}")


def widest_tokenizer(outputs: Sequence[TokenOutput]) -> TokenOutput:
    """The output whose tokenizer can read all of them. The others' may only lack the sentinels that it added last."""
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
    """Write the last files, and then the manifest, which marks the folder as finished.

    `manifest.side_files` already holds the checksums of the list of documents, from the tasks that wrote it.
    """
    manifest.datakit_version = __version__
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
