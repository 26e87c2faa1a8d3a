"""The data of a run: its loaders for training and validation, and what a model must know of its tokenizer."""

import dataclasses
import logging
import math
import os
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
from tokenizers import Tokenizer

from datakit import storage
from datakit.errors import DatakitError
from datakit.examples.formats import Format
from datakit.loading.loader import Loader
from datakit.loading.mixes import check_alike, epoch_rows, parse_mix
from datakit.loading.rows import Batch
from datakit.shards.examples import IGNORED
from datakit.shards.output import TOKENIZER, TokenOutput, check_side_files, open_tokens
from datakit.trainers.ranks import Ranks
from datakit.trainers.settings import TrainSettings
from datakit.wording import counted, first_line

log = logging.getLogger(__name__)

VALIDATION_SPLITS = ("validation", "valid", "val", "dev", "test")


class TrainingData:
    """`outputs` are the folders of --data. `joined` stands for all, with the widest tokenizer and all formats."""

    def __init__(self, settings: TrainSettings, ranks: Ranks) -> None:
        self._settings = settings
        mix = parse_mix(settings.data)
        share = {"rank": ranks.data_rank, "world_size": ranks.data_size}
        self.loader = Loader(mix, settings.split, settings.global_batch_size, seed=settings.seed, **share)
        self.outputs = [open_tokens(folder) for folder in mix]
        self.row_shares = [weight / sum(mix.values()) for weight in mix.values()]
        self.is_mix = len(mix) > 1

        own_validation = [open_tokens(settings.eval_data)] if settings.eval_data else []
        for output in [*self.outputs, *own_validation]:
            check_side_files(output, only=TOKENIZER)
        widest = check_alike([*self.outputs, *own_validation])
        formats = []
        for output in self.outputs:
            formats += [format for format in output.manifest.formats if format not in formats]
        self.joined = dataclasses.replace(widest, manifest=msgspec.structs.replace(widest.manifest, formats=formats))

        self.validation_splits = _validation_splits(settings, own_validation or self.outputs)
        rows = (settings.eval_batch_size or settings.micro_batch_size) * ranks.data_size
        self._validation = {name: Loader(name, split, rows, **share) for name, split in self.validation_splits.items()}

    def check_mix_is_packed(self) -> None:
        for output in self.outputs:
            if self.is_mix and output.manifest.kind != "packed":
                raise DatakitError(
                    f"{output.folder}: is not packed. A weight is a share of the rows, so its half-empty rows would "
                    "get fewer tokens than its weight says. Run `datakit pack` on it, and mix the result."
                )

    def epochs_by_source(self, steps: int) -> dict[str, float]:
        """How many passes over each folder this stage makes in so many steps."""
        rows = steps * self._settings.global_batch_size
        sources = zip(self.outputs, self.row_shares, strict=True)
        return {output.folder: rows * share / epoch_rows(output, self._settings.split) for output, share in sources}

    def batch_settings(self) -> dict[str, Any]:
        """The flags that choose each step's rows, in a form that holds in any working directory."""
        mix = parse_mix(self._settings.data)
        data = []
        for output, weight in zip(self.outputs, mix.values(), strict=True):
            folder = output.folder if storage.is_url(output.folder) else os.path.abspath(output.folder)
            data.append(f"{folder}={weight}")
        return {"data": data} | {name: getattr(self._settings, name) for name in ("split", "global_batch_size", "seed")}

    def validation_batches(self) -> Iterator[tuple[str, Batch]]:
        """Each batch, with its folder."""
        for folder, loader in self._validation.items():
            for batch in loader.evaluation(self._settings.eval_rows):
                yield folder, batch

    def describe(self, steps: int) -> None:
        """Log what so many steps will read."""
        settings = self._settings
        loader = self.loader
        epochs = steps * settings.global_batch_size / loader.rows
        log.info(
            f"{counted(steps, 'step')} of {counted(settings.global_batch_size, 'row')} of {loader.seq_len} tokens: "
            f"{epochs:.3g} epochs of {counted(loader.rows, 'row')}"
        )
        earlier_rows = loader.rows_read(0)
        # The last batch of one epoch is filled from the next, which is not worth a warning.
        rows_before_last_step = loader.rows_read(steps - 1)
        epochs_by_source = self.epochs_by_source(steps)
        for source, output in enumerate(self.outputs):
            if not self.is_mix and not earlier_rows[source]:
                continue
            rows = epoch_rows(output, settings.split)
            epochs = epochs_by_source[output.folder]
            text = f"{output.folder}: {loader.token_shares[source]:.1%} of the tokens, {epochs:.3g} epochs"
            if earlier_rows[source]:
                text += f", going on after the {earlier_rows[source] / rows:.3g} epochs of earlier stages"
            log.info(text)
            if rows_before_last_step[source] > rows * output.manifest.draws:  # Each draw has new examples.
                log.warning(f"{output.folder} will repeat. If that is not meant, lower its weight or the steps.")
        for folder, split in self.validation_splits.items():
            log.info(f'Validating on the split "{split}" of {folder}')
        if settings.eval_every and not self.validation_splits and settings.eval_split != "none":
            log.warning("The data has no validation split. Make one with --valid-fraction, or give --eval-data.")


