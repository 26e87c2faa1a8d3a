"""A resumable run in an output folder: stages of tasks, then the manifest."""

import contextlib
import dataclasses
import errno
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from datakit import storage
from datakit.errors import DatakitError
from datakit.jobs import folder, local
from datakit.jobs.folder import RECEIPTS, Identity
from datakit.jobs.lock import locked
from datakit.jobs.progress import progress
from datakit.jobs.settings import RunSettings
from datakit.jobs.tasks import Task
from datakit.shards.manifest import MANIFEST, WORK, write_manifest

Manifest = dict[str, Any]
log = logging.getLogger("datakit")


class NothingToKeep(DatakitError):
    """Ends a run and removes all that it wrote."""


class Run:
    def __init__(self, out: str, settings: RunSettings) -> None:
        self.out = out if storage.is_url(out) else os.path.abspath(out)  # Tasks may run in other folders.
        self.settings = settings

    def scratch(self, *names: str) -> str:
        """A path for a file that lasts until the run has finished."""
        return storage.join(self.out, WORK, *names)

    def stage(self, name: str, tasks: Sequence[Task]) -> list[Any]:
        """The results of these tasks, in order. Only those without a receipt run."""
        receipts = set(storage.list_names(self.scratch(RECEIPTS, name)))
        tasks = [dataclasses.replace(t, receipt=self.scratch(RECEIPTS, name, f"{i}.json")) for i, t in enumerate(tasks)]
        results = {i: storage.read_json(task.receipt) for i, task in enumerate(tasks) if f"{i}.json" in receipts}
        pending = [i for i in range(len(tasks)) if i not in results or not self._intact(results[i])]
        if pending:
            if len(pending) < len(tasks):
                log.info("Resuming: %d of %d %s tasks are done.", len(tasks) - len(pending), len(tasks), name)
            total = sum(task.size for task in tasks)
            with (
                progress(name, total, total - sum(tasks[i].size for i in pending)) as advance,
                contextlib.closing(self._execute([tasks[i] for i in pending])) as finished,
            ):
                for position, result in finished:
                    results[pending[position]] = result
                    advance(tasks[pending[position]].size)
        return [results[i] for i in range(len(tasks))]

    def _execute(self, tasks: Sequence[Task]) -> Any:
        return local.execute(tasks, self.settings.workers)

    def _intact(self, result: Any) -> bool:
        """Whether the shards that a receipt lists are still there, whole."""
        paths = {storage.join(self.out, shard["file"]): shard["bytes"] for shard in result.get("shards", ())}
        return all(storage.exists(path) and storage.size(path) == size for path, size in paths.items())


def run_job(out: str, settings: RunSettings, identity: Identity, work: Callable[[Run], Manifest]) -> Manifest:
    """Start, resume or leave alone the run in `out`. `work` runs its stages and returns the manifest's contents."""
    with _explaining(out):
        folder.check_ownership(out)
        if not settings.overwrite and _is_finished(out, identity) and not storage.exists(storage.join(out, WORK)):
            log.info("%s is up to date.", out)
            return storage.read_json(storage.join(out, MANIFEST))
        created = folder.missing_folders(out)
        with locked(out):
            if settings.overwrite:
                folder.clear(out)
            if not _is_finished(out, identity):
                _work(Run(out, settings), identity, work, created)
            storage.remove(storage.join(out, WORK))
        return storage.read_json(storage.join(out, MANIFEST))


def _is_finished(out: str, identity: Identity) -> bool:
    """Raises if the folder belongs to a run with other settings or inputs."""
    earlier, finished = folder.saved_identity(out), storage.exists(storage.join(out, MANIFEST))
    begun = finished or storage.exists(storage.join(out, WORK, RECEIPTS))
    difference = identity.difference(earlier) if earlier else f"its {folder.IDENTITY} is lost" if begun else None
    if difference:
        raise DatakitError(f"{out}: {difference}. Add --overwrite to replace it, or choose another --out.")
    return finished


def _work(run: Run, identity: Identity, work: Callable[[Run], Manifest], created: list[str]) -> None:
    folder.sweep(run.out, identity.splits)
    if not storage.exists(storage.join(run.out, folder.IDENTITY)):
        identity.save(run.out)
    try:
        manifest = work(run)
    except DatakitError as error:
        # With nothing to resume, leave nothing that would make the corrected command need --overwrite.
        stages = [name for name in storage.list_names(run.scratch(RECEIPTS)) if name != "scan"]
        if isinstance(error, NothingToKeep) or not stages:
            folder.clear(run.out)
            storage.remove(run.scratch())
            for path in created:
                with contextlib.suppress(OSError):
                    os.rmdir(path)
        raise
    folder.sweep(run.out, identity.splits)
    write_manifest(run.out, {"command": identity.command, "settings": identity.settings, **manifest})


@contextlib.contextmanager
def _explaining(out: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        raise DatakitError(
            f"{error.filename or out}: {error.strerror or error}. {'Free some space' if full else 'Mend that'}, "
            "then run the same command again: finished tasks are kept."
        ) from None
