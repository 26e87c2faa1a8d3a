"""The export of a model: the converter's file, and the clients' files beside it."""

import contextlib
import functools
import logging
import shutil
import tempfile
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from datakit import storage
from datakit.errors import DatakitError
from datakit.exporting.gguf import converter
from datakit.exporting.gguf.model import ServedModel, known_obstacles, serving_notes, trained_model
from datakit.exporting.gguf.serving import MODEL_FILE, client_files, serving_commands
from datakit.exporting.settings import ExportSettings
from datakit.exporting.writing import ExportFile, ExportPlan, ExportRecord, text_file, write_export
from datakit.shards.output import WORK

log = logging.getLogger("datakit")

_COPY_BYTES = 8 << 20
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin")


def export_model(folder: str, out: str, settings: ExportSettings) -> dict[str, Any]:
    model = trained_model(folder, settings.format)
    if not any(any(Path(folder).glob(pattern)) for pattern in _WEIGHTS):
        raise DatakitError(f"{folder}: has no weights. Name a finished run's final model, OUT/final.")
    obstacles = known_obstacles(model)
    if obstacles:
        raise DatakitError(" ".join(obstacles))
    checkout = converter.find_checkout(settings.llama_cpp)

    beside = None if storage.is_url(out) else storage.join(out, WORK)  # The system's temporary folder may be small.
    scratch = contextlib.ExitStack()

    @functools.cache
    def convert() -> Path:
        log.info("Converting %s with llama.cpp's converter", folder)
        temporary = scratch.enter_context(tempfile.TemporaryDirectory(prefix="datakit-", dir=beside))
        return converter.convert(checkout, model, Path(folder), Path(temporary))

    def check() -> None:
        convert()

    def write_model(file: storage.NewFile) -> None:
        with scratch, convert().open("rb") as source:
            shutil.copyfileobj(source, file, _COPY_BYTES)

    files = [ExportFile(MODEL_FILE, write_model)]
    files += [text_file(name, text) for name, text in client_files(model).items()]
    plan = ExportPlan([], files, check)
    with scratch:
        write_export(out, plan, ExportRecord("gguf", [_fingerprint(model)]), settings.overwrite)
    notes = serving_notes(model)
    for note in notes:
        log.warning("%s", note)
    return {
        "out": out,
        "to": "gguf",
        "files": plan.names,
        "format": model.format.name if model.format else None,
        "commands": serving_commands(model, out),
        "notes": notes,
    }


def _fingerprint(model: ServedModel) -> str:
    """The sizes and times of the model's files stand for their many gigabytes."""
    files = sorted(file for file in Path(model.name).iterdir() if file.is_file())
    states = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return xxhash.xxh3_64_hexdigest(msgspec.json.encode([states, model.format]))
