"""Starting, resuming and finishing a run in an output folder.

The folder gets `run.json` first, then each task's files and its receipt, and the manifest last. The receipts and the
scratch files are in `.datakit/`, which is removed once the manifest is there.
"""

import contextlib
import logging
import os
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, get_type_hints

import msgspec

import datakit
from datakit import storage
from datakit.errors import DatakitError, InputChanged, UsageError
from datakit.runtime import executors, outputs, receipts
from datakit.runtime.executors import Detached, Executor, Job
from datakit.runtime.executors.local import Local
from datakit.runtime.lock import locked
from datakit.runtime.outputs import IDENTITY, Identity, saved_identity
from datakit.runtime.progress import progress
from datakit.runtime.receipts import RECEIPTS, Receipt
from datakit.runtime.settings import RunSettings
from datakit.runtime.tasks import Assignment, NothingToKeep, R, Stopped, Task, check_owner
from datakit.shards.manifest import Manifest
from datakit.shards.output import MANIFEST, WORK, check_side_files, open_output, write_manifest

log = logging.getLogger("datakit")

_INPUT_CHANGED = "input-changed"  # A scratch file that says why the last attempt stopped.
_MOST_BYTES_TO_REDO = 256 << 20  # Up to this size, a cheap stage takes only moments.

_KEPT = "Finished tasks are kept"


class DataRun:
    """A run as a data command sees it: stages of tasks, of which only the unfinished ones are run."""

    def __init__(self, out: str, settings: RunSettings, executor: Executor, owner_file: str) -> None:
        self.out = out
        self.settings = settings
        self._executor = executor
        self._owner_file = owner_file
        self._cheap_bytes: dict[str, int] = {}  # For each stage that is cheap to redo, how much of it is done.

    def scratch(self, *names: str) -> str:
        """A path for a file that lasts until the run has finished."""
        return storage.join(self.out, WORK, *names)

    def stage(self, name: str, tasks: Sequence[Task[R]], cheap_to_redo: bool = False) -> list[R]:
        """The results of these tasks, in order. Only those without a sound receipt run.

        A run that meets bad data when it has finished only a little of stages that are `cheap_to_redo` keeps nothing.
        """
        receipt_names = receipts.names_for(task.size for task in tasks)
        done = self._earlier_receipts(name, receipt_names)
        try:
            if len(done) < len(tasks):
                self._execute(name, tasks, receipt_names, done)
        finally:
            if cheap_to_redo:
                self._cheap_bytes[name] = sum(tasks[number].size for number in list(done))
        return [_result(task, done[number]) for number, task in enumerate(tasks)]

    def is_worth_resuming(self) -> bool:
        if sum(self._cheap_bytes.values()) > _MOST_BYTES_TO_REDO:
            return True
        return any(stage not in self._cheap_bytes for stage in receipts.stages(self.out))

    def _earlier_receipts(self, stage: str, receipt_names: list[str]) -> dict[int, Receipt]:
        """By the number of their task."""
        saved = receipts.load(self.out, stage, read_files=not self._executor.is_continuation)
        if not saved.keys() <= set(receipt_names):
            raise Stopped(f"{self.out}: its work was divided into other tasks before. Add --overwrite to start afresh.")
        return {number: saved[name] for number, name in enumerate(receipt_names) if name in saved}

    def _execute(
        self, stage: str, tasks: Sequence[Task[Any]], receipt_names: list[str], done: dict[int, Receipt]
    ) -> None:
        """Run the tasks that are not in `done`, and add each as it finishes."""
        if done:
            log.info("Resuming: %d of %d %s tasks are done.", len(done), len(tasks), stage)
        folder = receipts.stage_folder(self.out, stage)
        pending = [number for number in range(len(tasks)) if number not in done]
        assignments = [
            Assignment(tasks[number], self.out, storage.join(folder, receipt_names[number]), self._owner_file)
            for number in pending
        ]
        total_bytes = sum(task.size for task in tasks)
        done_bytes = sum(tasks[number].size for number in done)
        with progress(stage, total_bytes, done_bytes, self.settings.quiet) as advance:

            def finished(position: int, receipt: bytes) -> None:
                assignment = assignments[position]
                done[pending[position]] = receipts.decode(assignment.receipt_file, receipt)
                advance(assignment.task.size)

            self._executor.execute(stage, assignments, finished)


