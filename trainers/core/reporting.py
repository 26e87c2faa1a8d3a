"""What a run tells: the terminal, OUT/train.log, OUT/metrics.jsonl, TensorBoard and Weights & Biases."""

import contextlib
import dataclasses
import json
import logging
import math
import os
import time
from collections.abc import Iterator
from typing import Any

import msgspec
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from datakit import storage
from datakit.errors import DatakitError, printable, require
from datakit.trainers.core.metrics import StepMetrics, Validation
from datakit.trainers.core.settings import TrainSettings

log = logging.getLogger("datakit.trainers")
_console = Console(stderr=True)
_SECONDS_BETWEEN_LINES = 10


class _Terminal(logging.Handler):
    """Keeps what it shows until the log file is open, since a run that is refused must write nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.early: list[logging.LogRecord] | None = []

    def emit(self, record: logging.LogRecord) -> None:
        if self.early is not None:
            self.early.append(record)
        if _console.is_terminal and hasattr(record, "progress"):  # The progress bar shows it.
            return
        prefix = "warning: " if record.levelno == logging.WARNING else ""
        _console.out(prefix + printable(record.getMessage()), highlight=False)


@contextlib.contextmanager
def terminal_log(first_rank: bool) -> Iterator[None]:
    """Shows `log` on the first rank, and silences it on the others."""
    handler = _Terminal() if first_rank else logging.NullHandler()
    handler.addFilter(lambda record: record.levelno < logging.ERROR)  # The command prints its error itself.
    log.setLevel(logging.INFO)
    log.propagate = False
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)


class Reporter:
    """For the first rank. Whatever an earlier attempt reported after step `done` is withdrawn."""

    def __init__(
        self, stack: contextlib.ExitStack, settings: TrainSettings, run_id: str, done: int, steps: int
    ) -> None:
        out = storage.normalize(settings.out)
        _log_to_file(stack, os.path.join(out, "train.log"))
        path = os.path.join(out, "metrics.jsonl")
        self._metrics = stack.enter_context(open(path, "ab", buffering=0))  # noqa: SIM115
        self._metrics.truncate(_bytes_up_to(path, done))
        first_step = done + 1 if done else 0
        self._board = None
        self._wandb = None
        if settings.tensorboard:
            from tensorboardX import SummaryWriter

            self._board = stack.enter_context(SummaryWriter(os.path.join(out, "tensorboard"), purge_step=first_step))
        if settings.wandb:
            self._wandb = stack.enter_context(_start_wandb(settings, out, run_id))
        columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}")
        self._bar = Progress(*columns, console=_console, disable=not _console.is_terminal, refresh_per_second=2)
        self._task = self._bar.add_task("", total=steps, completed=done)
        if _console.is_terminal:
            stack.enter_context(self._bar)
        self._steps = steps
        self._next_line_at = 0.0

    def expect(self, steps: int) -> None:
        """The total that progress is shown against."""
        self._steps = steps
        self._bar.update(self._task, total=steps)

    def record(self, metrics: StepMetrics) -> None:
        values = metrics.by_name()
        self._metrics.write(msgspec.json.encode(values) + b"\n")  # A number that is not finite becomes null.
        self._plot(metrics.step, {name: value for name, value in values.items() if not name.startswith("initial_")})
        self._show(metrics)

    def record_initial(self, validation: Validation) -> None:
        self._plot(0, validation.by_name())
        _log_validation(0, validation)

    def _plot(self, step: int, values: dict[str, float]) -> None:
        finite = {name: value for name, value in values.items() if name != "step" and math.isfinite(value)}
        if self._wandb:
            self._wandb.log({"step": step, **finite})
        if self._board:
            for name, value in finite.items():
                self._board.add_scalar(name, value, step)

    def _show(self, metrics: StepMetrics) -> None:
        text = (
            f"loss {metrics.loss:.4f}  lr {metrics.lr:.2e}  norm {metrics.grad_norm:.2f}  "
            f"{metrics.tokens_per_second:,.0f} tokens/s"
        )
        if metrics.mfu is not None:
            text += f"  MFU {metrics.mfu:.1%}"
        self._bar.update(self._task, completed=metrics.step, description=text)
        if time.monotonic() >= self._next_line_at or metrics.step == self._steps:
            self._next_line_at = time.monotonic() + _SECONDS_BETWEEN_LINES
            log.info(f"step {metrics.step}/{self._steps}  {text}", extra={"progress": True})
        if metrics.validation:
            _log_validation(metrics.step, metrics.validation)

    def sync(self) -> None:
        """Before a checkpoint, so that the metrics never end earlier than it does."""
        os.fsync(self._metrics.fileno())
        if self._board:
            self._board.flush()


def _log_validation(step: int, validation: Validation) -> None:
    log.info(f"step {step}: validation loss {validation.loss:.4f}, perplexity {validation.perplexity:.2f}")
    for source, loss in validation.loss_by_source.items():
        log.info(f"  {loss:.4f} on {source}")


def _log_to_file(stack: contextlib.ExitStack, path: str) -> None:
    file = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    for handler in log.handlers:
        if isinstance(handler, _Terminal):
            for record in handler.early or []:
                file.handle(record)
            handler.early = None
    log.addHandler(file)
    stack.callback(file.close)
    stack.callback(log.removeHandler, file)


def _bytes_up_to(path: str, step: int) -> int:
    """The size of the metrics' lines up to and including that of `step`."""
    size = 0
    with open(path, "rb") as file, contextlib.suppress(ValueError, KeyError, TypeError):  # A kill may cut a line.
        for line in file:
            if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                break
            size += len(line)
    return size


def _start_wandb(settings: TrainSettings, out: str, run_id: str) -> Any:
    wandb = require("wandb", "wandb")
    try:
        run = wandb.init(
            project=settings.wandb, id=run_id, resume="allow", dir=out, config=dataclasses.asdict(settings)
        )
    except wandb.Error as error:
        raise DatakitError(f"--wandb: {error} Run `wandb login`, or set WANDB_MODE=offline.") from None
    run.define_metric("*", step_metric="step")  # W&B's own step cannot go back, as a resumed run does.
    return run
