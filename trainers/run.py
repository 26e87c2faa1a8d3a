"""One run of a trainer: its checks, folder, data, schedule, signals and reports. The loop itself is in each script.

Every rank calls each method, in the same order. A script uses it so:

    with Run(...) as run:            # checks the settings, the data and the folder, and changes nothing
        ...build run.plan's model, and load run.checkpoint into it if there is one...
        run.start(evaluate)          # the first writes
        for step in run.steps():
            ...update...
            run.log(loss, grad_norm)
            ...run.validate and run.saving_checkpoint, when they are due...
        ...run.saving_model...
        return run.finish()
"""

import contextlib
import errno
import logging
import math
import os
import signal
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from datakit.errors import DatakitError, UsageError, require
from datakit.loading.rows import Batch
from datakit.settings import recorded
from datakit.trainers import checkpoint, export, weights
from datakit.trainers.card import STAGES_FILE, TrainingHistory
from datakit.trainers.data import TrainingData, trained_tokens
from datakit.trainers.model import is_out_of_memory, skeleton
from datakit.trainers.plan import plan_model, plan_next_stage
from datakit.trainers.ranks import Ranks, peak_flops
from datakit.trainers.report import FlopCounter, Metrics, Reporter, log_to_terminal, log_validation
from datakit.trainers.run_folder import ADAPTER, FINAL, INITIAL_MODEL, TENSORBOARD, RunFolder
from datakit.trainers.settings import OutOfMemory, TrainSettings, inherited_names, learning_rate, seconds, total_steps
from datakit.wording import first_line

log = logging.getLogger(__name__)

Evaluate = Callable[[Batch], float]  # The summed loss of this rank's rows, which may be all padding.

_LARGEST_EXPONENT = 700  # `math.exp` overflows a little above it.


class Step(NamedTuple):
    batch: Batch  # This rank's rows.
    learning_rate: float
    trained_tokens: int  # Of the global batch, and at least 1. The loss to minimise is the summed loss over this.
    seed: int  # For dropout. It follows from the step's number, so a checkpoint needs no generator state.


