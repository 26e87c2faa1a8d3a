"""The flags that every trainer takes, where their values come from, and the schedule that they describe."""

import dataclasses
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeVar

from datakit import storage
from datakit.errors import DatakitError, UsageError, suggest
from datakit.settings import build, fields, flag, option, resolve
from datakit.trainers import checkpoint

RECIPES = Path(__file__).parent / "recipes"
Precision = Literal["fp32", "bf16", "fp16"]

_SECONDS_IN = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_NUMBER_AND_UNIT = r"(\d+(?:\.\d+)?)\s*([dhms])\s*"


@dataclass(frozen=True)
class TrainSettings:
    """A `recorded` setting must stay the same when a run resumes. The data is compared by its fingerprint."""

    data: tuple[str, ...] = option((), "Folder of shards. Give several as DIR=WEIGHT to mix them.", recorded=False)
    model: str = option("", "Hub name, model folder, checkpoint, config file, or the name of a shipped config.")
    out: str = option("", "Folder for checkpoints, metrics and the final model.", recorded=False)
    from_scratch: bool = option(False, "Take only the model's config, and start from random weights.")
    model_config: tuple[str, ...] = option((), "Changes to the model's config, as KEY=VALUE.")
    from_checkpoint: str | None = option(None, "Start a new stage with this checkpoint's weights and optimizer.")

    steps: int | None = option(None, "Optimizer steps in all. Overrides --epochs.", low=1, recorded=False)
    epochs: float = option(1.0, "Passes over the data, if --steps is not given.", low=0, recorded=False)
    max_time: str | None = option(None, "Save and stop after this long, as in 7h, 90m or 1h30m.", recorded=False)
    time_budget: str | None = option(
        None, "Train for at most this long over all launches, and end the schedule by then.", recorded=False
    )
    global_batch_size: int = option(32, "Rows in a step, over all ranks.", low=1)
    micro_batch_size: int = option(1, "Rows that a rank holds at once.", low=1, recorded=False)
    seed: int = option(0, "Seeds the order of the rows, new weights and dropout.", low=0, high=2**32 - 1)

    lr: float = option(5e-5, "Peak learning rate.", low=0)
    final_lr: float = option(0.0, "Learning rate at the last step of a linear or cosine schedule.", low=0)
    warmup_steps: int = option(0, "Steps over which the learning rate climbs to its peak.", low=0)
    schedule: Literal["constant", "linear", "cosine"] = option("cosine", "The learning rate after the warm-up.")
    weight_decay: float = option(0.0, "AdamW's weight decay. Biases and norms do not decay.", low=0)
    beta1: float = option(0.9, "AdamW's first beta.", low=0, high=0.999999)
    beta2: float = option(0.999, "AdamW's second beta.", low=0, high=0.999999)
    eps: float = option(1e-8, "AdamW's epsilon.", low=0)
    max_grad_norm: float = option(1.0, "Clip the gradient to this norm. 0 does not clip.", low=0)
    precision: Literal["fp32", "bf16", "fp16"] | None = option(
        None, "Number type of the forward and backward passes. Default: bf16, fp16 on a GPU without it, fp32 on a CPU."
    )
    activation_checkpointing: bool = option(False, "Recompute activations to save memory.", recorded=False)

    split: str = option("train", "Split to train on.", recorded=False)
    eval_data: str | None = option(None, "Folder to validate on, if not --data.", recorded=False)
    eval_split: str | None = option(
        None, "Split to validate on, or none. Default: the first of validation, valid, val, dev, test.", recorded=False
    )
    eval_every: int | None = option(None, "Steps between validations. Default: an epoch.", low=1, recorded=False)
    eval_rows: int | None = option(None, "Validate on at most this many rows of each folder.", low=1, recorded=False)
    eval_batch_size: int | None = option(
        None, "Rows that a rank validates at once. Default: --micro-batch-size.", low=1, recorded=False
    )
    cache_dir: str | None = option(None, "Has no effect: rows at a URL are fetched as needed.", recorded=False)
    cache_gb: float = option(100.0, "Has no effect either.", low=0, recorded=False)

    save_every: int = option(1000, "Steps between checkpoints. 0 saves only on stopping.", low=0, recorded=False)
    keep_last: int = option(2, "Checkpoints to keep. 0 keeps all.", low=0, recorded=False)
    allow_changes: bool = option(False, "Resume with another learning rate or optimizer setting.", recorded=False)
    tensorboard: bool = option(True, "Write event files to OUT/tensorboard.", recorded=False)
    wandb: str | None = option(None, "Report to this Weights & Biases project.", recorded=False)
    push_to_hub: str | None = option(None, "Upload OUT/final to this hub repository (OWNER/NAME).", recorded=False)
    hub_public: bool = option(False, "Allow that repository to be public.", recorded=False)

    def __post_init__(self) -> None:
        missing = [flag(name) for name in ("data", "model", "out") if not getattr(self, name)]
        if missing:
            raise UsageError(f"Give {' and '.join(missing)}, as flags or in the --config file.")
        if "://" in self.out:
            raise UsageError(f"--out cannot be a URL ({self.out}). Name a folder that all ranks see.")
        if self.steps is None and self.epochs == 0:
            raise UsageError("--epochs must be above 0.")
        if self.final_lr > self.lr and self.schedule != "constant":
            raise UsageError(f"--final-lr {self.final_lr} is above --lr {self.lr}. Lower it.")
        if self.max_time is not None:
            seconds(self.max_time)
        if self.time_budget is not None and seconds(self.time_budget, "--time-budget") == 0:
            raise UsageError("--time-budget must be above 0.")


