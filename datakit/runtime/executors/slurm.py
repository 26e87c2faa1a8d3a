"""The Slurm executor: for each stage a job array, and after it a *continuation*, a job that calls the command again.

That job finds the stage's receipts, and so goes on to the next array or to the manifest. No process has to stay alive
in between: the one that began the run only watches. The jobs of a run share a name, which is also that of its folder
under `.datakit/slurm/`. While Slurm has a job of that name the output is taken, and removing the folder voids them.
"""

import dataclasses
import functools
import hashlib
import logging
import os
import pickle
import posixpath
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from datakit import storage
from datakit.errors import DatakitError, InputChanged, UsageError
from datakit.runtime import receipts
from datakit.runtime.executors import Detached, Executor, Finished, Job
from datakit.runtime.lock import Busy
from datakit.runtime.progress import progress
from datakit.runtime.tasks import Assignment, NothingToKeep, Stopped
from datakit.shards.output import MANIFEST, WORK

ERROR_LABEL = "error: "  # Begins a line of the jobs' log.
WARNING_LABEL = "warning: "

# What a run keeps depends on the kind of its error, so a task's error is passed on with the first of these that fits.
_ERROR_KINDS = (InputChanged, NothingToKeep, storage.StorageError, Stopped, DatakitError)

# The options of sbatch that a run sets itself, or with which it could not follow its jobs, and their short forms.
_RESERVED = {
    "--array": "-a",
    "--chdir": "-D",
    "--clusters": "-M",
    "--dependency": "-d",
    "--error": "-e",
    "--job-name": "-J",
    "--output": "-o",
    "--quiet": "-Q",
    "--test-only": None,
    "--wait": "-W",
    "--wrap": None,
}

_JOB_MODULE = "datakit.runtime.executors.slurm_job"
_BYTES_FOR_EACH_JOB = 256 << 20  # Without --workers.
_MOST_JOBS = 100  # Without --workers.
_ARRAY_LIMIT = 1000  # Slurm's default MaxArraySize allows no more.
_MOST_ATTEMPTS = 3  # Arrays in a row that finish no task.

# Slurm is asked ever more rarely, to spare its controller: each pause grows by a share of the time waited so far.
_SHORTEST_PAUSE_SECONDS = 0.3
_LONGEST_PAUSE_SECONDS = 30
_PAUSE_GROWTH = 1 / 30
_WARNINGS_SHOWN = 20

log = logging.getLogger("datakit")


class Stage(msgspec.Struct):
    """The stage that is under way, for showing its progress."""

    name: str
    sizes: dict[str, int]  # Of each submitted task, by the name of its receipt.


class _Failure(msgspec.Struct):
    kind: str
    message: str


def runs_folder(out: str) -> str:
    return storage.join(out, WORK, "slurm")


@dataclass(frozen=True)
class SlurmRun:
    """The jobs of one run."""

    out: str
    name: str

    @property
    def owner_file(self) -> str:
        return self._path("owner")

    @property
    def log_file(self) -> str:
        """Not in the output, which may be a URL, nor in the current folder, which may be a source."""
        return os.path.expanduser(f"~/.cache/datakit/slurm/{self.name}.log")

    def save_orders(self, orders: object) -> str:
        """Save what a job is to do, and return the digest to give it on its command line."""
        pickled = pickle.dumps(orders)
        digest = hashlib.sha256(pickled).hexdigest()
        storage.write_bytes(self._path(digest), pickled)
        return digest

    def load_orders(self, digest: str) -> Any:
        """They are loaded only if they have this digest, so writing to the output is no way to run code."""
        try:
            pickled = storage.read_bytes(self._path(digest))
        except FileNotFoundError:
            raise DatakitError(
                f"{self.out}: another run has taken this folder over, or {os.uname().nodename} cannot see it. "
                "On a cluster, --out must be a URL or on a shared file system."
            ) from None
        if hashlib.sha256(pickled).hexdigest() != digest:
            raise DatakitError(f"{self._path(digest)}: has changed since it was submitted. Run the same command again.")
        return pickle.loads(pickled)

    def save_stage(self, stage: Stage) -> None:
        storage.write_bytes(self._path("stage.json"), msgspec.json.encode(stage))

    def load_stage(self) -> Stage:
        try:
            return msgspec.json.decode(storage.read_bytes(self._path("stage.json")), type=Stage)
        except (OSError, msgspec.DecodeError):  # It is gone once the run has finished.
            return Stage("finishing", {})

    def save_failure(self, error: DatakitError) -> None:
        kind = next(kind for kind in _ERROR_KINDS if isinstance(error, kind))
        storage.write_json(self._path("failure"), {"kind": kind.__name__, "message": str(error)})

    def raise_saved_failure(self) -> None:
        if not storage.exists(self._path("failure")):
            return
        failure = msgspec.convert(storage.read_json(self._path("failure")), _Failure)
        kinds = {kind.__name__: kind for kind in _ERROR_KINDS}
        raise kinds[failure.kind](failure.message)

    def _path(self, name: str) -> str:
        return storage.join(runs_folder(self.out), self.name, name)


