"""How long a run is, and its learning rate at each step."""

import math
from fractions import Fraction

from datakit.trainers.core.settings import TrainSettings


def total_steps(settings: TrainSettings, rows: int) -> int:
    """Epochs round up: their last batch is filled from the next epoch, so that no row is left out."""
    return settings.steps or math.ceil(Fraction(str(settings.epochs)) * rows / settings.global_batch_size)


def expected_steps(done: int, steps: int, budget_used: float) -> int:
    """Where the run will end, if its pace holds and --time-budget ends it sooner than its `steps` do."""
    if budget_used * steps <= done:
        return steps
    return max(math.ceil(done / budget_used), done)


def learning_rate(settings: TrainSettings, step: int, steps: int, budget_used: float = 0.0) -> float:
    """The rate of `step` (from 1): the peak at the last warm-up step, and the final rate at step `steps`.

    `budget_used` is the share of --time-budget that is gone. The rate is never above the schedule's at that share.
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