def _result(task: Task[R], receipt: Receipt) -> R:
    result_type = get_type_hints(task.function).get("return", Any)
    return msgspec.json.decode(receipt.result, type=result_type)


Work = Callable[[DataRun], Manifest]


def run_job(out: str, settings: RunSettings, identity: Identity, work: Work, again: Callable[..., object]) -> Manifest:
    """Start, resume or leave alone the run in `out`. `work` runs its stages and returns the manifest's contents.

    `again` is the command's own call, which can be pickled and takes the keyword `overwrite`. An executor may make it
    in another process, to go on with the run there.
    """
    settings.warn_of_unused()
    if settings.executor != "local" and out.startswith("memory://"):
        raise UsageError(f"{out}: only this process can see it. Choose another --out, or --executor local.")
    job = Job(storage.absolute(out), settings, identity.command, again)  # Tasks may run in other folders.
    with explaining_failures(out), ending_on_sigterm():
        if os.path.isfile(out) or (storage.list_names(out) and not outputs.is_output(out)):
            outputs.output_folder(out).check()
        is_finished = not _starts_afresh(job, identity) and _is_finished(out, identity)
        if is_finished and not storage.exists(storage.join(out, WORK)):
            manifest = _checked_manifest(out)
            log.info("%s is up to date.", out)
            return manifest
        while not _attempt(out, job, identity, work):
            log.info("%s: its earlier jobs have ended without finishing it.", out)
        return _checked_manifest(out) if is_finished else open_output(out).manifest


def run_in_scratch(
    scratch: str, settings: RunSettings, command: str, work: Callable[[DataRun], Any], again: Callable[..., object]
) -> Any:
    """A run that makes no output, only a result of JSON values. `scratch` is a new folder, for the caller to remove."""
    job = Job(scratch, settings, command, again)
    result_file = storage.join(scratch, MANIFEST)  # By this name, an executor knows that a run has finished.
    with explaining_failures(scratch):
        try:
            with locked(scratch) as owner_file, contextlib.closing(executors.start(job)) as executor:
                storage.write_json(result_file, work(DataRun(scratch, settings, executor, owner_file)))
        except Detached as detached:
            detached.wait()
        return storage.read_json(result_file)


@contextlib.contextmanager
def temporary_run(workers: int | None = 1, seed: int = 0) -> Iterator[DataRun]:
    """A run on this machine that keeps nothing. With one worker, its tasks run in this process."""
    with tempfile.TemporaryDirectory(prefix="datakit-") as out, contextlib.closing(Local(workers)) as executor:
        yield DataRun(out, RunSettings(workers=workers, seed=seed), executor, owner_file=out)


def _starts_afresh(job: Job, identity: Identity) -> bool:
    """With --overwrite, or if this command was stopped by a change of its inputs, and they have not changed back."""
    if job.settings.overwrite:
        return True
    if not storage.exists(storage.join(job.out, WORK, _INPUT_CHANGED)):
        return False
    earlier = saved_identity(job.out)
    if earlier is None or identity.settings_difference(earlier):
        return False
    return identity.inputs_difference(earlier) is not None


def _is_finished(out: str, identity: Identity) -> bool:
    """Raises if the folder belongs to a run with other settings or inputs."""
    is_finished = storage.exists(storage.join(out, MANIFEST))
    has_begun = is_finished or receipts.has_receipts(out)
    earlier = saved_identity(out)  # Read last, since a run that begins meanwhile writes it first.
    problem = None
    if earlier and earlier.version != datakit.__version__ and not is_finished:
        problem = "it was begun by another release of datakit"
    elif earlier:
        problem = identity.settings_difference(earlier) or identity.inputs_difference(earlier)
    elif has_begun:
        problem = f"its {IDENTITY} is lost or damaged"
    if problem:
        raise DatakitError(f"{out}: {problem}. Add --overwrite to replace it, or choose another --out.")
    return is_finished


