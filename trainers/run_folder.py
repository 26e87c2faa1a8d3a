"""A run's folder: what a trainer may write there, and what it may replace. Only rank 0 uses it.

The marker run.json lists each file that the run wrote. No other file is ever removed.
"""

import os
import re
from pathlib import Path
from typing import Any

import msgspec

from datakit import storage
from datakit.errors import DatakitError
from datakit.runtime.folders import Folder
from datakit.shards import document_list
from datakit.shards.output import DOCUMENTS, TokenOutput
from datakit.trainers import checkpoint
from datakit.trainers.checkpoint import CHECKPOINTS, STATE, CheckpointState

FINAL = "final"
ADAPTER = "adapter"
INITIAL_MODEL = "initial-model"  # The weights of a checkpoint that was given as --model.
METRICS = "metrics.jsonl"
LOG = "train.log"
TENSORBOARD = "tensorboard"
_MARKER = "run.json"
WRITES = (_MARKER, CHECKPOINTS, FINAL, ADAPTER, INITIAL_MODEL, DOCUMENTS, METRICS, LOG, TENSORBOARD)

# What the trainers of datakit 0.1 wrote in a checkpoint or a model's folder. Their marker lists no files.
_UNLISTED_FILE = re.compile(
    r"(checkpoints/step-\d+|final|adapter|initial-model)/"
    r"((shards|adapter|deepspeed|arrays|nxd)/.+|(model(-\d+-of-\d+)?|adapter_model|rank-\d+)\.safetensors|"
    r"(state|scaler|zero|optimizer|ranks|(\w+_)?config|tokenizer|\w*formats|model\.safetensors\.index)\.json|"
    r"training\.pt|tokenizer\.model|README\.md|(zero_to_fp32|tokenization_saved)\.py)"
)


class RunRecord(msgspec.Struct):
    datakit_run: str  # The run's id, which lasts across resumes.
    final_step: int | None = None  # The step whose weights are in final/.
    # For `datakit inspect`: the flags that choose the batches, and the Loader's state.
    settings: dict[str, Any] = {}
    loader: dict[str, Any] = {}
    unlisted: list[str] = []  # The data folders, of this stage and earlier ones, that have no list of documents.


class RunFolder(Folder[RunRecord]):
    def __init__(self, path: str) -> None:
        super().__init__(storage.normalize(path), _MARKER, RunRecord)

    def check_usable(self) -> None:
        """Refuse another program's folder, and one with a model that a new run would replace."""
        self.check(name for name in WRITES if name != TENSORBOARD)
        has_model = any(Path(self.path).glob(f"{FINAL}/*.safetensors")) or storage.exists(f"{self.path}/{ADAPTER}")
        if has_model and not checkpoint.saved_steps(self.path):
            raise DatakitError(
                f"{self.path}: holds a trained model, and no checkpoint to go on from. A new run would replace that "
                "model. Choose another --out, or move the model away."
            )

    def claim(self) -> RunRecord:
        """Mark the folder as a run's."""
        record = self.record() or RunRecord(os.urandom(8).hex())
        self.save(record)
        if not self.files():
            names = [path.relative_to(self.path).as_posix() for name in WRITES for path in self._files_in(name)]
            names.sort(key=lambda name: name.endswith(STATE))  # Listed last, it is removed first.
            self.register(METRICS, LOG, *filter(_UNLISTED_FILE.fullmatch, names))
        return record

    def note(self, **changes: Any) -> None:
        self.save(msgspec.structs.replace(self.claim(), **changes))

    def _files_in(self, name: str) -> list[Path]:
        return [path for path in Path(self.path, name).rglob("*") if path.is_file()]

    def list_documents(self, data: list[TokenOutput], split: str, earlier_model: str | None) -> None:
        """Keep the list of the documents that the model is trained on, here and in earlier runs, for `datakit eval`."""
        self.remove(DOCUMENTS)
        for output in data:
            self.register(*document_list.copy(output.folder, self.path, output.fingerprint(split), split))
        unlisted = [output.folder for output in data if not document_list.files(output.folder)]
        earlier = run_of(earlier_model) if earlier_model else None
        record = RunFolder(earlier).record() if earlier else None
        if earlier and record and not os.path.samefile(earlier, self.path):
            self.register(*document_list.copy(earlier, self.path, "earlier"))
            unlisted += record.unlisted if record.settings else [earlier]  # A run of datakit 0.1 kept no list.
        self.note(unlisted=unlisted)

    def has_final_of(self, step: int) -> bool:
        record = self.record()
        if record is None or record.final_step != step:
            return False
        return all(storage.exists(f"{self.path}/{file}") for file in self.files(FINAL) | self.files(ADAPTER))

    def commit_final(self, step: int) -> None:
        self.note(final_step=None)
        self.commit(FINAL, last=["config.json"])
        self.note(final_step=step)

    def commit_checkpoint(self, step: int, state: CheckpointState, keep_last: int) -> None:
        storage.write_json(os.path.join(self.staging, STATE), msgspec.to_builtins(state))
        self.commit(checkpoint.name_of(step), last=[STATE])
        if keep_last:
            for old in checkpoint.saved_steps(self.path)[:-keep_last]:
                if old != state.best_step:
                    self.remove(checkpoint.name_of(old))


def run_of(model: str) -> str | None:
    """The folder of the run that wrote this final model, adapter or checkpoint, to judge by its path."""
    path = Path(model).expanduser().resolve()
    if path.parent.name == CHECKPOINTS:
        return str(path.parents[1])
    return str(path.parent) if path.name in (FINAL, ADAPTER, INITIAL_MODEL) else None
