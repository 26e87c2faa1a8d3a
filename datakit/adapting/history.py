"""How the training went, from the files that the trainer left."""

import msgspec

from datakit.adapting.folder import AdaptFolder
from datakit.loading.sources import epoch_rows
from datakit.shards.output import open_tokens
from datakit.sources.splits import TRAIN
from datakit.trainers.core import checkpoints

Point = tuple[int, float]  # A step and a loss.

_MOST_POINTS = 50  # Few enough to smooth the noise of small batches.


class History(msgspec.Struct):
    steps: int
    tokens: int
    epochs: float
    seconds: float
    out_of_time: bool
    lr: float
    loss: list[Point]  # Each is the mean since the one before.
    validation_loss: list[Point]


class _Step(msgspec.Struct):
    """A line of metrics.jsonl."""

    step: int
    loss: float
    tokens: int
    eval_loss: float | None = None
    initial_eval_loss: float | None = None


def read_history(folder: AdaptFolder, budget_seconds: float) -> History:
    with open(folder.metrics, "rb") as file:
        steps = [msgspec.json.decode(line, type=_Step) for line in file]
    state = checkpoints.read_state(checkpoints.find(folder.path))
    validations = [(0, steps[0].initial_eval_loss), *((step.step, step.eval_loss) for step in steps)]
    return History(
        steps=len(steps),
        tokens=sum(step.tokens for step in steps),
        epochs=len(steps) * state.settings["global_batch_size"] / epoch_rows(open_tokens(folder.data), TRAIN),
        seconds=state.seconds,
        out_of_time=state.seconds >= budget_seconds,
        lr=state.settings["lr"],
        loss=_means(steps),
        validation_loss=[(step, loss) for step, loss in validations if loss is not None],
    )


def _means(steps: list[_Step]) -> list[Point]:
    width = 1 + (len(steps) - 1) // _MOST_POINTS
    groups = [steps[start : start + width] for start in range(0, len(steps), width)]
    return [(group[-1].step, sum(step.loss for step in group) / len(group)) for group in groups]