def _checked_manifest(out: str) -> Manifest:
    """The manifest of a finished output whose files are all there."""
    output = open_output(out)
    output.check_sums()
    check_side_files(output)
    manifest = output.manifest
    sizes = receipts.file_sizes(out, [shard.file for shard in manifest.shards])
    for shard in manifest.shards:
        if sizes.get(shard.file) != shard.bytes:
            raise DatakitError(
                f"{storage.join(out, shard.file)}: is missing or has another size than when it was written. "
                "Add --overwrite to make the output again."
            )
    return manifest


def _attempt(out: str, job: Job, identity: Identity, work: Work) -> bool:
    """Whether the output is finished. It is not if this only waited for the jobs of an earlier command."""
    try:
        executors.check_idle(job)  # Also before locking, so as not to keep one of those jobs from the lock.
        with outputs.output_folder(out).locked() as owner_file:
            executors.check_idle(job)
            if _starts_afresh(job, identity) or not _is_finished(out, identity):
                _write(job, identity, work, owner_file)
            outputs.clear_work(out)
    except Detached as detached:
        return detached.wait()
    return True


def _write(job: Job, identity: Identity, work: Work, owner_file: str) -> None:
    # The executor is started first, so that one that cannot start costs no earlier output.
    with contextlib.closing(executors.start(job)) as executor:
        executors.cancel_earlier(job)
        if _starts_afresh(job, identity):
            if not job.settings.overwrite:
                log.info("Starting afresh, since the inputs have changed.")
            outputs.make_room(job.out, identity)
        storage.remove(storage.join(job.out, WORK, _INPUT_CHANGED))
        outputs.remove_half_written(job.out, identity.splits)
        if saved_identity(job.out) is None:
            identity.save(job.out)

        manifest = _run_stages(DataRun(job.out, job.settings, executor, owner_file), work)

        outputs.remove_half_written(job.out, identity.splits)
        check_owner(job.out, owner_file)
        manifest.command = identity.command
        manifest.settings = identity.settings
        write_manifest(job.out, manifest)


def _run_stages(run: DataRun, work: Work) -> Manifest:
    try:
        return work(run)
    except (Stopped, storage.StorageError):
        raise
    except InputChanged as error:
        if run.is_worth_resuming():
            storage.write_bytes(run.scratch(_INPUT_CHANGED), b"")
        else:
            outputs.abandon(run.out)
        raise InputChanged(
            f"{error} Once the inputs are at rest, run the same command again: "
            "it resumes if they are as they were, and starts afresh if not."
        ) from None
    except DatakitError as error:
        # Bad data must not cost an earlier output. And with nothing to resume, a corrected command starts afresh.
        if isinstance(error, NothingToKeep) or outputs.has_replaced_output(run.out) or not run.is_worth_resuming():
            outputs.abandon(run.out)
        raise


@contextlib.contextmanager
def explaining_failures(out: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise Stopped(f"{out}: out of memory. {_KEPT}: run the same command again with fewer --workers.") from None
    except storage.StorageError as error:
        raise _telling_what_is_kept(out, error) from None
    except Exception as error:
        if not storage.is_failure(error):
            raise
        raise _telling_what_is_kept(out, storage.explain(out, error)) from None


def _telling_what_is_kept(out: str, error: storage.StorageError) -> storage.StorageError:
    if os.path.isdir(storage.join(out, WORK, RECEIPTS)):  # A store that has just failed is not asked again.
        return storage.StorageError(f"{error} {_KEPT}.")
    return error


class _Terminated(BaseException):
    pass


@contextlib.contextmanager
def ending_on_sigterm() -> Iterator[None]:
    """SIGTERM still ends the process, but only after the workers are stopped and the folder is let go."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return

    def terminate(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        raise _Terminated

    try:
        signal.signal(signal.SIGTERM, terminate)
        yield
    except _Terminated:
        log.warning("Terminated. %s: run the same command again to resume.", _KEPT)
        signal.raise_signal(signal.SIGTERM)
        raise SystemExit(128 + signal.SIGTERM) from None  # A container's first process is immune to the signal.
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