def _validation_splits(settings: TrainSettings, outputs: list[TokenOutput]) -> dict[str, str]:
    """The split to validate on, for each folder that has one."""
    if settings.eval_split == "none":
        return {}
    if settings.eval_split:
        wanted = [settings.eval_split]
    else:
        wanted = [split for split in VALIDATION_SPLITS if split != settings.split]
        if settings.eval_data:
            wanted.append("train")  # A folder made from validation files alone calls them that.
    found = {}
    for output in outputs:
        with_rows = {shard.split for shard in output.manifest.shards if shard.rows}
        present = [split for split in wanted if split in with_rows]
        if present:
            found[output.folder] = present[0]
    if not found and (settings.eval_split or settings.eval_data):
        outputs[0].shards(wanted[0])  # Raises, and names the splits that there are.
    return found


def trained_tokens(batch: Batch) -> int:
    return int(np.count_nonzero(batch["labels"] != IGNORED))


def fixed_shape(batch: Batch, *shape: int) -> Batch:
    """The rows as arrays of [*shape, seq_len], for a compiler that wants one shape. Untrained rows fill them up.

    In place of `labels` there are `targets`: for each token, the one that follows it.
    """
    rows, seq_len = batch["labels"].shape
    arrays = {name: batch[name] for name in ("input_ids", "position_ids", "segment_ids")}
    arrays["targets"] = np.roll(batch["labels"], -1, axis=1)  # A row's first label, which comes round, is ignored.
    filled = {name: array.take(range(math.prod(shape)), 0, mode="clip") for name, array in arrays.items()}
    filled["targets"][rows:] = IGNORED
    return {name: array.reshape(*shape, seq_len) for name, array in filled.items()}


def data_tokenizer(data: TokenOutput) -> Tokenizer:
    path = data.path(TOKENIZER, "tokenizer.json")
    try:
        return Tokenizer.from_buffer(storage.read_bytes(path))
    except (OSError, ValueError) as error:
        raise DatakitError(f"{path}: cannot be read ({first_line(error)}). Copy or make the data again.") from None


def sentinel_ids(data: TokenOutput) -> list[int]:
    """The special tokens of the infill formats or the chat template, and the end-of-text token. Plain text has none.

    Tokens that the model's vocabulary already had count too: a base model often has them, and never saw them.
    """
    manifest = data.manifest
    tokenizer = data_tokenizer(data)
    texts = set(manifest.tokenizer.added)
    for values in manifest.formats:
        texts.update(Format(**values).sentinels)
    if manifest.labels and not manifest.formats:
        template = str(storage.read_json(data.path(TOKENIZER, "tokenizer_config.json")).get("chat_template", ""))
        added_tokens = [token.content for token in tokenizer.get_added_tokens_decoder().values()]
        texts.update(text for text in added_tokens if text.strip() and text in template)
    ids = {number for text, number in tokenizer.get_vocab().items() if text in texts}
    if ids:
        ids.add(manifest.tokenizer.eos_id)
    return sorted(ids)