class Run:
    """`memory_advice` names the script's own flags that save memory."""

    def __init__(
        self, trainer: str, settings: TrainSettings, ranks: Ranks, memory_advice: str, keep_best: bool = False
    ) -> None:
        self.settings = settings
        self.ranks = ranks
        self.folder = RunFolder(settings.out)
        self.step = 0  # The last one that is done.
        self.checkpoint: str | None = None  # The run's own latest, or else that of --from-checkpoint.
        self._trainer = trainer
        self._memory_advice = memory_advice
        self._keep_best = keep_best
        self._stack = contextlib.ExitStack()
        self._handlers = self._stack.enter_context(contextlib.ExitStack())  # Restores those of the signals.
        self._phase = "build"
        self._reporter: Reporter | None = None  # Only rank 0 gets one.
        self._metrics: Metrics = {}  # Of the latest step, until they are reported.
        self._deadline = time.monotonic() + (seconds(settings.max_time) if settings.max_time else math.inf)
        self._budget = seconds(settings.time_budget) if settings.time_budget else math.inf
        self._own_signal: int | None = None
        # All ranks agree on these two.
        self._stop_signal: signal.Signals | None = None
        self._is_out_of_time = False

        named = {"trainer": trainer, **recorded(settings), "model": os.path.normpath(settings.model)}
        if settings.from_checkpoint:
            named["from_checkpoint"] = os.path.normpath(settings.from_checkpoint)
        self._state = checkpoint.CheckpointState(named, loader={})

    def __enter__(self) -> Self:
        try:
            log_to_terminal(self._stack, self.ranks.rank == 0)
            self._prepare()
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        explained = self._explained(error) if error else None
        if isinstance(explained, DatakitError):
            log.error(explained)
        with contextlib.suppress(OSError):  # A full disk has been reported by now.
            self._stack.close()
        if error is None or self._stop_signal or self.ranks.world_size == 1:  # Otherwise the others may never come.
            self.ranks.leave()
        if explained is not None and explained is not error:
            raise explained from None

    def _explained(self, error: BaseException) -> BaseException:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return self._cannot_write(error)
        if not isinstance(error, DatakitError) and is_out_of_memory(error):
            return OutOfMemory(first_line(error), self._phase, self.settings, self._memory_advice)
        return error

    def _cannot_write(self, error: Exception) -> DatakitError:
        return DatakitError(
            f"{self.folder.path}: cannot be written ({first_line(error)}). If the disk is full, free some space. "
            "The same command then resumes."
        )

    # Before training

    def _prepare(self) -> None:
        settings = self.settings
        ranks = self.ranks
        log.info(
            f"{self._trainer} on {ranks.device_name}: world size {ranks.world_size}, "
            f"data-parallel size {ranks.data_size}, {settings.precision}"
        )
        if settings.tensorboard:
            require("tensorboardX", self._trainer)
        if settings.wandb:
            require("wandb", "wandb")
        self.data = TrainingData(settings, ranks)
        self.total_steps = total_steps(settings, self.data.loader.rows)
        if self._keep_best and not self.data.validation_splits:
            raise UsageError(
                "--keep-best needs a validation split. Make one with --valid-fraction, or give --eval-data."
            )

        ranks.on_first(self.folder.check_usable)
        ranks.on_first(lambda: self._stack.enter_context(self.folder.locked()))
        saved_steps = checkpoint.saved_steps(self.folder.path) if ranks.rank == 0 else []
        self.step = round(ranks.sum([max(saved_steps, default=0)])[0])
        if self.step:
            self._resume()
        else:
            self.data.check_mix_is_packed()
            if settings.from_checkpoint:
                self._follow(checkpoint.find(settings.from_checkpoint))
        self._plan_model()
        self.data.describe(self.total_steps)

    def _resume(self) -> None:
        self.checkpoint = self._path(checkpoint.name_of(self.step))
        saved = checkpoint.read_state(self.checkpoint)
        checkpoint.check_resumable(self.folder.path, saved, self._state.settings, self.settings.allow_changes)
        self.data.loader.load_state_dict(saved.loader)
        if self.step > self.total_steps:
            raise DatakitError(
                f"{self.folder.path}: this run is at step {self.step}, past the {self.total_steps} asked for. "
                "Ask for more, or choose another --out."
            )
        self._state.seconds = saved.seconds
        if self._keep_best and saved.best_step in checkpoint.saved_steps(self.folder.path):
            self._state.best_step = saved.best_step
            self._state.best_loss = saved.best_loss

    def _follow(self, earlier: str) -> None:
        """Begin a new stage, which goes on in each source where the earlier one stopped."""
        fixed = ["trainer", *inherited_names(type(self.settings))]
        checkpoint.check_next_stage(earlier, {name: self._state.settings[name] for name in fixed})
        self.checkpoint = earlier
        self.data.loader.continue_from(checkpoint.read_state(earlier).loader)
        if not any(self.data.loader.rows_read(0)) and not os.path.exists(os.path.join(earlier, STAGES_FILE)):
            log.warning(f"{earlier} is too old to name its sources. Any that it read in a mix now start over.")

    def _plan_model(self) -> None:
        settings = self.settings
        data = self.data.joined
        model = os.path.expanduser(settings.model)
        initial_model = self._path(INITIAL_MODEL)
        if settings.from_checkpoint and self.checkpoint:
            self.plan = plan_next_stage(self.checkpoint, settings, data)
        elif self.step and os.path.isdir(initial_model):  # The checkpoint that it was made from may be gone.
            self.plan = plan_model(initial_model, settings, data)
        else:
            self.plan = plan_model(model, settings, data)
        self.skeleton = skeleton(self.plan.config, self.plan.vocab_size)
        log.info(f"{type(self.skeleton).__name__} with {self.skeleton.num_parameters():,} parameters")

        origin = self.checkpoint if settings.from_checkpoint else self.plan.weights
        resumed = self.checkpoint if self.step else None
        self._side_files = export.SideFiles(self.data, self.plan, origin)
        self._history = self.ranks.on_first(lambda: TrainingHistory(self.data, settings, origin, resumed))
        if self.plan.weights and checkpoint.is_checkpoint(self.plan.weights):
            self._convert_checkpoint(self.plan.weights)
        self._state.base = self.plan.lasting_name

    def _convert_checkpoint(self, source: str) -> None:
        """Every trainer can load a transformers model, so a checkpoint that is given as --model is written as one."""
        self.ranks.on_first(self.folder.claim)
        with self._saving(lambda _staging: self.folder.commit(INITIAL_MODEL)) as staging:
            self.ranks.on_first(lambda: weights.write_as_model(source, staging))
        self.plan.weights = self._path(INITIAL_MODEL)

    def start(self, evaluate: Evaluate) -> None:
        """Call this once the model is ready. It begins to write, and validates a model that has taken no step yet."""
        self._repository = self.ranks.on_first(lambda: export.prepare_repository(self.settings))
        self._reporter = self.ranks.on_first(self._open_folder)
        if self.step:
            log.info(f"All {self.step} steps are already done" if self._is_done else f"Resuming after step {self.step}")
        elif self.checkpoint:
            log.info(f"Starting from the weights and the optimizer of {self.checkpoint}")
        if threading.current_thread() is threading.main_thread():  # Python gives signals to no other.
            for number in signal.SIGTERM, signal.SIGINT:
                self._handlers.callback(signal.signal, number, signal.signal(number, self._note_signal))

        if self.step == 0 and self.data.validation_splits:
            validation = self._validation(evaluate)
            self._metrics = {f"initial_{name}": value for name, value in validation.items()}
            log_validation(0, validation)
            if self._reporter:
                self._reporter.plot(0, validation)

    def _open_folder(self) -> Reporter:
        folder = self.folder
        record = folder.claim()
        if self.step == 0 and self._state.base != os.path.abspath(self._path(INITIAL_MODEL)):
            folder.remove(INITIAL_MODEL)  # Left by an attempt with another --model, which saved nothing.
        if self.step == 0 or not record.settings:  # A run of datakit 0.1 has recorded nothing yet.
            earlier_model = self.checkpoint or (None if self.settings.from_scratch else self.settings.model)
            folder.list_documents(self.data.outputs, self.settings.split, earlier_model)
        folder.note(settings=self.data.batch_settings(), loader=self.data.loader.state_dict() | {"step": 0})
        reporter = Reporter(self._stack, self.settings, folder.path, record.datakit_run, self.step)
        folder.register(*(f"{TENSORBOARD}/{path.name}" for path in Path(self._path(TENSORBOARD)).glob("events.out.*")))
        return reporter

    # Training

    @property
    def _is_done(self) -> bool:
        return self.step == self.total_steps or self._state.seconds >= self._budget

    @property
    def _is_stopping(self) -> bool:
        return self._is_done or self._is_out_of_time or self._stop_signal is not None

    def steps(self) -> Iterator[Step]:
        """The steps until the run is done or --max-time is up. After a signal it raises, once the step is saved.

        A step needs the trained tokens of the global batch before it starts. `log` sums them one step ahead, together
        with the loss, so the ranks meet only once in a step.
        """
        settings = self.settings
        ranks = self.ranks
        peak = peak_flops(ranks.device_name) if settings.precision != "fp32" else None
        self._peak_flops = peak * ranks.devices if peak else None
        self._flops = FlopCounter(self.skeleton, bool(self._state.settings.get("lora_rank"))) if peak else None
        self._clock_start = time.monotonic() - self._state.seconds
        self._batches = iter(self.data.loader)
        self._sizes = ranks.sum_over_data(*self._read_batch())
        while not self._is_stopping:
            self._phase = "train"
            self._step_start = time.monotonic()
            self._rate = learning_rate(settings, self.step + 1, self.total_steps, self._state.seconds / self._budget)
            seeds = np.random.SeedSequence([settings.seed, self.step + 1, ranks.data_rank])
            yield Step(self._batch, self._rate, max(round(self._sizes[1]), 1), int(seeds.generate_state(1)[0]))
            self._report()

        self._raise_if_signalled()
        if not self._is_done:
            log.info(f"Reached --max-time at step {self.step} of {self.total_steps}. The same command resumes.")
        elif self.step < self.total_steps:
            log.info(f"Used up --time-budget at step {self.step}.")

    def _read_batch(self) -> list[float]:
        """Returns this rank's tokens, trained tokens and FLOPs in the next step."""
        self._batch = next(self._batches)
        flops = self._flops.count(self._batch) if self._flops else 0.0
        return [int(np.count_nonzero(self._batch["segment_ids"])), trained_tokens(self._batch), flops]

    def log(self, summed_loss: Any, grad_norm: Any) -> None:
        """End a step, with the summed loss of this rank's rows, and the gradient's norm before clipping."""
        tokens, trained, flops = self._sizes
        own_sizes = self._read_batch()
        own_loss = float(summed_loss)  # This waits for the device.
        now = time.monotonic()
        own_times = [now - self._clock_start, now >= self._deadline]
        loss, elapsed, late, *self._sizes = self._sum_and_check_signals(own_loss, *own_times, *own_sizes)
        self.step += 1
        self._state.seconds = elapsed / self.ranks.data_size  # The mean, so that all ranks get one learning rate.
        self._is_out_of_time = late > 0

        duration = time.monotonic() - self._step_start
        self._metrics = {
            "step": self.step,
            "loss": loss / max(trained, 1),
            "lr": self._rate,
            "grad_norm": float(grad_norm),
            "tokens": round(tokens),
            "trained_tokens": round(trained),
            "tokens_per_second": tokens / duration,
            "seconds": self._state.seconds,
            "peak_memory_bytes": int(self.ranks.peak_memory()),
            **self._metrics,
        }
        if self._peak_flops:
            self._metrics["mfu"] = flops / duration / self._peak_flops
        if self.data.is_mix:
            self._metrics |= {f"epochs/{name}": value for name, value in self.data.epochs_by_source(self.step).items()}
        self._check_finite("loss", "The loss")
        # In fp16 an overflow is routine: it skips the update, and lowers the scale.
        if self.settings.precision != "fp16":
            self._check_finite("grad_norm", "The gradient norm")

    def _check_finite(self, name: str, label: str) -> None:
        if not math.isfinite(self._metrics[name]):
            raise DatakitError(
                f"{label} is {self._metrics[name]} at step {self.step}, so the run has stopped and that step is not "
                "saved. Resume with a lower --lr and --allow-changes, or start again with more warm-up or a wider "
                "--precision."
            )

    def _report(self) -> None:
        if self._metrics and self._reporter:
            expected_steps = self.total_steps
            budget_used = self._state.seconds / self._budget
            if budget_used * self.total_steps > self.step:  # At this pace, --time-budget ends the run first.
                expected_steps = max(math.ceil(self.step / budget_used), self.step)
            self._reporter.record(self._metrics, expected_steps)
        self._metrics = {}

    def should_validate(self) -> bool:
        settings = self.settings
        if not self.data.validation_splits or self._stop_signal:
            return False
        if self._is_stopping:
            return True
        if settings.eval_every:
            return self.step % settings.eval_every == 0
        rows_into_epoch = self.step * settings.global_batch_size % self.data.loader.rows
        return rows_into_epoch < settings.global_batch_size

    def validate(self, evaluate: Evaluate) -> None:
        self._metrics |= self._validation(evaluate)
        loss = self._metrics.get("eval_loss", math.nan)
        if self._keep_best and loss < (math.inf if self._state.best_loss is None else self._state.best_loss):
            self._state.best_step = self.step
            self._state.best_loss = loss

    def _validation(self, evaluate: Evaluate) -> Metrics:
        """Empty after a signal: a long pass must not use up the time that a scheduler leaves for saving."""
        self._phase = "eval"
        losses: dict[str, float] = defaultdict(float)
        tokens: dict[str, float] = defaultdict(float)
        for source, batch in self.data.validation_batches():
            batch_loss, batch_tokens = self._sum_and_check_signals(evaluate(batch), trained_tokens(batch))
            if self._stop_signal:
                return {}
            losses[source] += batch_loss
            tokens[source] += batch_tokens
        loss = sum(losses.values()) / max(sum(tokens.values()), 1)
        metrics = {"eval_loss": loss, "perplexity": math.exp(loss) if loss < _LARGEST_EXPONENT else math.inf}
        if self.data.is_mix:
            metrics |= {f"eval_loss/{source}": losses[source] / max(tokens[source], 1) for source in losses}
        return metrics

    # Signals

    def _note_signal(self, number: int, _frame: object) -> None:
        if number == self._own_signal == signal.SIGINT:  # A second Ctrl-C does not wait for the save.
            raise KeyboardInterrupt
        self._own_signal = number

    def _sum_and_check_signals(self, *values: float) -> list[float]:
        """The same exchange that sums these values tells all ranks whether one of them has had a signal."""
        own_signals = [self._own_signal == signal.SIGTERM, self._own_signal == signal.SIGINT]
        terminated, interrupted, *sums = self.ranks.sum_over_data(*own_signals, *values)
        if terminated or interrupted:
            self._stop_signal = signal.SIGTERM if terminated else signal.SIGINT
        return sums

    def _raise_if_signalled(self) -> None:
        if self._stop_signal:
            log.info(f"Stopped by {self._stop_signal.name} at step {self.step}. The same command resumes.")
            raise KeyboardInterrupt if self._stop_signal == signal.SIGINT else SystemExit(128 + self._stop_signal)

    # Saving

    def should_save(self) -> bool:
        every = self.settings.save_every
        return self._is_stopping or self.step == self._state.best_step or (every > 0 and self.step % every == 0)

    def saving_checkpoint(self) -> contextlib.AbstractContextManager[str]:
        """Gives the folder in which the ranks write the weights and the optimizer state."""

        def commit(staging: str) -> None:
            assert self._reporter
            self._reporter.sync()
            self._side_files.add_to_checkpoint(staging, self._history_at(self.step))
            self._state.loader = self.data.loader.state_dict() | {"step": self.step}  # `log` has read a batch ahead.
            self.folder.commit_checkpoint(self.step, self._state, self.settings.keep_last)
            log.info(f"Saved {self._path(checkpoint.name_of(self.step))}")

        self._report()
        return self._saving(commit)

    @property
    def _final_step(self) -> int:
        return self._state.best_step or self.step

    @property
    def better_checkpoint(self) -> str | None:
        """With --keep-best, the checkpoint to load before the model is saved, if that is not the last step's."""
        return self._path(checkpoint.name_of(self._final_step)) if self._final_step != self.step else None

    def should_save_model(self) -> bool:
        """False if OUT/final is up to date, as it is when a finished run is repeated."""
        self._phase = "build"
        (is_saved,) = self.ranks.sum([self.ranks.rank == 0 and self.folder.has_final_of(self._final_step)])
        return not is_saved

    def saving_adapter(self) -> contextlib.AbstractContextManager[str]:
        """Gives the folder in which to write a LoRA adapter. It becomes OUT/adapter."""

        def commit(staging: str) -> None:
            self._side_files.add_to_adapter(staging, self._history_at(self._final_step))
            self.folder.commit(ADAPTER, last=["adapter_config.json"])

        return self._saving(commit)

    def saving_model(self) -> contextlib.AbstractContextManager[str]:
        """Gives the folder in which to write a transformers model. It becomes OUT/final.

        Round the weights to --precision, as training saw them. After a short run in bf16, the fp32 weights hold many
        updates too small to have shown in any loss, and can score much worse.
        """

        def commit(staging: str) -> None:
            self._side_files.add_to_model(staging, self._history_at(self._final_step))
            self.folder.commit_final(self._final_step)

        return self._saving(commit)

    @contextlib.contextmanager
    def _saving(self, commit: Callable[[str], object]) -> Iterator[str]:
        self.ranks.on_first(self.folder.clear_staging)
        try:
            yield self.folder.staging
        except Exception as error:  # torch, safetensors and Orbax each report a full disk in their own way.
            if isinstance(error, DatakitError) or is_out_of_memory(error):
                raise
            raise self._cannot_write(error) from None
        self.ranks.barrier()
        self.ranks.on_first(lambda: commit(self.folder.staging))

    def _history_at(self, step: int) -> dict[str, Any]:
        assert self._history and self._reporter
        return self._history.at(step, self._reporter.tokens_up_to(step))

    def finish(self) -> str:
        """Upload the model if that was asked for. Returns its folder."""
        final = self._path(FINAL)
        if self.ranks.rank == 0:
            print(f"Saved the model of step {self._final_step} in {final}", flush=True)
        self._sum_and_check_signals()
        self._raise_if_signalled()
        if self._repository:  # The other ranks do not wait for an upload.
            self._handlers.close()  # There is nothing left to save, so a signal may end it at once.
            files = [file.removeprefix(f"{FINAL}/") for file in self.folder.files(FINAL)]
            export.upload(final, files, self._repository, self._final_step)
            print(f"Uploaded it to {self._repository}", flush=True)
        return final

    def _path(self, name: str) -> str:
        return os.path.join(self.folder.path, name)