@dataclass(frozen=True)
class TorchSettings(TrainSettings):
    attention: str | None = option(
        None,
        "One of transformers' kernels, such as sdpa, eager or flash_attention_2. Default: each example alone.",
        recorded=False,
    )
    compile: bool = option(False, "Compile each layer with torch.compile.", recorded=False)


S = TypeVar("S", bound=TrainSettings)


class OutOfMemory(DatakitError):
    """`phase` is "build", "train" or "eval". `advice` names the trainer's own flags that save memory."""

    def __init__(self, cause: str, phase: str, settings: TrainSettings, advice: str) -> None:
        self.phase = phase
        ways = []
        if phase == "eval" and (settings.eval_batch_size or settings.micro_batch_size) > 1:
            ways.append("a lower --eval-batch-size")
        if phase == "train" and settings.micro_batch_size > 1:
            ways.append("a lower --micro-batch-size")
        if phase == "train" and not settings.activation_checkpointing:
            ways.append("--activation-checkpointing")
        if settings.precision == "fp32":
            ways.append("--precision bf16")
        ways.append(advice)
        ways.append("a smaller model" if phase == "build" else "data with a lower --seq-len")
        super().__init__(f"Out of memory ({cause}). These take less: {', '.join(ways)}.")


def main(cls: type[S], train: Callable[[S], object], help: str | None) -> NoReturn:
    """Parse the command line, train, and exit."""
    from datakit.flags import run_trainer

    run_trainer(cls, lambda **keywords: train(from_keywords(cls, keywords)), help)


def from_keywords(cls: type[S], keywords: Mapping[str, Any]) -> S:
    """The flags override the --config file, which overrides what a new stage inherits from its checkpoint."""
    given = {name: value for name, value in keywords.items() if value is not None}
    if given.get("config"):
        given["config"] = _recipe_path(os.fspath(given["config"]))
    values = resolve([cls], given)
    if "epochs" in given and "steps" not in given:  # The flag overrides a recipe's steps too.
        values.pop("steps", None)
    if values.get("from_checkpoint"):
        # Once the new stage has a checkpoint of its own, the one that it started from may be gone.
        own = checkpoint.latest(storage.normalize(values["out"])) if values.get("out") else None
        saved = checkpoint.read_state(own or checkpoint.find(values["from_checkpoint"])).settings
        values = {name: saved[name] for name in inherited_names(cls) if name in saved} | values
    return build(cls, values)


def inherited_names(cls: type[TrainSettings]) -> list[str]:
    """The settings that a new stage takes from its checkpoint, and may not change."""
    shared = fields([TrainSettings])
    own = [name for name, field in fields([cls]).items() if name not in shared and field.metadata["recorded"]]
    return ["model", "from_scratch", "precision", *own]


def _recipe_path(name: str) -> str:
    if os.path.isfile(name) or os.sep in name:
        return name
    shipped = {path.stem: path for path in RECIPES.glob("*.toml")}
    stem = name.removesuffix(".toml")
    if stem not in shipped:
        raise UsageError(f"--config {name}: no such file or shipped recipe. {suggest(stem, shipped)}")
    return str(shipped[stem])


def with_precision(settings: S, default: Precision) -> S:
    """Without --precision, a resumed run keeps its own, and a new one gets the device's `default`."""
    if settings.precision:
        return settings
    resumed = checkpoint.latest(storage.normalize(settings.out))
    precision = checkpoint.read_state(resumed).settings["precision"] if resumed else default
    return dataclasses.replace(settings, precision=precision)


def seconds(duration: str, label: str = "--max-time") -> float:
    text = duration.strip().lower()
    if not re.fullmatch(f"(?:{_NUMBER_AND_UNIT})+", text):
        raise UsageError(f'{label} cannot be "{duration}". Write it as 7h, 90m, 1h30m or 45s.')
    return sum(float(number) * _SECONDS_IN[unit] for number, unit in re.findall(_NUMBER_AND_UNIT, text))


def total_steps(settings: TrainSettings, rows: int) -> int:
    """Epochs round up: their last batch is filled from the next epoch, so that no row is left out."""
    return settings.steps or math.ceil(Fraction(str(settings.epochs)) * rows / settings.global_batch_size)


def learning_rate(settings: TrainSettings, step: int, steps: int, budget_used: float = 0.0) -> float:
    """That of `step`, counted from 1: --lr at the last warm-up step, and --final-lr at the last step.

    `budget_used` is the share of --time-budget that is gone. The result is never above the schedule's at that share.
    """
    peak_step = max(settings.warmup_steps, 1)
    if step <= peak_step:
        by_steps = settings.lr * step / peak_step
    else:
        by_steps = _decayed(settings, (step - peak_step) / (steps - peak_step))
    return min(by_steps, _decayed(settings, budget_used)) if budget_used else by_steps


def _decayed(settings: TrainSettings, done: float) -> float:
    if settings.schedule == "constant":
        return settings.lr
    cosine = (1 + math.cos(math.pi * done)) / 2
    left = cosine if settings.schedule == "cosine" else 1 - done
    return settings.final_lr + (settings.lr - settings.final_lr) * left
