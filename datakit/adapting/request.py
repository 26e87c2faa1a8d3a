"""What the user asked of each stage: adapt's defaults, under the tables of --config, under the flags."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from datakit import storage
from datakit.adapting.settings import AdaptSettings, ScoringTime
from datakit.commands.settings import CleanCommand
from datakit.errors import UsageError, check_path, suggest
from datakit.evaluation.settings import EvalCommand
from datakit.infilling.settings import with_implied
from datakit.kinds.settings import InfillCommand
from datakit.settings import build, fields, read_toml, resolve
from datakit.trainers.core.settings import seconds
from datakit.trainers.pytorch.settings import DdpSettings

Flags = dict[str, Any]

_TABLES: dict[str, list[type]] = {
    "clean": [CleanCommand],
    "infill": [InfillCommand],
    "train": [DdpSettings],
    "eval": [EvalCommand, ScoringTime],
}
# The flags that join the stages, or that would make the report say something else than it claims.
_RESERVED = {
    "clean": {"out", "overwrite", "chat"},
    "infill": {"out", "overwrite", "chat", "tokenizer", "pack", "split", "valid_fraction", "valid_by"},
    "train": {"out", "data", "model", "split", "max_time", "from_scratch", "from_checkpoint"},
    "eval": {"chat", "against", "benchmark", "tokenizer", "split", "valid_fraction", "valid_by"},
}

# The share does not follow the repository's size, or files would change sides as it grows. A fifth gives 40 files
# enough for an interval nine times in ten, and in a huge repository the time ends the training before the data does.
_HELD_OUT = 0.2
_DEFAULTS: dict[str, Flags] = {
    "clean": {"filters": "strict", "redact": True, "split": "train", "valid_fraction": _HELD_OUT, "valid_by": "path"},
    "infill": {"preset": "editor", "pack": True, "filters": "none"},
    "train": {"time_budget": "1h", "epochs": 3, "lora_rank": 16, "warmup_steps": 5, "beta2": 0.95},
    "eval": {"tasks": "cursor", "samples": 500, "filters": "none"},
}
_LEAST_SCORING_SECONDS = 60
_MOST_SCORING_SECONDS = 15 * 60


@dataclass(frozen=True)
class Request:
    """Each stage's flags, but for those that follow from the device, the model or the data."""

    model: str
    out: str
    overwrite: bool
    clean: Flags
    infill: Flags
    train: Flags
    eval: Flags
    scoring_seconds: float

    @property
    def training_seconds(self) -> float:
        return seconds(self.train["time_budget"], "time_budget")

    def data_settings(self) -> Flags:
        """All that shapes the data, under the names that a message gives."""
        values: Flags = {"--model": self.model}
        for stage, flags in (("clean", self.clean), ("infill", self.infill)):
            known = fields(_TABLES[stage])
            values |= {f"{name} of {stage}": flags[name] for name in flags if known[name].metadata["recorded"]}
        return values


def read_request(keywords: Mapping[str, Any]) -> Request:
    """Checks every stage's flags, so that a mistake in the last one does not show only after the training."""
    given = dict(keywords)
    config = given.pop("config", None)
    own, tables = _read_config(check_path("--config", config)) if config else ({}, {})
    settings = build(AdaptSettings, own | resolve([AdaptSettings], given))
    flags: dict[str, Flags] = {
        "clean": {"lang": settings.lang or None, "exclude": settings.exclude or None},
        "infill": {"seq_len": settings.seq_len},
        "train": {"time_budget": settings.max_time},
        "eval": {},
    }
    flags["clean"]["valid_fraction"] = settings.valid_fraction
    stages = {
        stage: resolve(classes, _DEFAULTS[stage]) | tables.get(stage, {}) | resolve(classes, flags[stage])
        for stage, classes in _TABLES.items()
    }
    if not 0 < stages["clean"]["valid_fraction"] < 1:
        raise UsageError("--valid-fraction must be between 0 and 1: some files are for training, and some for scoring.")
    build(CleanCommand, stages["clean"])
    build(InfillCommand, with_implied(stages["infill"]))
    build(EvalCommand, stages["eval"])
    scoring_seconds = _scoring_seconds(stages["eval"].pop("max_time", None), stages["train"]["time_budget"])
    model = os.path.expanduser(settings.model)
    return Request(
        model=os.path.abspath(model) if os.path.exists(model) else model,
        out=storage.normalize(settings.out),
        overwrite=settings.overwrite,
        scoring_seconds=scoring_seconds,
        **stages,
    )


def _scoring_seconds(given: str | None, training: str) -> float:
    if given is not None:
        return seconds(given, "max_time in [eval]")
    half = seconds(training, "time_budget in [train]") / 2
    return min(max(half, _LEAST_SCORING_SECONDS), _MOST_SCORING_SECONDS)


def _read_config(path: str) -> tuple[Flags, dict[str, Flags]]:
    """The keys at the top, which are adapt's own, and the table of each stage."""
    content = read_toml(path)
    own = {key: value for key, value in content.items() if not isinstance(value, dict)}
    tables = {}
    for stage in sorted(content.keys() - own.keys()):
        if stage not in _TABLES:
            raise UsageError(f"{path}: there is no stage [{stage}]. {suggest(stage, _TABLES)}")
        for key in content[stage]:
            if key.replace("-", "_") in _RESERVED[stage] | {"config"}:
                raise UsageError(f'{path}: adapt decides "{key}" in [{stage}]. Leave it out.')
        tables[stage] = _checked(_TABLES[stage], content[stage], f"{path}, in [{stage}]")
    for key in own:
        name = key.replace("-", "_")
        homes = [f"[{stage}]" for stage, classes in _TABLES.items() if name in fields(classes)]
        if homes and name not in fields([AdaptSettings]):
            raise UsageError(f'{path}: "{key}" is a flag of a stage. Put it under {" or ".join(homes)}.')
    return _checked([AdaptSettings], own, path), tables


def _checked(classes: list[type], values: Flags, where: str) -> Flags:
    try:
        return resolve(classes, values)
    except UsageError as error:
        raise UsageError(f"{where}: {error}") from None
