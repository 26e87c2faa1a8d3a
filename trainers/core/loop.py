"""The training loop of every trainer. It knows no framework: a Backend does the arithmetic."""

import contextlib
import dataclasses
import itertools
import math
import os
import time
from collections.abc import Callable

from datakit import storage
from datakit.errors import DatakitError
from datakit.trainers.core import checkpoints, hub
from datakit.trainers.core.backend import Backend, UnreadableCheckpoint
from datakit.trainers.core.blueprint import checkpoint_config, starts_from_weights_of_checkpoint
from datakit.trainers.core.command import exit_status
from datakit.trainers.core.metrics import Validation
from datakit.trainers.core.plan import make_plan
from datakit.trainers.core.ranks import Ranks
from datakit.trainers.core.reporting import Reporter, log, terminal_log
from datakit.trainers.core.schedule import expected_steps, learning_rate
from datakit.trainers.core.settings import TrainSettings, seconds
from datakit.trainers.core.stages import write_as_model
from datakit.trainers.core.steps import Stepper, explaining_memory, trained_tokens, validate


def train(settings: TrainSettings, backend: Backend) -> int:
    """Start or resume the run. Returns the exit status: 0, or 128 plus the signal that stopped it."""
    with terminal_log(backend.rank == 0), contextlib.ExitStack() as stack:
        try:
            run = _Run(settings, backend)
            status = run.dry_run() if backend.dry_run_steps else run.train(stack)
        except DatakitError as error:
            log.error(error)
            raise
    backend.close()
    return status


