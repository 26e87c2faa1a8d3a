"""The models of the quality benchmark: the stand-in, and one for each arm. Every function goes on where it stopped."""

import argparse
import shutil
import sys
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

import datakit
import datakit.trainers
from datakit.evaluation.scoring import evaluate
from datakit.shards.examples import IGNORED
from datakit.shards.files import read_shard, write_shard
from datakit.shards.output import open_tokens, write_manifest

BATCH_SIZE = 2
CONTEXT_WEIGHT = 0.2

_STAND_IN_ROUNDS = 4  # At most. Each trains on --stand-in-tokens more.
_STOPS_BY_ITSELF = 0.9
_SHORT_EXAMPLE = 112  # Tokens. The shorter the examples, the more cuts a row holds.


class Arm(NamedTuple):
    loss: str  # "middle" or "file", as --train-on takes them, or "weighted".
    context: str
    plain_text_first: bool = False


# The first is what `adapt` does today.
ARMS = {
    "middle, snippets": Arm("middle", "related"),
    "file, snippets": Arm("file", "related"),
    "weighted, snippets": Arm("weighted", "related"),
    "middle": Arm("middle", "none"),
    "file": Arm("file", "none"),
    "plain text, then middle": Arm("middle", "none", plain_text_first=True),
}


def train(rows: Path, model: str, tokens: float, out: Path, arguments: argparse.Namespace, **changes: Any) -> str:
    """LoRA as `adapt` sets it. Rows differ in how full they are, so the steps follow from the tokens."""
    shards = [shard for shard in open_tokens(rows).manifest.shards if shard.split == "train"]
    tokens_in_row = sum(shard.tokens for shard in shards) / sum(shard.rows for shard in shards)
    flags = {
        "data": rows,
        "steps": max(round(tokens / (BATCH_SIZE * tokens_in_row)), 1),
        "global_batch_size": BATCH_SIZE,
        "micro_batch_size": BATCH_SIZE,
        "lora_rank": 16,
        "lr": 1e-3,
        "warmup_steps": 5,
        "beta2": 0.95,
        "precision": arguments.precision,
        "eval_split": "none",
        "save_every": 50,
        "tensorboard": False,
    }
    return datakit.trainers.train("ddp", model=model, out=out, **flags | changes)


def make_stand_in(code: Path, folder: Path, arguments: argparse.Namespace) -> str:
    """Teach the model Qwen's prefix-first format, until it can stand in for one that was pretrained on infilling.

    It must end nine in ten answers by itself. It learns that long before it learns to infill, so it must also complete
    as many lines as the original model does from left to right, with token healing.

    Editor examples teach it where to stop, and what snippets look like. Short examples with random spans teach it to
    go on from inside a token, as a model that was pretrained on infilling can.
    """
    final = folder / "run/final"
    finished = folder / "scores.json"
    if finished.exists():
        return str(final)
    shared = {"tokenizer": arguments.model, "format": "qwen", "valid_fraction": 0.05, "workers": 1}
    short = min(_SHORT_EXAMPLE, arguments.seq_len)
    parts = {
        "long": (0.25, {"preset": "editor", "seq_len": arguments.seq_len}),
        "short": (0.45, {"preset": "editor", "seq_len": short}),
        "cuts": (0.3, {"spans": "char", "spm_rate": 0, "train_on": "middle", "seq_len": short}),
    }
    for name, (_, flags) in parts.items():
        datakit.infill(code, out=folder / name, **flags, **shared)
        datakit.pack(folder / name, seq_len=arguments.seq_len, out=folder / f"{name}-rows", workers=1)
    mix = [f"{folder / name}-rows={share}" for name, (share, _) in parts.items()]

    for number in range(1, _STAND_IN_ROUNDS + 1):
        note = folder / f"round-{number}.json"
        if not note.exists():
            tokens = number * arguments.stand_in_tokens
            train(
                folder / "cuts-rows",
                arguments.model,
                tokens,
                folder / "run",
                arguments,
                data=mix,
                sentinel_lr_factor=10,
            )
            flags = scoring_flags(arguments) | {"samples": min(arguments.samples, 200), "valid_fraction": 0.05}
            scores, _ = evaluate(final, code, against=arguments.model, **flags)
            assert scores.against is not None
            original = {"exact_match_of_original": scores.against.base.tasks["cursor"].exact_match}
            save(note, msgspec.structs.asdict(scores.tasks["cursor"]) | original)
        cursor = msgspec.json.decode(note.read_bytes())
        if cursor["stopped"] >= _STOPS_BY_ITSELF and cursor["exact_match"] >= cursor["exact_match_of_original"]:
            break
    else:
        sys.exit(f"The stand-in is too weak: {cursor}. To use it anyway, give --base {final} and another WORK_DIR.")
    save(finished, cursor | {"tokens": number * arguments.stand_in_tokens})
    return str(final)


