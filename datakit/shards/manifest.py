"""`manifest.json`: what a finished output holds. docs/format.md describes each key."""

import os
from dataclasses import dataclass
from typing import Any, TypedDict

import xxhash

from datakit import storage
from datakit.errors import DatakitError, suggest

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
WORK = ".datakit"  # Holds an unfinished run's plan, receipts and scratch files.
DROPPED = "dropped.parquet"  # Columns: source, reason, detail.
EXPORT_RECORD = ".datakit-export"  # Marks an export's folder, and lists its files.
TOKENIZER = "tokenizer"


class Shard(TypedDict):
    file: str  # Relative to the output folder: "train/data-00000.arrow".
    split: str
    rows: int
    examples: int
    tokens: int
    bytes: int
    checksum: str


@dataclass(frozen=True)
class Output:
    """A finished output folder and its manifest.

    Keys of the manifest that hold for shards: `kind` ("examples" or "packed"), `seq_len`, `labels` (whether that
    column exists), `tokenizer` (`name`, `fingerprint`, `vocab_size`, `eos_id`, and `bos_id` and `pad_id`, which may be
    null), `formats` (the infill formats used), `shards`, `counts`, `settings` and `inputs`.
    """

    folder: str
    manifest: dict[str, Any]

    @property
    def splits(self) -> list[str]:
        return list(dict.fromkeys(shard["split"] for shard in self.manifest["shards"]))

    def shards(self, split: str) -> list[Shard]:
        if split not in self.splits:
            raise DatakitError(f'{self.folder}: no split "{split}". {suggest(split, self.splits)}')
        return [shard for shard in self.manifest["shards"] if shard["split"] == split]

    def path(self, *names: str) -> str:
        return storage.join(self.folder, *names)

    def fingerprint(self, split: str) -> str:
        """Equal for equal rows, wherever the folder is."""
        return xxhash.xxh3_64_hexdigest("".join(shard["checksum"] for shard in self.shards(split)).encode())


def open_output(folder: str | os.PathLike[str], kinds: tuple[str, ...] = ("examples", "packed")) -> Output:
    """Open a finished output of one of these kinds. `datakit clean` writes the kind "documents"."""
    folder = storage.normalize(folder)
    path = storage.join(folder, MANIFEST)
    try:
        manifest = storage.read_json(path)
        version, kind, _ = manifest["format_version"], manifest["kind"], manifest["shards"]
    except (FileNotFoundError, NotADirectoryError):
        raise DatakitError(_why_no_manifest(folder)) from None
    except (ValueError, KeyError, TypeError):
        raise DatakitError(f"{path}: damaged, or not a datakit manifest. Make the output again.") from None
    if version != FORMAT_VERSION:
        raise DatakitError(f"{path}: format version {version} is unknown to this release. Upgrade datakit.")
    if kind not in kinds:
        advice = {"examples": "Run `datakit pack` on it first.", "packed": "Name the folder that it was packed from."}
        way_out = advice.get(kind, "Run `datakit infill` or `datakit tokenize` on it first.")
        raise DatakitError(f"{folder}: holds {kind} data, and this needs {' or '.join(kinds)}. {way_out}")
    return Output(folder, manifest)


def _why_no_manifest(folder: str) -> str:
    if storage.exists(storage.join(folder, WORK)):
        return f"{folder}: no {MANIFEST}, because its run has not finished. Run the same command again to finish it."
    if not storage.exists(folder):
        return f"{folder}: no such folder. Name an output of `datakit infill`, `tokenize` or `pack`."
    return f"{folder}: no {MANIFEST}, so this is not a finished datakit output. Name the folder given as --out."


def widest_tokenizer(outputs: list[Output]) -> Output:
    """The output whose tokenizer serves for all. Others may lack the last of its added sentinels."""
    widest = max(outputs, key=lambda each: each.manifest["tokenizer"]["vocab_size"])
    ours = widest.manifest["tokenizer"]
    for each in outputs:
        theirs = each.manifest["tokenizer"]
        if any(theirs[key] != ours[key] for key in ("fingerprint", "eos_id", "bos_id")):
            problem = f"another tokenizer ({theirs['name']}) than {widest.folder} ({ours['name']})"
        elif theirs["added"] != ours["added"][: len(theirs["added"])]:
            problem = f"other sentinels added to its tokenizer than {widest.folder}"
        else:
            continue
        raise DatakitError(f"{each.folder}: has {problem}. Make it again with --tokenizer {widest.path(TOKENIZER)}")
    return widest


def datasets_files(output: Output, variant: str = "") -> dict[str, Any]:
    """The JSON files with which `datasets.load_from_disk` opens these shards, or a `variant` of them."""
    files: dict[str, Any] = {}
    for split in output.splits:
        files[f"{split}/dataset_info.json"] = {}
        files[f"{split}/state.json"] = {
            "_data_files": [{"filename": shard["file"].rpartition("/")[2]} for shard in output.shards(split)],
            "_fingerprint": output.fingerprint(split) + variant,  # `datasets` names its cached results after it.
            "_format_columns": None,
            "_format_kwargs": {},
            "_format_type": None,
            "_output_all_columns": False,
            "_split": None,
        }
    return files | {"dataset_dict.json": {"splits": output.splits}}


def write_manifest(folder: str, manifest: dict[str, Any]) -> None:
    """The manifest comes last, and marks the folder as finished."""
    output = Output(folder, {"format_version": FORMAT_VERSION, **manifest})
    files = {} if manifest["kind"] == "documents" else datasets_files(output)
    for name, value in (files | {MANIFEST: output.manifest}).items():
        storage.write_json(output.path(name), value)
