"""Starting, resuming and finishing a run in an output folder.

The folder gets `run.json` first, then each task's files and its receipt, and the manifest last. The receipts and the
scratch files are in `.datakit/`, which is removed once the manifest is there.
"""

import contextlib
import logging
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

from datakit import storage
from datakit.errors import DatakitError, InputChanged, UsageError
from datakit.runtime import folder, receipts
from datakit.runtime.executors import table
from datakit.runtime.executors.base import Detached, Job
from datakit.runtime.executors.local import Local
from datakit.runtime.identity import IDENTITY, Identity, saved_identity
from datakit.runtime.lock import locked
from datakit.runtime.ownership import check_ownership, has_receipts
from datakit.runtime.settings import RunSettings
from datakit.runtime.stages import Run
from datakit.runtime.stopping import ending_on_sigterm, explaining_failures
from datakit.runtime.tasks import NothingToKeep, Stopped, check_owner
from datakit.shards.manifest import Manifest
from datakit.shards.names import MANIFEST, WORK
from datakit.shards.output import open_output, write_manifest
from datakit.shards.side_files import check_side_files

log = logging.getLogger("datakit")

_INPUT_CHANGED = "input-changed"  # A scratch file that says why the last attempt stopped.

Work = Callable[[Run], Manifest]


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
        check_ownership(out)
        is_finished = not _starts_afresh(job, identity) and _is_finished(out, identity)
        if is_finished and not storage.exists(storage.join(out, WORK)):
            manifest = _checked_manifest(out)
            log.info("%s is up to date.", out)
            return manifest
        while not _attempt(out, job, identity, work):
            log.info("%s: its earlier jobs have ended without finishing it.", out)
        return _checked_manifest(out) if is_finished else open_output(out).manifest


def run_in_scratch(
    scratch: str, settings: RunSettings, command: str, work: Callable[[Run], Any], again: Callable[..., object]
) -> Any:
    """A run that makes no output, only a result of JSON values. `scratch` is a new folder, for the caller to remove."""
    job = Job(scratch, settings, command, again)
    result_file = storage.join(scratch, MANIFEST)  # By this name, an executor knows that a run has finished.
    with explaining_failures(scratch):
        try:
            with locked(scratch) as owner_file, contextlib.closing(table.start(job)) as executor:
                storage.write_json(result_file, work(Run(scratch, settings, executor, owner_file)))
        except Detached as detached:
            detached.wait()
        return storage.read_json(result_file)


@contextlib.contextmanager
def temporary_run(workers: int | None = 1, seed: int = 0) -> Iterator[Run]:
    """A run on this machine that keeps nothing. With one worker, its tasks run in this process."""
    with tempfile.TemporaryDirectory(prefix="datakit-") as out, contextlib.closing(Local(workers)) as executor:
        yield Run(out, RunSettings(workers=workers, seed=seed), executor, owner_file=out)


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
    has_begun = is_finished or has_receipts(out)
    earlier = saved_identity(out)  # Read last, since a run that begins meanwhile writes it first.
    if earlier:
        problem = identity.difference(earlier)
    elif has_begun:
        problem = f"its {IDENTITY} is lost or damaged"
    else:
        problem = None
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
        table.check_idle(job)  # Also before locking, so as not to keep one of those jobs from the lock.
        with folder.removing_if_empty(out), locked(out) as owner_file:
            table.check_idle(job)
            if _starts_afresh(job, identity) or not _is_finished(out, identity):
                _write(job, identity, work, owner_file)
            folder.clear_work(out)
    except Detached as detached:
        return detached.wait()
    return True


def _write(job: Job, identity: Identity, work: Work, owner_file: str) -> None:
    # The executor is started first, so that one that cannot start costs no earlier output.
    with contextlib.closing(table.start(job)) as executor:
        table.cancel_earlier(job)
        if _starts_afresh(job, identity):
            if not job.settings.overwrite:
                log.info("Starting afresh, since the inputs have changed.")
            folder.clear(job.out, identity.splits)
        storage.remove(storage.join(job.out, WORK, _INPUT_CHANGED))
        folder.remove_half_written(job.out, identity.splits)
        if saved_identity(job.out) is None:
            identity.save(job.out)

        manifest = _run_stages(Run(job.out, job.settings, executor, owner_file), identity, work)

        folder.remove_half_written(job.out, identity.splits)
        check_owner(job.out, owner_file)
        folder.remove_other_shards(job.out, identity.splits, manifest.shards)
        manifest.command = identity.command
        manifest.settings = identity.settings
        write_manifest(job.out, manifest)


def _run_stages(run: Run, identity: Identity, work: Work) -> Manifest:
    try:
        return work(run)
    except (Stopped, storage.StorageError):
        raise
    except InputChanged as error:
        if run.is_worth_resuming():
            storage.write_bytes(run.scratch(_INPUT_CHANGED), b"")
        else:
            folder.clear(run.out, identity.splits)
        raise InputChanged(
            f"{error} Once the inputs are at rest, run the same command again: "
            "it resumes if they are as they were, and starts afresh if not."
        ) from None
    except DatakitError as error:
        # With nothing to resume, leave nothing that would make the corrected command need --overwrite.
        if isinstance(error, NothingToKeep) or not run.is_worth_resuming():
            folder.clear(run.out, identity.splits)
        raise