def scoring_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    return {
        "tasks": "cursor",
        "samples": arguments.samples,
        "seq_len": arguments.seq_len,
        "max_new_tokens": min(arguments.seq_len // 4, 32),
        "precision": arguments.precision,
    }


def train_arm(arm: Arm, base: str, cleaned: Path, seed: int, folder: Path, arguments: argparse.Namespace) -> str:
    """Every arm reads --tokens tokens, whether they carry a loss or not."""
    shared = {"tokenizer": base, "seq_len": arguments.seq_len, "split": "train", "filters": "none", "workers": 1}
    shared |= {"pack": True, "seed": seed}
    tokens = arguments.tokens
    if arm.plain_text_first:
        tokens /= 2
        datakit.infill(cleaned, rate=0, out=folder / "plain", **shared)
        base = train(folder / "plain", base, tokens, folder / "plain-run", arguments, seed=seed)
    for loss in ("middle", "file") if arm.loss == "weighted" else (arm.loss,):
        datakit.infill(cleaned, preset="editor", train_on=loss, context=arm.context, out=folder / loss, **shared)
    if arm.loss == "weighted":
        _write_weighted(folder / "middle", folder / "file", folder / "weighted", seed)
    return train(folder / arm.loss, base, tokens, folder / "run", arguments, seed=seed)


def _write_weighted(middle: Path, file: Path, out: Path, seed: int) -> None:
    """Shards hold no weights. So each of the file's other tokens keeps its label with the chance CONTEXT_WEIGHT."""
    rng = np.random.default_rng(seed)
    of_middles = open_tokens(middle)
    of_files = open_tokens(file)
    shutil.copytree(middle, out, dirs_exist_ok=True)
    shards = []
    for few, many in zip(of_middles.manifest.shards, of_files.manifest.shards, strict=True):
        batches = []
        pairs = zip(read_shard(of_middles.path(few.file), few), read_shard(of_files.path(many.file), many), strict=True)
        for batch, other in pairs:
            assert batch["input_ids"] == other["input_ids"]
            column = batch["labels"]
            labels = column.values.to_numpy().copy()
            drawn = (labels == IGNORED) & (rng.random(len(labels)) < CONTEXT_WEIGHT)
            labels[drawn] = other["labels"].values.to_numpy()[drawn]
            mixed = type(column).from_arrays(column.offsets, pa.array(labels), type=column.type)
            batches.append(
                batch.set_column(batch.schema.get_field_index("labels"), batch.schema.field("labels"), mixed)
            )
        shards.append(write_shard(str(out), few.file, few.split, batches[0].schema, batches))
    write_manifest(str(out), msgspec.structs.replace(of_middles.manifest, shards=shards))


def save(path: Path, value: Any) -> None:
    """As JSON, and whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".tmp")
    unfinished.write_bytes(msgspec.json.encode(value))
    unfinished.rename(path)
