"""Whether there is enough code, and the flags that follow from how much of it the time will cover."""

import logging
import math

import msgspec
import pyarrow.compute as pc
import pyarrow.parquet as pq

from datakit import storage
from datakit.adapting.request import Flags
from datakit.errors import DatakitError
from datakit.evaluation.comparing import FEWEST_FILES
from datakit.shards.output import Output
from datakit.sources.portions import VALIDATION
from datakit.sources.splits import TRAIN
from datakit.wording import counted

log = logging.getLogger("datakit")

_FEWEST_TRAINING_FILES = 5
_FEWEST_BYTES = 10_000
LITTLE_CODE = 200_000  # Bytes.

_BYTES_FOR_EXAMPLE = 1000  # As `--spans editor` samples a file, up to a limit for each.
_MOST_EXAMPLES_OF_FILE = 32
_SPEED_MARGIN = 2  # The speed is a guess, and a draw too many costs little.

_VALIDATIONS = 5
_MOST_STEPS_UNSAVED = 1000
_VALIDATION_SHARE = 0.05  # Of the rows that are trained on, for each validation. Reading one costs a third as much.
_FEWEST_VALIDATION_ROWS = 8
_MOST_VALIDATION_ROWS = 256


class Code(msgspec.Struct):
    """What cleaning has left."""

    training_files: int
    training_bytes: int
    held_out_files: int
    dropped: dict[str, int]


def measure_code(cleaned: Output) -> Code:
    files = {TRAIN: 0, VALIDATION: 0}
    size = 0
    for shard in cleaned.manifest.shards:
        files[shard.split] += shard.rows
        if shard.split == TRAIN:
            with storage.open_read(cleaned.path(shard.file)) as file:
                for batch in pq.ParquetFile(file).iter_batches(batch_size=256, columns=["content"]):
                    size += pc.sum(pc.binary_length(batch["content"])).as_py()
    return Code(files[TRAIN], size, files[VALIDATION], cleaned.manifest.dropped)


def check_enough(code: Code) -> None:
    found = f"{counted(code.training_files, 'file')} with {counted(code.training_bytes, 'byte')}"
    if code.training_files < _FEWEST_TRAINING_FILES or code.training_bytes < _FEWEST_BYTES:
        dropped = ", ".join(f"{count:,} {reason}" for reason, count in code.dropped.items()) or "none"
        raise DatakitError(
            f"There is too little code to learn from: {found} to train on ({code.held_out_files:,} held out; dropped: "
            f"{dropped}). The least is {_FEWEST_TRAINING_FILES} files and {_FEWEST_BYTES:,} bytes, and a gain takes "
            "far more. Add related repositories as further sources, or use the base model as it is."
        )
    if not code.held_out_files:
        raise DatakitError(
            f"There is too little code to score on: none of the {code.training_files:,} files is held out. "
            "Add related repositories as further sources, or raise --valid-fraction."
        )
    if code.held_out_files < FEWEST_FILES:
        log.warning(
            f"With only {counted(code.held_out_files, 'file')} held out, the report cannot tell a gain from chance. "
            f"That takes {FEWEST_FILES}: add sources or raise --valid-fraction, with --overwrite."
        )
    if code.training_bytes < LITTLE_CODE:
        log.warning(f"There are only {found} to train on. Expect the model to learn little of this code.")


def choose_draws(code: Code, rows_in_time: float, epochs: float) -> int:
    """One for each epoch that the time may allow, so that each has other examples. An example fills about a row."""
    examples = min(code.training_bytes / _BYTES_FOR_EXAMPLE, code.training_files * _MOST_EXAMPLES_OF_FILE)
    return max(math.ceil(min(_SPEED_MARGIN * rows_in_time / examples, epochs)), 1)


def pace(steps: int, rows_in_step: int) -> Flags:
    """Validate and save a few times in so many steps, at a small share of the time."""
    every = math.ceil(steps / _VALIDATIONS)
    rows = round(_VALIDATION_SHARE * steps * rows_in_step)
    return {
        "eval_every": every,
        "save_every": min(every, _MOST_STEPS_UNSAVED),
        "eval_rows": min(max(rows, _FEWEST_VALIDATION_ROWS), _MOST_VALIDATION_ROWS),
    }