@dataclass(frozen=True)
class Continuation:
    """The orders of the job after an array: the call to make, and how the array's stage stood before it."""

    run: SlurmRun
    again: Callable[..., object]
    stage: str = ""
    pending_tasks: int = 0
    attempt: int = 1


current_continuation: ContextVar[Continuation | None] = ContextVar("continuation", default=None)  # Set in such a job.


def split_options(options: str) -> list[str]:
    """The words of --sbatch-options."""
    try:
        words = shlex.split(options)
    except ValueError as error:
        raise UsageError(f"--sbatch-options: {str(error).lower()}. Quote its values as in a shell.") from None
    for word in words:
        for long_form, short_form in _RESERVED.items():
            if word.partition("=")[0] == long_form or word[:2] == short_form:
                raise UsageError(f"--sbatch-options cannot hold {long_form}, as datakit runs the jobs. Leave it out.")
    return words


def sbatch(*options: str) -> str:
    """Returns the job's id."""
    printed = _call(["sbatch", *options, "--parsable"], way_out="Check --sbatch-options and the cluster")
    last_line = printed.rpartition("\n")[2]
    return last_line.partition(";")[0]


def is_queued(job_name: str) -> bool:
    words = ["squeue", "--all", "--noheader", "--format=%i", f"--name={job_name}"]
    return bool(_call(words, way_out="Check the cluster"))


