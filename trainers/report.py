"""What a run reports to the terminal, OUT/train.log, OUT/metrics.jsonl, TensorBoard and Weights & Biases."""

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
import numpy as np
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from datakit.errors import DatakitError, printable, require
from datakit.loading.rows import Batch
from datakit.trainers.model import decoder_layers
from datakit.trainers.run_folder import LOG, METRICS, TENSORBOARD
from datakit.trainers.settings import TrainSettings

Metrics = dict[str, float]  # A line of metrics.jsonl. docs/training.md describes each key.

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
        if record.levelno >= logging.ERROR:  # The command prints its error itself.
            return
        if _console.is_terminal and hasattr(record, "progress"):  # The progress bar shows it.
            return
        prefix = "warning: " if record.levelno == logging.WARNING else ""
        _console.out(prefix + printable(record.getMessage()), highlight=False)


def log_to_terminal(stack: contextlib.ExitStack, is_first_rank: bool) -> None:
    """Until `stack` closes, show the trainers' log on rank 0, and silence it on the other ranks."""
    handler = _Terminal() if is_first_rank else logging.NullHandler()
    log.setLevel(logging.INFO)
    log.propagate = False  # Or the caller's own handler would print each line again.
    log.addHandler(handler)
    stack.callback(log.removeHandler, handler)


class Reporter:
    """For rank 0. Whatever an earlier attempt reported after step `done` is withdrawn."""

    def __init__(self, stack: contextlib.ExitStack, settings: TrainSettings, out: str, run_id: str, done: int) -> None:
        _log_to_file(stack, os.path.join(out, LOG))
        self._path = os.path.join(out, METRICS)
        self._file = stack.enter_context(open(self._path, "ab", buffering=0))  # noqa: SIM115
        self._file.truncate(sum(len(line) for line in self._lines_up_to(done)))
        self._board = None
        self._wandb = None
        if settings.tensorboard:
            from tensorboardX import SummaryWriter

            first_step = done + 1 if done else 0
            self._board = stack.enter_context(SummaryWriter(os.path.join(out, TENSORBOARD), purge_step=first_step))
        if settings.wandb:
            self._wandb = _start_wandb(settings, out, run_id)
            stack.callback(self._wandb.finish)
        columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}")
        self._bar = Progress(*columns, console=_console, disable=not _console.is_terminal, refresh_per_second=2)
        self._task = self._bar.add_task("", total=None, completed=done)
        if _console.is_terminal:
            stack.enter_context(self._bar)
        self._next_line_at = 0.0

    def record(self, metrics: Metrics, expected_steps: int) -> None:
        self._file.write(msgspec.json.encode(metrics) + b"\n")  # A number that is not finite becomes null.
        step = int(metrics["step"])
        self.plot(step, {name: value for name, value in metrics.items() if not name.startswith("initial_")})
        text = "loss {loss:.4f}  lr {lr:.2e}  norm {grad_norm:.2f}  {tokens_per_second:,.0f} tokens/s".format(**metrics)
        if "mfu" in metrics:
            text += f"  MFU {metrics['mfu']:.1%}"
        self._bar.update(self._task, total=expected_steps, completed=step, description=text)
        if time.monotonic() >= self._next_line_at or step == expected_steps:
            self._next_line_at = time.monotonic() + _SECONDS_BETWEEN_LINES
            log.info(f"step {step}/{expected_steps}  {text}", extra={"progress": True})
        log_validation(step, metrics)

    def plot(self, step: int, metrics: Metrics) -> None:
        finite = {name: value for name, value in metrics.items() if name != "step" and math.isfinite(value)}
        if self._wandb:
            self._wandb.log({"step": step, **finite})
        if self._board:
            for name, value in finite.items():
                self._board.add_scalar(name, value, step)

    def sync(self) -> None:
        """Before a checkpoint, so that the metrics never end earlier than it does."""
        os.fsync(self._file.fileno())
        if self._board:
            self._board.flush()

    def tokens_up_to(self, step: int) -> int:
        return sum(json.loads(line)["tokens"] for line in self._lines_up_to(step))

    def _lines_up_to(self, step: int) -> Iterator[bytes]:
        with open(self._path, "rb") as file, contextlib.suppress(ValueError, KeyError, TypeError):
            for line in file:
                if not line.endswith(b"\n") or json.loads(line)["step"] > step:  # A kill may cut a line.
                    break
                yield line


def log_validation(step: int, metrics: Metrics) -> None:
    for name, loss in metrics.items():
        if name == "eval_loss":
            log.info(f"step {step}: validation loss {loss:.4f}, perplexity {metrics['perplexity']:.2f}")
        elif name.startswith("eval_loss/"):
            log.info(f"  {loss:.4f} on {name.removeprefix('eval_loss/')}")


def _log_to_file(stack: contextlib.ExitStack, path: str) -> None:
    file = _LogFile(path, encoding="utf-8", errors="backslashreplace")
    file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    for handler in log.handlers:
        if isinstance(handler, _Terminal):
            for record in handler.early or []:
                file.handle(record)
            handler.early = None
    log.addHandler(file)
    stack.callback(file.close)
    stack.callback(log.removeHandler, file)


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """On a full disk the run ends with a message of its own, so logging need not print a traceback."""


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


class FlopCounter:
    """The arithmetic of a training step, for its model FLOPs utilisation (MFU). The model may be on the meta device.

    A token costs 6 operations for each weight that it passes, or 4 if the weights are frozen. It also costs 12 for
    each token that it attends to, times the layers, times the width of the attention heads together.
    """

    def __init__(self, model: Any, is_frozen: bool) -> None:
        config = model.config.get_text_config()
        if getattr(config, "is_heterogeneous", False):  # Its layers differ. The first stands for all.
            config = config.per_layer_config[0]
        layers = decoder_layers(model)
        weights = model.get_output_embeddings().weight.numel()
        for layer in layers:
            for name, weight in layer.named_parameters():
                if weight.ndim == 3 and "expert" in name:  # A token passes only some of the experts.
                    weights += weight[0].numel() * getattr(config, "num_experts_per_tok", 1)
                else:
                    weights += weight.numel()
        heads = getattr(config, "num_attention_heads", None) or 0
        head_size = getattr(config, "head_dim", None) or config.hidden_size // max(heads, 1)
        self._per_token = (4 if is_frozen else 6) * weights
        self._per_pair = 12 * len(layers) * heads * head_size

    def count(self, batch: Batch) -> float:
        positions = batch["position_ids"][batch["segment_ids"] > 0]
        return self._per_token * len(positions) + self._per_pair * float(np.sum(positions + 1.0))
