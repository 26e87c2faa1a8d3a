"""The arms of the quality benchmark: ways to fine-tune one base at equal computing. Each goes on where it stopped."""

import argparse
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

import datakit
import datakit.trainers
from datakit.shards.examples import IGNORED
from datakit.shards.files import read_shard, write_shard
from datakit.shards.output import open_tokens, write_manifest

SHORT_ROW = 128  # What `adapt` uses on a CPU.
LONG_ROW = 512  # A shorter row has no room for snippets.
TOKENS_IN_STEP = 512
CONTEXT_WEIGHT = 0.2


class Arm(NamedTuple):
    loss: str | None  # "middle" or "file", as --train-on takes them, or "weighted". None is the base, untrained.
    seq_len: int = SHORT_ROW
    context: str = "none"  # In training. In long rows every model is scored with snippets, as servers send them.
    plain_text_first: bool = False


# The arms of each row length are compared with the first of them, and with the best.
ARMS = {
    "base": Arm(None),
    "middle": Arm("middle"),
    "file": Arm("file"),
    "weighted": Arm("weighted"),
    "plain text, then middle": Arm("middle", plain_text_first=True),
    "long, base": Arm(None, LONG_ROW),
    "long, no snippets": Arm("middle", LONG_ROW),
    "long, snippets": Arm("middle", LONG_ROW, context="related"),
}


def make_examples(arm: Arm, base: str, cleaned: Path, seed: int, out: Path, **flags: Any) -> Path:
    shared = {"tokenizer": base, "seq_len": arm.seq_len, "split": "train", "filters": "none", "workers": 1}
    datakit.infill(cleaned, pack=True, seed=seed, out=out, **shared, **flags)
    return out


def train_arm(arm: Arm, base: str, cleaned: Path, seed: int, folder: Path, arguments: argparse.Namespace) -> str:
    """Every arm reads --arm-tokens tokens, whether they carry a loss or not."""

    def examples(loss: str) -> Path:
        flags = {"preset": "editor", "train_on": loss, "context": arm.context}
        return make_examples(arm, base, cleaned, seed, folder / loss, **flags)

    def train(rows: Path, model: str, out: Path) -> str:
        """LoRA as `adapt` sets it. Rows differ in how full they are, so the steps follow from the tokens."""
        shards = open_tokens(rows).manifest.shards
        tokens_in_row = sum(shard.tokens for shard in shards) / sum(shard.rows for shard in shards)
        tokens = arguments.arm_tokens / (2 if arm.plain_text_first else 1)
        batch_size = TOKENS_IN_STEP // arm.seq_len
        flags = {
            "steps": max(round(tokens / (batch_size * tokens_in_row)), 1),
            "global_batch_size": batch_size,
            "micro_batch_size": batch_size,
            "lora_rank": 16,
            "lr": 1e-3,
            "warmup_steps": 5,
            "beta2": 0.95,
            "precision": arguments.precision,
            "eval_split": "none",
            "save_every": 50,
            "tensorboard": False,
        }
        return datakit.trainers.train("ddp", model=model, data=rows, out=out, seed=seed, **flags)

    assert arm.loss
    model = base
    if arm.plain_text_first:
        model = train(make_examples(arm, base, cleaned, seed, folder / "plain", rate=0), base, folder / "plain-run")
    if arm.loss == "weighted":
        _write_weighted(examples("middle"), examples("file"), folder / "weighted", seed)
        return train(folder / "weighted", model, folder / "run")
    return train(examples(arm.loss), model, folder / "run")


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