class _Run:
    def __init__(self, settings: TrainSettings, backend: Backend) -> None:
        self.settings = settings
        self.backend = backend
        time_limit = seconds(settings.max_time) if settings.max_time else math.inf
        self.ranks = Ranks(backend, deadline=time.monotonic() + time_limit)
        self.plan = make_plan(settings, backend)
        self.folder = self.plan.folder
        self.reporter: Reporter | None = None  # Only the first rank gets one.
        self.step = 0  # The last that is done.
        self.seconds = 0.0  # Of training, over all launches.

    @property
    def finished(self) -> bool:
        return self.step == self.plan.steps or self.seconds >= self.plan.budget_seconds

    def train(self, stack: contextlib.ExitStack) -> int:
        settings = self.settings
        run_id = self.ranks.on_first(lambda: self.folder.claim(stack)) or ""
        repository = self.ranks.on_first(lambda: hub.prepare_repository(settings))
        with explaining_memory(self.backend, "build"):
            self.start_or_resume()
        self.reporter = self.ranks.on_first(lambda: Reporter(stack, settings, run_id, self.step, self.plan.steps))
        stack.enter_context(self.ranks.catching_signals())

        if not self.finished:
            self.take_steps()
        if self.ranks.stop_signal:
            log.info(f"Stopped by {self.ranks.stop_signal.name} at step {self.step}. The same command resumes.")
            return exit_status(self.ranks.stop_signal)
        if not self.finished:
            log.info(f"Reached --max-time at step {self.step} of {self.plan.steps}. The same command resumes.")
        elif self.step < self.plan.steps:
            log.info(f"Used up --time-budget at step {self.step}.")

        if self.backend.has_adapter:
            self.export(self.backend.export_adapter, self.plan.packaging.complete_adapter, self.folder.adapter)
        self.export(self.backend.export, self.plan.packaging.complete_model, self.folder.final)
        if self.backend.rank == 0:
            print(f"Saved the model of step {self.step} in {self.folder.final}", flush=True)
        if repository:  # The other ranks do not wait for an upload.
            hub.upload(self.folder.final, repository, self.step)
            print(f"Uploaded it to {repository}", flush=True)
        return 0

    def dry_run(self) -> int:
        """Run each kind of computation, for a compiler that only collects graphs and returns made-up numbers."""
        plan = self.plan
        blueprint = plan.blueprint
        if starts_from_weights_of_checkpoint(self.settings):  # Converting them would write.
            blueprint = dataclasses.replace(blueprint, weights=None)
        self.backend.build(blueprint)
        for step in range(1, min(self.backend.dry_run_steps, plan.steps) + 1):
            batch = plan.data.train.batch(step - 1)
            lr = learning_rate(self.settings, step, plan.steps)
            self.backend.train_step(batch, step, lr, max(trained_tokens(batch), 1) * self.backend.data_size)
        for _, batch in itertools.islice(plan.data.validation(), 1):
            self.backend.eval_step(batch)
        log.info("This was a dry run: nothing was saved.")
        return 0

    def start_or_resume(self) -> None:
        saved = checkpoints.saved_steps(self.folder.path) if self.backend.rank == 0 else []
        (last_saved,) = self.backend.sum([max(saved, default=0)])
        if last_saved:
            self.resume(round(last_saved))
        else:
            self.start()

    def start(self) -> None:
        self.ranks.on_first(self.prepare_initial_model)
        self.backend.build(self.plan.blueprint)
        if self.plan.earlier_stage:
            try:
                self.backend.load(self.plan.earlier_stage)
            except UnreadableCheckpoint as error:
                raise DatakitError(
                    f"{error.problem} Leave out any --model-config that changes a shape, or name another checkpoint."
                ) from None
            log.info(f"Starting from the weights and the optimizer of {self.plan.earlier_stage}")

    def prepare_initial_model(self) -> None:
        """Back ends load transformers models, so a checkpoint that is given as --model is written as one."""
        if starts_from_weights_of_checkpoint(self.settings):
            checkpoint = os.path.expanduser(self.settings.model)
            self.folder.clear_staging()
            write_as_model(checkpoint, checkpoint_config(checkpoint, self.plan.data.output), self.folder.staging)
            self.folder.commit(self.folder.initial_model)
        elif os.path.realpath(os.path.expanduser(self.settings.model)) != os.path.realpath(self.folder.initial_model):
            storage.remove(self.folder.initial_model)  # Left by an attempt with another --model, which saved nothing.

    def resume(self, step: int) -> None:
        checkpoint = self.folder.checkpoint(step)
        state = checkpoints.read_state(checkpoint)
        checkpoints.check_resumable(self.folder.path, state, self.plan.recorded, self.settings.allow_changes)
        self.plan.data.train.load_state_dict(state.loader)
        if step > self.plan.steps:
            raise DatakitError(
                f"{self.folder.path}: this run is at step {step}, past the {self.plan.steps} asked for. "
                "Ask for more, or choose another --out."
            )
        self.backend.build(self.plan.blueprint)
        self.backend.load(checkpoint)
        self.step = step
        self.seconds = state.seconds
        log.info(f"All {step} steps are already done" if self.finished else f"Resuming after step {step}")

    def take_steps(self) -> None:
        """Train until the run is finished, a signal comes or --max-time is up."""
        initial_validation = self.validate_initial_model()
        if self.ranks.stop_signal:
            return
        stepper = Stepper(self.settings, self.backend, self.plan, self.ranks, self.seconds)
        while True:
            metrics = stepper.update(self.step + 1)
            self.step = metrics.step
            self.seconds = stepper.seconds
            if self.step == 1:
                metrics.initial_validation = initial_validation
            if self.should_validate():
                metrics.validation = validate(self.backend, self.plan.data, self.ranks)
            if self.reporter:
                self.reporter.expect(
                    expected_steps(self.step, self.plan.steps, self.seconds / self.plan.budget_seconds)
                )
                self.reporter.record(metrics)
            if self.finished or self.ranks.stop_signal or self.ranks.out_of_time:
                self.save()
                return
            if self.settings.save_every and self.step % self.settings.save_every == 0:
                self.save()

    def validate_initial_model(self) -> Validation | None:
        if self.step > 0 or not self.plan.data.validation_splits:
            return None
        validation = validate(self.backend, self.plan.data, self.ranks)
        if validation and self.reporter:
            self.reporter.record_initial(validation)
        return validation

    def should_validate(self) -> bool:
        data = self.plan.data
        if not data.validation_splits or self.ranks.stop_signal:
            return False
        if self.finished or self.ranks.out_of_time:
            return True
        if self.settings.eval_every:
            return self.step % self.settings.eval_every == 0
        epochs_before = (self.step - 1) * self.settings.global_batch_size // data.train.rows
        epochs_after = self.step * self.settings.global_batch_size // data.train.rows
        return epochs_after > epochs_before

    def save(self) -> None:
        if self.reporter:
            self.reporter.sync()
        self.write_on_all_ranks(self.backend.save)
        self.ranks.on_first(self.commit_checkpoint)
        log.info(f"Saved {self.folder.checkpoint(self.step)}")

    def commit_checkpoint(self) -> None:
        base = self.plan.blueprint.weights
        state = checkpoints.CheckpointState(
            settings=self.plan.recorded,
            loader=self.plan.data.train.state_dict() | {"step": self.step},  # The Stepper has read a batch ahead.
            base=os.path.abspath(base) if base and os.path.isdir(base) else base,
            adapter_only=self.backend.has_adapter,
            seconds=self.seconds,
        )
        self.plan.packaging.complete_checkpoint(self.folder.staging)
        self.folder.commit_checkpoint(self.step, state, self.settings.keep_last)

    def export(self, write: Callable[[str], None], complete: Callable[[str], None], target: str) -> None:
        self.write_on_all_ranks(write)
        self.ranks.on_first(lambda: complete(self.folder.staging))
        self.ranks.on_first(lambda: self.folder.commit(target))

    def write_on_all_ranks(self, write: Callable[[str], None]) -> None:
        self.ranks.on_first(self.folder.clear_staging)
        write(self.folder.staging)
        self.ranks.barrier()