def _call(words: list[str], way_out: str) -> str:
    # A default filter or width from the user's environment could hide the run's jobs.
    env = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    try:
        done = subprocess.run(words, env=env, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    except OSError as error:
        raise Stopped(f"{words[0]} cannot be run ({error.strerror}). Run this where Slurm is installed.") from None
    if done.returncode:
        raise Stopped(f"{words[0]} failed ({' '.join(done.stderr.split())}). {way_out}.")
    return done.stdout.strip()


class Slurm(Executor):
    def __init__(self, job: Job) -> None:
        self._workers = job.settings.workers
        self._options = split_options(job.settings.sbatch_options)
        continuation = current_continuation.get()
        self.is_continuation = continuation is not None
        self._before = continuation or self._begin(job)
        self._run = self._before.run

    @classmethod
    def start(cls, job: Job) -> "Slurm":
        return cls(job)

    @staticmethod
    def check_idle(job: Job) -> None:
        continuation = current_continuation.get()
        if continuation:
            if not storage.exists(continuation.run.owner_file):
                raise Stopped(f"{job.out}: another run has taken this folder over.")
            return
        for name in storage.list_names(runs_folder(job.out)):
            if not _is_known_to_be_queued(name):
                continue
            if job.settings.executor == "slurm" and not job.settings.overwrite:
                raise Detached(functools.partial(follow, SlurmRun(job.out, name), is_ours=False))
            raise Busy(
                f"{job.out}: another datakit run is writing here, as Slurm jobs. "
                f"Wait for it, or end it with: scancel --name {shlex.quote(name)}"
            )

    @staticmethod
    def cancel_earlier(job: Job) -> None:
        if not current_continuation.get():
            storage.remove(runs_folder(job.out))

    def execute(self, stage: str, assignments: Sequence[Assignment], finished: Finished) -> None:
        run = self._run
        run.raise_saved_failure()
        attempt = self._attempt(stage, len(assignments))
        if not self.is_continuation:
            storage.write_bytes(run.owner_file, b"")
        os.makedirs(os.path.dirname(run.log_file), exist_ok=True)
        sizes = {posixpath.basename(each.receipt_file): int(each.task.size) for each in assignments}
        run.save_stage(Stage(stage, sizes))

        # The tasks outlive this process and its lock, so they look for the Slurm run's owner file instead.
        assignments = [dataclasses.replace(each, owner_file=run.owner_file) for each in assignments]
        job_count = self._job_count(assignments)
        shares = [pickle.dumps(assignments[index::job_count]) for index in range(job_count)]
        array = self._submit(shares, f"--array=0-{job_count - 1}")
        continuation = dataclasses.replace(self._before, stage=stage, pending_tasks=len(assignments), attempt=attempt)
        self._submit(continuation, f"--dependency=afterany:{array}")
        raise Detached(functools.partial(follow, run, is_ours=True))

    def _begin(self, job: Job) -> Continuation:
        """Check that jobs can be submitted, and name the run."""
        if not shutil.which("sbatch"):
            raise DatakitError("sbatch is not installed here. Run this on a Slurm login node, or use --executor local.")
        sbatch(*self._options, "--test-only", "--wrap=true")
        name = f"datakit-{job.command}-{os.urandom(4).hex()}"
        return Continuation(SlurmRun(job.out, name), job.again)

    def _attempt(self, stage: str, pending_tasks: int) -> int:
        """Which array in a row this is for the same tasks. Raises if there have been too many."""
        if stage != self._before.stage or pending_tasks != self._before.pending_tasks:
            return 1
        if self._before.attempt == _MOST_ATTEMPTS:
            raise Stopped(
                f"Slurm's jobs ended {_MOST_ATTEMPTS} times without finishing a {stage} task. Give them more --mem or "
                "--time in --sbatch-options, then run the same command again: finished tasks are kept."
            )
        return self._before.attempt + 1

    def _job_count(self, assignments: Sequence[Assignment]) -> int:
        total_bytes = sum(each.task.size for each in assignments)
        wanted = self._workers or min(total_bytes // _BYTES_FOR_EACH_JOB + 1, _MOST_JOBS)
        return min(wanted, len(assignments), _ARRAY_LIMIT)

    def _submit(self, orders: list[bytes] | Continuation, option: str) -> str:
        run = self._run
        words = [sys.executable, "-P", "-m", _JOB_MODULE, run.out, run.name, run.save_orders(orders)]
        return sbatch(
            *self._options,
            option,
            f"--job-name={run.name}",
            f"--output={run.log_file.replace('%', '%%')}",
            "--open-mode=append",
            f"--wrap=exec {shlex.join(words)}",
        )


def _is_known_to_be_queued(name: str) -> bool:
    try:
        return is_queued(name)
    except Stopped:  # Its jobs are voided instead, so that a cluster that is down or far away blocks nothing.
        return False


class HandedOn(BaseException):
    """Ends a continuation that has submitted the next jobs. It must not wait for them, and hold its node meanwhile."""


def follow(run: SlurmRun, is_ours: bool) -> bool:
    """False if the jobs were another command's and leave the output unfinished, so that this one resumes it."""
    if current_continuation.get():
        raise HandedOn
    verb = "Submitted" if is_ours else "Following the"
    to_end = f"scancel --name {run.name}"
    log.info("%s Slurm jobs named %s. They go on if this command ends; to end them, run: %s", verb, run.name, to_end)
    try:
        _show_progress(run)
    except BaseException:
        log.warning("The Slurm jobs go on. To end them, run: %s", to_end)
        raise

    lines = _log_lines(run)
    if MANIFEST in storage.list_names(run.out):  # A listing makes an NFS client look again.
        for line in lines[-_WARNINGS_SHOWN:]:
            log.warning("%s", line.removeprefix(WARNING_LABEL))
        storage.remove(run.log_file)
        return True
    if not is_ours:
        return False
    errors = [line.removeprefix(ERROR_LABEL) for line in lines if line.startswith(ERROR_LABEL)]
    if errors:
        raise DatakitError(f"{errors[-1]} (The jobs' log is {run.log_file})")
    raise DatakitError(
        f"{run.out}: its Slurm jobs were cancelled, or ended early (see {run.log_file}). "
        "Finished tasks are kept: run the same command again to resume."
    )


def _show_progress(run: SlurmRun) -> None:
    """Show each stage's progress, from its receipts, until the queue has none of the jobs."""
    started = time.monotonic()
    while True:
        stage = run.load_stage()
        unfinished = dict(stage.sizes)
        with progress(stage.name, sum(unfinished.values()), 0) as advance:
            while run.load_stage() == stage:
                saved = storage.list_names(receipts.stage_folder(run.out, stage.name))
                advance(sum(unfinished.pop(name, 0) for name in saved))
                pause = _SHORTEST_PAUSE_SECONDS + (time.monotonic() - started) * _PAUSE_GROWTH
                time.sleep(min(pause, _LONGEST_PAUSE_SECONDS))
                if _has_ended(run):
                    return


def _has_ended(run: SlurmRun) -> bool:
    try:
        return not is_queued(run.name)
    except Stopped as error:
        log.warning("%s Still waiting.", error)
        return False


def _log_lines(run: SlurmRun) -> list[str]:
    """Each distinct line of the jobs' log."""
    try:
        text = Path(run.log_file).read_text(errors="replace")
    except OSError:
        return []
    lines = [line.strip() for line in text.split("\n")]
    return list(dict.fromkeys(line for line in lines if line))
