"""The settings of `datakit adapt`. Each stage gets adapt's defaults, then its table of --config, then the flags."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from datakit import storage
from datakit.commands.settings import CleanCommand
from datakit.errors import UsageError, suggest
from datakit.evaluation.settings import EvalCommand
from datakit.examples.settings import InfillCommand, with_implied
from datakit.settings import build, fields, flag, option, read_toml, resolve
from datakit.trainers import ddp
from datakit.trainers.settings import seconds

Flags = dict[str, Any]

STAGES: dict[str, type] = {"clean": CleanCommand, "infill": InfillCommand, "train": ddp.Settings, "eval": EvalCommand}

# The flags that join the stages, or that would make the report say something else than it claims.
_SPLITTING = {"split", "valid_fraction", "valid_by"}
_RESERVED = {
    "clean": {"out", "overwrite", "chat"},
    "infill": {"out", "overwrite", "chat", "tokenizer", "pack", *_SPLITTING},
    "train": {"out", "data", "model", "split", "max_time", "from_scratch", "from_checkpoint"},
    "eval": {"chat", "against", "benchmark", "tokenizer", *_SPLITTING},
}

# The share does not follow the repository's size, or files would change sides as it grows. A fifth of 40 files is
# enough for an interval nine times in ten, and in a huge repository the time ends the training before the data does.
_HELD_OUT = 0.2
_DEFAULTS: dict[str, Flags] = {
    "clean": {"filters": "strict", "redact": True, "split": "train", "valid_fraction": _HELD_OUT, "valid_by": "path"},
    "infill": {"preset": "editor", "pack": True, "filters": "none"},
    "train": {"time_budget": "1h", "epochs": 3, "lora_rank": 16, "warmup_steps": 5, "beta2": 0.95},
    "eval": {"tasks": "cursor", "samples": 500, "filters": "none", "token_healing": False},
}
_LEAST_SCORING_SECONDS = 60
_MOST_SCORING_SECONDS = 15 * 60


@dataclass(frozen=True)
class AdaptSettings:
    model: str = option("", "The base model: a hub name or a folder, such as Qwen/Qwen2.5-Coder-1.5B.")
    out: str = option("", "The folder for the data, the model and the report.")
    lang: tuple[str, ...] = option(
        (), "Keep these languages (java, markdown) or extensions (.proto). Default: all programming languages."
    )
    exclude: tuple[str, ...] = option((), "Leave out the paths that match this line of a .gitignore: vendor/.")
    keep_secrets: bool = option(False, "Leave credentials in the training data, the predictions and the report.")
    seq_len: int | None = option(
        None, "The tokens in a row. Default: 2048 on a GPU and 128 on a CPU.", low=32, high=1 << 24
    )
    max_time: str | None = option(None, "Train for at most this long, as in 90m or 1h30m. Default: 1h.")
    valid_fraction: float | None = option(
        None, "The share of the files that is held out for scoring, by their paths. Default: 0.2.", low=0, high=1
    )
    overwrite: bool = option(False, "Replace the model in --out, once the new run is sure to start.")

    def __post_init__(self) -> None:
        missing = [flag(name) for name in ("model", "out") if not getattr(self, name)]
        if missing:
            raise UsageError(f"Give {' and '.join(missing)}, as flags or in the --config file.")
        if "://" in self.out:
            raise UsageError(f"--out cannot be a URL ({self.out}). Name a folder on this machine.")
        if self.max_time is not None and seconds(self.max_time) == 0:
            raise UsageError("--max-time must be above 0.")


@dataclass(frozen=True)
class StageFlags:
    """Each stage's flags, but for those that follow from the device, the model or the data."""

    model: str
    out: str
    overwrite: bool
    clean: Flags
    infill: Flags
    train: Flags
    eval: Flags

    def data_settings(self) -> Flags:
        """All that shapes the data, under the names that a message gives."""
        values: Flags = {"--model": self.model}
        for stage, flags in (("clean", self.clean), ("infill", self.infill)):
            known = fields([STAGES[stage]])
            values |= {f"{name} of {stage}": flags[name] for name in flags if known[name].metadata["recorded"]}
        return values


def read_flags(keywords: Mapping[str, Any]) -> StageFlags:
    """Checks every stage's flags, so that a mistake in the last one does not show only after the training."""
    given = dict(keywords)
    config = given.pop("config", None)
    own, tables = _read_config(os.fspath(config)) if config else ({}, {})
    settings = build(AdaptSettings, own | resolve([AdaptSettings], given))
    secrets = {"keep_secrets": settings.keep_secrets or None}
    selection = {"lang": settings.lang or None, "exclude": settings.exclude or None}
    flags: dict[str, Flags] = {
        "clean": {"valid_fraction": settings.valid_fraction, **selection, **secrets},
        "infill": {"seq_len": settings.seq_len, **secrets},
        "train": {"time_budget": settings.max_time},
        "eval": secrets,
    }
    stages = {
        stage: resolve([cls], _DEFAULTS[stage]) | tables.get(stage, {}) | resolve([cls], flags[stage])
        for stage, cls in STAGES.items()
    }
    if not 0 < stages["clean"]["valid_fraction"] < 1:
        raise UsageError("--valid-fraction must be between 0 and 1: some files are for training, and some for scoring.")
    half = seconds(stages["train"]["time_budget"], "time_budget in [train]") / 2
    stages["eval"].setdefault("max_time", duration(min(max(half, _LEAST_SCORING_SECONDS), _MOST_SCORING_SECONDS)))
    seconds(stages["eval"]["max_time"], "max_time in [eval]")
    build(CleanCommand, stages["clean"])
    build(InfillCommand, with_implied(stages["infill"]))
    build(EvalCommand, stages["eval"])
    model = os.path.expanduser(settings.model)
    if os.path.exists(model):
        model = os.path.abspath(model)
    return StageFlags(model, storage.normalize(settings.out), settings.overwrite, **stages)


def duration(total_seconds: float) -> str:
    """Such as "1h30m", as --max-time takes it."""
    minutes, rest = divmod(round(total_seconds), 60)
    hours, minutes = divmod(minutes, 60)
    parts = [f"{number}{unit}" for number, unit in ((hours, "h"), (minutes, "m"), (rest, "s")) if number]
    return "".join(parts) or f"{total_seconds:.1g}s"


def _read_config(path: str) -> tuple[Flags, dict[str, Flags]]:
    """The keys at the top, which are adapt's own, and the table of each stage."""
    content = read_toml(path)
    own = {key: value for key, value in content.items() if not isinstance(value, dict)}
    tables = {}
    for stage in sorted(content.keys() - own.keys()):
        if stage not in STAGES:
            raise UsageError(f"{path}: there is no stage [{stage}]. {suggest(stage, STAGES)}")
        for key in content[stage]:
            if key.replace("-", "_") in _RESERVED[stage] | {"config"}:
                raise UsageError(f'{path}: adapt decides "{key}" in [{stage}]. Leave it out.')
        tables[stage] = _checked([STAGES[stage]], content[stage], f"{path}, in [{stage}]")
    for key in own:
        name = key.replace("-", "_")
        homes = [f"[{stage}]" for stage, cls in STAGES.items() if name in fields([cls])]
        if homes and name not in fields([AdaptSettings]):
            raise UsageError(f'{path}: "{key}" is a flag of a stage. Put it under {" or ".join(homes)}.')
    return _checked([AdaptSettings], own, path), tables


def _checked(classes: list[type], values: Flags, where: str) -> Flags:
    try:
        return resolve(classes, values)
    except UsageError as error:
        raise UsageError(f"{where}: {error}") from None
