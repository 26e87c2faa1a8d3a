"""`export`: a finished output, or a trained model, in another tool's format."""

import dataclasses
import os
from typing import Any

import msgspec

from datakit import storage
from datakit.errors import DatakitError, UsageError
from datakit.exporting.formats import EXPORT_FORMATS, check_shards
from datakit.exporting.settings import ExportSettings
from datakit.exporting.writing import ExportRecord, write_export
from datakit.settings import parse
from datakit.shards.output import Output, open_output
from datakit.sources.corpus import path_list


def export(folder: str | os.PathLike[str], **settings: Any) -> dict[str, Any]:
    """Write an output in another format, and return what each split holds. The keywords are the command's flags.

    `datakit.export("datakit-out/packed", to="megatron", out="megatron-data")`

    With `to="gguf"`, the folder is a model's, and the result has the `commands` that serve it.
    """
    chosen = parse(ExportSettings, settings)
    if not chosen.to or not chosen.out:
        raise UsageError("An export needs --to megatron, padded, parquet or gguf, and --out with a folder to write.")
    folders = path_list([folder])
    if len(folders) != 1:
        raise UsageError("An export takes one folder. `datakit pack` joins several.")
    out = storage.normalize(chosen.out)
    if chosen.to != "gguf" and (chosen.llama_cpp or chosen.format):
        raise UsageError("--llama-cpp and --format are only for --to gguf. Leave them out.")
    if chosen.to == "gguf":
        from datakit.exporting.gguf.writing import export_model

        return export_model(storage.normalize(folders[0]), out, chosen)
    return _export_data(folders[0], out, chosen.to, chosen.overwrite)


def _export_data(folder: str, out: str, to: str, overwrite: bool) -> dict[str, Any]:
    format = EXPORT_FORMATS[to]
    output = open_output(folder, format.kinds)
    output.check_sums()
    output = _without_empty_shards(output)
    plan = format.plan(output)._replace(check=lambda: check_shards(output))
    fingerprints = [output.fingerprint(split) for split in output.splits]
    write_export(out, plan, ExportRecord(to, fingerprints), overwrite)
    splits = {split: _counts(output, split, to) for split in output.splits}
    return {"out": out, "to": to, "splits": splits, "files": plan.names}


def _without_empty_shards(output: Output) -> Output:
    shards = [shard for shard in output.manifest.shards if shard.rows]
    if not shards:
        raise DatakitError(f"{output.folder}: has no rows, so there is nothing to export. See its dropped.parquet.")
    return dataclasses.replace(output, manifest=msgspec.structs.replace(output.manifest, shards=shards))


def _counts(output: Output, split: str, to: str) -> dict[str, int]:
    shards = output.shards(split)
    counts = {}
    if to != "megatron":  # It has no rows: each example stands alone.
        counts["rows"] = sum(shard.rows for shard in shards)
    if output.manifest.kind != "documents":
        counts["examples"] = sum(shard.examples for shard in shards)
        counts["tokens"] = sum(shard.tokens for shard in shards)
    return counts
