"""`verify`: check an output against its manifest and, on request, against its sources."""

import functools
import os
import posixpath
import tempfile
from typing import Any

import msgspec

from datakit import storage
from datakit.commands.settings import VerifySettings
from datakit.errors import DatakitError, UsageError
from datakit.runtime.run import DataRun, run_in_scratch
from datakit.runtime.settings import RunSettings
from datakit.settings import parse
from datakit.shards.output import Output, TokenOutput, open_output
from datakit.sources.corpus import Paths, source_list
from datakit.verifying.tasks import Findings, Verifier

_SMALL_BYTES = 4 << 20  # Such an output is checked before a second process has started.


def verify(folder: str | os.PathLike[str], source: bool | Paths = False, **settings: Any) -> dict[str, int]:
    """Check an output, and return how much was checked. Raises a DatakitError that names each damaged file.

    With `source=True`, also rebuild every kept document and compare it with the sources that the manifest names.
    Give their paths instead if they have moved. The keywords are the command's flags.
    """
    given = parse(VerifySettings, settings)
    output = open_output(folder)
    moved = [] if isinstance(source, bool) else source_list([source])
    if source is not False and not isinstance(output, TokenOutput):
        raise DatakitError(f"{folder}: holds documents, not tokens, so nothing is rebuilt. Leave out --source.")
    if moved and isinstance(output, TokenOutput) and len(output.manifest.inputs) > 1:
        raise UsageError(f"{output.folder}: was packed from several inputs. Verify each with its own sources.")

    # A cluster's tasks may run in other folders.
    place = output.folder if given.executor == "local" else storage.absolute(output.folder)
    verifier = Verifier(place, _new_scratch(given, place), rebuilds=source is not False, has_moved=bool(moved))
    try:
        verifier.open()
        findings = _run(verifier, moved, _run_settings(given, output))
    finally:
        Verifier.forget()
        storage.remove(verifier.scratch)
    if findings.problems:
        others = findings.problem_count - len(findings.problems)
        raise DatakitError("\n".join([*findings.problems, *([f"And {others:,} more."] if others else [])]))

    shards = output.manifest.shards
    checked = {
        "shards": len(shards),
        "rows": sum(shard.rows for shard in shards),
        "tokens": sum(shard.tokens for shard in shards),
    }
    if verifier.rebuilds:
        checked["documents"] = findings.counts.get("documents", 0)
    return checked


def _run(verifier: Verifier, moved: list[Any], settings: RunSettings, overwrite: bool = False) -> Findings:
    """A cluster's jobs call this again, with the keyword `overwrite` that every command has."""

    def work(run: DataRun) -> Any:
        return msgspec.to_builtins(verifier.verify(run, moved))

    again = functools.partial(_run, verifier, moved, settings)
    return msgspec.convert(run_in_scratch(verifier.scratch, settings, "verify", work, again), Findings)


def _run_settings(given: VerifySettings, output: Output) -> RunSettings:
    workers = given.workers
    is_small = sum(shard.bytes for shard in output.manifest.shards) < _SMALL_BYTES
    if output.folder.startswith("memory://"):
        if given.executor != "local":
            raise UsageError(f"{output.folder}: only this process can see it. Choose --executor local.")
        workers = 1
    elif is_small and given.executor == "local":
        workers = workers or 1
    settings = RunSettings(workers=workers, executor=given.executor, sbatch_options=given.sbatch_options)
    settings.warn_of_unused()
    return settings


def _new_scratch(given: VerifySettings, folder: str) -> str:
    default = tempfile.gettempdir() if given.executor == "local" else posixpath.dirname(folder)
    parent = storage.absolute(storage.normalize(given.scratch or default))
    return storage.join(parent, f"datakit-verify-{os.urandom(6).hex()}")
