"""Finding checkpoints, and their state.json: the settings of the run and how far it has come.

A checkpoint is the folder OUT/checkpoints/step-N. It also holds the model's config, the tokenizer, and the weights and
optimizer state, which weights.py reads and writes.
"""

import os
import re
from typing import Any

import msgspec

from datakit import storage
from datakit.errors import DatakitError, UsageError
from datakit.settings import flag

CHECKPOINTS = "checkpoints"
STATE = "state.json"

_NAME = re.compile(r"step-(\d{8,})")
# The settings that --allow-changes lets a resumed run change.
_CHANGEABLE = ("lr", "final_lr", "warmup_steps", "schedule", "weight_decay", "beta1", "beta2", "eps", "max_grad_norm")


class CheckpointState(msgspec.Struct):
    settings: dict[str, Any]  # The recorded ones by name, and "trainer".
    loader: dict[str, Any]  # From `Loader.state_dict`.
    base: str | None = None  # The pretrained model that the run loaded.
    seconds: float = 0.0  # Of training, over all launches.
    best_step: int | None = None  # With --keep-best, the step with the lowest validation loss so far.
    best_loss: float | None = None


def name_of(step: int) -> str:
    """Its path within the run's folder."""
    return f"{CHECKPOINTS}/step-{step:08d}"


def saved_steps(out: str) -> list[int]:
    folder = os.path.join(out, CHECKPOINTS)
    names = os.listdir(folder) if os.path.isdir(folder) else []
    steps = [int(match[1]) for match in map(_NAME.fullmatch, names) if match]
    # The folder of a checkpoint that was removed stays if the user has put a file in it.
    return sorted(step for step in steps if os.path.exists(os.path.join(out, name_of(step), STATE)))


def latest(out: str) -> str | None:
    steps = saved_steps(out)
    return os.path.join(out, name_of(steps[-1])) if steps else None


def is_checkpoint(path: str) -> bool:
    """Whether this folder is a datakit checkpoint."""
    try:
        read_state(path)
    except (DatakitError, OSError):
        return False
    return True


def find(name: str) -> str:
    """The checkpoint that --from-checkpoint names. A run's folder stands for its latest checkpoint."""
    path = storage.normalize(name)
    found = path if os.path.isfile(os.path.join(path, STATE)) else latest(path)
    if found is None:
        raise UsageError(
            f"--from-checkpoint {name}: no checkpoint is there. Name a run's OUT or OUT/checkpoints/step-N. "
            "To start from a model without its optimizer, give it as --model."
        )
    return found


def has_config(checkpoint: str) -> bool:
    """The earliest checkpoints have no config and no tokenizer."""
    return os.path.isfile(os.path.join(checkpoint, "config.json"))


def require_config(checkpoint: str) -> None:
    if not has_config(checkpoint):
        raise DatakitError(f"{checkpoint}: this early checkpoint has no config. Resume its run for a step to get one.")


def read_state(checkpoint: str) -> CheckpointState:
    path = os.path.join(checkpoint, STATE)
    try:
        state = msgspec.json.decode(storage.read_bytes(path), type=CheckpointState)
    except FileNotFoundError:
        raise DatakitError(f"{path}: missing on this machine. --out must be a folder that all ranks see.") from None
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise DatakitError(f"{path}: damaged. Remove its folder to resume from the checkpoint before.") from None
    state.settings.setdefault("from_checkpoint", None)  # The earliest checkpoints do not record it.
    return state


def check_resumable(out: str, state: CheckpointState, settings: dict[str, Any], allow_changes: bool) -> None:
    """Refuse other settings than those that were saved. One that a later release added is not compared."""
    for name, value in settings.items():
        saved = state.settings.get(name, value)
        if saved == value or (allow_changes and name in _CHANGEABLE):
            continue
        or_allow = "add --allow-changes, " if name in _CHANGEABLE else ""
        raise DatakitError(
            f"{out}: holds a run with {_label(name)} {saved}, not {value}. Use that to resume it, "
            f"{or_allow}or choose another --out."
        )


def check_next_stage(checkpoint: str, settings: dict[str, Any]) -> None:
    """Refuse settings under which the checkpoint's weights and optimizer cannot be used."""
    saved = read_state(checkpoint).settings
    for name, value in settings.items():
        if saved.get(name, value) != value:
            raise DatakitError(
                f"--from-checkpoint {checkpoint}: was written with {_label(name)} {saved[name]}, not {value}. "
                "Use that, or take its weights without the optimizer by naming it as --model."
            )


def _label(name: str) -> str:
    return "the trainer" if name == "trainer" else flag(name)
