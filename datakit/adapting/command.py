"""`adapt`: a repository and a base model in, a completion model and a report on it out."""

import os
from typing import Any

from datakit import storage
from datakit.adapting.advice import advising
from datakit.adapting.folder import AdaptFolder, Record, as_saved
from datakit.adapting.request import Request, read_request
from datakit.commands.settings import CleanCommand
from datakit.errors import DatakitError, UsageError, require
from datakit.settings import build
from datakit.sources import notes
from datakit.sources.arguments import Paths, source_list
from datakit.sources.discovery import discover

_NEEDED = ("torch", "transformers", "accelerate", "peft", "rapidfuzz")


def adapt(*sources: Paths, **settings: Any) -> dict[str, Any]:
    """Fine-tune a model to complete the sources' code, compare it with its base, and return what report.json holds.

    The keywords are the flags of `datakit adapt`: `datakit.adapt("src", model="Qwen/Qwen2.5-Coder-1.5B", out="run")`.
    The same call goes on with a run that was stopped.
    """
    request = read_request(settings)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UsageError("adapt trains on one device. Start it without a launcher, or run the ddp trainer yourself.")
    given = source_list(sources) or ["."]
    paths = [source for source in given if isinstance(source, str)]
    folder = AdaptFolder(request.out)
    folder.check_outside([*paths, request.model])

    places = [os.path.abspath(path) if os.path.exists(path) else path for path in paths]
    new = Record(as_saved({"the sources": ascii(places), **request.data_settings()}))
    earlier = _record_to_go_on_with(folder, request, new)
    # People go on editing while a model trains. That must not cost them a run that was stopped.
    keeps_code = bool(earlier and not earlier.scored and folder.has_checkpoint and len(paths) == len(given))
    if paths and not earlier:
        with advising("clean"), notes.collecting():  # `clean` will say the notes.
            discover(paths, build(CleanCommand, request.clean).source, folder.path)

    for module in _NEEDED:
        require(module, "ddp,eval")
    from datakit.adapting.stages import Stages

    stages = Stages(request, folder)
    stages.announce()
    with folder.locked():
        if not earlier:
            folder.remove_stages()
            folder.save(new)
        stages.run(given, earlier or new, keeps_code)
        return dict(storage.read_json(folder.report))


def _record_to_go_on_with(folder: AdaptFolder, request: Request, new: Record) -> Record | None:
    """None to start afresh. Without --overwrite, that is only done where no training would be lost."""
    earlier = folder.read_record()
    if earlier is None or request.overwrite:
        return None
    changed = [name for name in new.data | earlier.data if earlier.data.get(name) != new.data.get(name)]
    if not changed:
        return earlier
    if not folder.has_checkpoint and not os.path.exists(folder.final):
        return None
    name = changed[0]
    raise DatakitError(
        f"{folder.path}: was made with {name} {earlier.data.get(name, 'unset')}, not {new.data.get(name, 'unset')}. "
        "Add --overwrite to replace it, or choose another --out."
    )
