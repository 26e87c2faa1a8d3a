"""adapt's --out: a trainer's folder, with the data and the report beside the model, and a record of what is done."""

import os
from pathlib import Path
from typing import Any

import msgspec

from datakit import storage
from datakit.adapting.report import Report
from datakit.errors import DatakitError, UsageError
from datakit.evaluation.scores import Answer
from datakit.runtime.folders import Folder
from datakit.trainers import checkpoint
from datakit.trainers.run_folder import ADAPTER, FINAL, RunFolder, RunRecord

_PREDICTIONS = "predictions.jsonl"
_PAGE = "report.html"
_REPORT = "report.json"


class AdaptRecord(msgspec.Struct):
    """The settings with which the data is made, and those with which each later stage was finished."""

    data: dict[str, Any]
    trained: dict[str, Any] | None = None
    scored: dict[str, Any] | None = None


def as_saved(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings as they are read back from a record, with lists for tuples."""
    return dict(msgspec.json.decode(msgspec.json.encode(settings)))


class AdaptFolder(Folder[AdaptRecord]):
    """Its marker lists only the report's files. `clean`, `infill` and the trainer each keep track of their own."""

    def __init__(self, path: str) -> None:
        super().__init__(path, "adapt.json", AdaptRecord)
        self.clean = os.path.join(path, "clean")
        self.data = os.path.join(path, "data")
        self.final = os.path.join(path, FINAL)
        self.metrics = os.path.join(path, "metrics.jsonl")
        self.page = os.path.join(path, _PAGE)
        self.export = os.path.join(path, "gguf")  # Only named in the commands that serve the model.

    @property
    def has_checkpoint(self) -> bool:
        return checkpoint.latest(self.path) is not None

    @property
    def has_model(self) -> bool:
        return os.path.isfile(os.path.join(self.final, "config.json"))

    @property
    def has_training(self) -> bool:
        """Whether starting afresh would lose trained weights."""
        weights = (file for name in (FINAL, ADAPTER) for file in Path(self.path, name).glob("*.safetensors"))
        return self.has_checkpoint or any(weights)

    def check_outside(self, inputs: list[str]) -> None:
        """Starting afresh could remove an input that lies in here."""
        own = os.path.realpath(self.path)
        for path in filter(os.path.exists, map(os.path.expanduser, inputs)):
            if os.path.commonpath([own, os.path.realpath(path)]) == own:
                raise UsageError(f"--out {self.path} holds the input {path}. Choose another --out.")

    def check_same_data(self, earlier: AdaptRecord, new: AdaptRecord) -> None:
        for name in new.data | earlier.data:
            if earlier.data.get(name) != new.data.get(name):
                raise DatakitError(
                    f"{self.path}: was made with {name} {earlier.data.get(name, 'unset')}, not "
                    f"{new.data.get(name, 'unset')}. Add --overwrite to replace it, or choose another --out."
                )

    def start(self, record: AdaptRecord) -> None:
        self.save(record)
        # The folder often lies in the repository. Neither Git nor a later run should take its files for code.
        ignore_file = os.path.join(self.path, ".gitignore")
        if not os.path.exists(ignore_file):
            storage.write_bytes(ignore_file, b"*\n")

    def read_report(self) -> Report | None:
        """None if one of its files is missing, or it is damaged."""
        if not self.is_whole():
            return None
        try:
            return msgspec.json.decode(storage.read_bytes(os.path.join(self.path, _REPORT)), type=Report)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return None

    def write_report(self, report: Report, page: str, answers: list[Answer], record: AdaptRecord) -> None:
        with self.replacing(record, [_PREDICTIONS, _PAGE, _REPORT]) as staging:
            storage.write_bytes(os.path.join(staging, _PREDICTIONS), msgspec.json.Encoder().encode_lines(answers))
            storage.write_bytes(os.path.join(staging, _PAGE), page.encode())
            storage.write_json(os.path.join(staging, _REPORT), msgspec.to_builtins(report))

    def remove_report(self) -> None:
        self.register(_PREDICTIONS, _PAGE, _REPORT)  # The marker of release 0.1 lists no files.
        self.remove()

    def remove_training(self) -> None:
        """Remove the report and all that the trainer wrote. Its marker stays, since the user's files may stay too."""
        run = RunFolder(self.path)
        if run.record():
            run.claim()  # This lists the files of a run of release 0.1.
        listed = run.files()
        for path in [*Path(self.path).glob(f"{FINAL}/*.safetensors"), *Path(self.path).glob(f"{ADAPTER}/*")]:
            if path.relative_to(self.path).as_posix() not in listed:
                raise DatakitError(
                    f"{path}: datakit did not write it, and it would pass for the new model's. Move it away."
                )
        self.remove_report()
        if run.record():
            run.remove()
            run.save(RunRecord(os.urandom(8).hex()))
