"""`adapt`: a repository and a base model in, a completion model and a report on it out."""

import logging
import os
from typing import TYPE_CHECKING, Any

import msgspec

from datakit import storage
from datakit.adapting.folder import AdaptFolder, AdaptRecord, as_saved
from datakit.adapting.settings import read_flags
from datakit.errors import UsageError, require
from datakit.sources.arguments import Paths, source_list

if TYPE_CHECKING:
    from datakit.adapting.stages import Stages

log = logging.getLogger("datakit")

_NEEDED = ("torch", "transformers", "accelerate", "peft", "rapidfuzz")


def adapt(*sources: Paths, **settings: Any) -> dict[str, Any]:
    """Fine-tune a model to complete the sources' code, compare it with its base, and return what report.json holds.

    The keywords are the flags of `datakit adapt`: `datakit.adapt("src", model="Qwen/Qwen2.5-Coder-1.5B", out="run")`.
    The same call goes on with a run that was stopped.
    """
    flags = read_flags(settings)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UsageError("adapt trains on one device. Start it without a launcher, or run the ddp trainer yourself.")
    given = source_list(sources) or ["."]
    paths = [source for source in given if isinstance(source, str)]
    folder = AdaptFolder(flags.out)
    folder.check_outside([*paths, flags.model])
    folder.check()
    for module in _NEEDED:
        require(module, "ddp,eval")
    from datakit.adapting.stages import Stages

    stages = Stages(flags, given)
    places = [os.path.abspath(path) if os.path.exists(path) else path for path in paths]
    new = AdaptRecord(as_saved({"the sources": ascii(places), **flags.data_settings()}))
    try:
        with folder.locked():
            earlier = folder.record()
            goes_on = earlier is not None and folder.has_training and not flags.overwrite
            if earlier and goes_on:
                folder.check_same_data(earlier, new)
            stages.announce()
            if not goes_on:
                _start_afresh(folder, new, stages)
            return dict(msgspec.to_builtins(stages.run(folder)))
    except OSError as error:
        raise storage.explain(folder.path, error) from None


def _start_afresh(folder: AdaptFolder, record: AdaptRecord, stages: "Stages") -> None:
    """An earlier model is removed only after the new run has made its data and taken a step in a scratch folder."""
    stages.check_time()
    if folder.has_training:
        log.info(f"Trying the new run for one step, before the model in {folder.path} is replaced.")
        folder.clear_staging()
        stages.rehearse(AdaptFolder(folder.staging))
        folder.clear_staging()
    if folder.record():
        folder.remove_training()
    folder.start(record)
