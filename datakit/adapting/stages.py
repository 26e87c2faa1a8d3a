"""The four stages of `adapt`, and the flags that follow from the device, the model and the amount of code."""

import contextlib
import functools
import gc
import logging
import math
import os
import re
import sys
import time
from collections.abc import Iterator
from typing import Any

import msgspec
import pyarrow.compute as pc
import pyarrow.parquet as pq

import datakit.trainers
from datakit.adapting.folder import AdaptFolder, AdaptRecord, as_saved
from datakit.adapting.page import render_page
from datakit.adapting.report import FEWEST_MASKS, CodeCounts, Gains, Report, judge, read_history, score_intervals
from datakit.adapting.settings import STAGES, AdaptSettings, Flags, StageFlags, duration
from datakit.commands.clean import clean
from datakit.commands.infill import infill
from datakit.errors import DatakitError, UsageError, require
from datakit.evaluation.model import Query, SavedModel
from datakit.evaluation.prompts import PrefixPrompting
from datakit.evaluation.scores import FEWEST_FILES
from datakit.evaluation.scoring import evaluate, open_models, source_masks
from datakit.evaluation.settings import EvalCommand, EvalSettings
from datakit.exporting.gguf import converter
from datakit.exporting.gguf.serving import next_commands
from datakit.inspecting.summary import summary
from datakit.loading.mixes import epoch_rows
from datakit.runtime.tasks import NothingToKeep
from datakit.settings import build, fields, flag
from datakit.shards.output import MANIFEST, open_output, open_tokens
from datakit.sources.corpus import TRAIN
from datakit.sources.portions import VALIDATION
from datakit.trainers import ddp
from datakit.trainers.export import prepare_repository
from datakit.trainers.model import DTYPES, skeleton
from datakit.trainers.plan import load_config
from datakit.trainers.ranks import best_precision, device_name
from datakit.trainers.settings import OutOfMemory, seconds, total_steps
from datakit.wording import aligned, counted

log = logging.getLogger("datakit")

# A CPU gets through so few tokens that only short rows and small batches give it enough steps.
_CPU_SEQ_LEN = 128
_CPU_BATCH_SIZE = 4
_GPU_SEQ_LEN = 2048
_GPU_BATCH_SIZE = 16

_LARGE_MODEL = 1e9  # Parameters.
_LR_OF_LARGE_MODEL = 2e-4
_LR_OF_SMALL_MODEL = 1e-3
_NEW_SENTINELS_LR_FACTOR = 10  # They start from nothing, and a short run must learn to stop at one.
_MIDDLES_FOR_NEW_FORMAT = 8
_SHAPING_FLAGS = ("middles", "format", "spans", "train_on")  # With one of these, the user has shaped the examples.

_FEWEST_TRAINING_FILES = 5
_FEWEST_TRAINING_BYTES = 10_000
_FEWEST_STEPS = 100  # Fewer are called too short to learn.
_VALIDATION_SHARES = (0.1, 0.3)  # Of the files that are not scored: the first share that gets a file.
_VALIDATIONS = 6
_VALIDATION_BATCHES = 16
_MOST_STEPS_UNSAVED = 1000

_LONGEST_LINE = 64  # Tokens.
_SHORTEST_ROW_WITH_SNIPPETS = 512  # In a shorter one hardly any fits, and picking them takes time.
_TRIAL_MASKS = 20


@contextlib.contextmanager
def _without_messages() -> Iterator[None]:
    """For a trial, whose messages the real stage will repeat."""
    earlier = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(earlier)


class Stages:
    """Making one checks the model and the flags, and writes nothing."""

    def __init__(self, flags: StageFlags, sources: list[Any]) -> None:
        self._flags = flags
        self._sources = sources
        (self._base,) = open_models(flags.model, EvalSettings())
        base = self._base.saved
        on_cpu = base.device.type == "cpu"

        usual_seq_len = _CPU_SEQ_LEN if on_cpu else _GPU_SEQ_LEN
        self._seq_len: int = flags.infill.get("seq_len") or min(usual_seq_len, base.positions or usual_seq_len)
        if base.positions and self._seq_len > base.positions:
            raise UsageError(
                f"{base.name} has {base.positions} positions, fewer than --seq-len {self._seq_len}. Lower it."
            )

        self._parameters = skeleton(load_config(base.name, flags.train.get("model_config", ()))).num_parameters()
        lr = _LR_OF_LARGE_MODEL if self._parameters > _LARGE_MODEL else _LR_OF_SMALL_MODEL
        batch_size = _CPU_BATCH_SIZE if on_cpu else _GPU_BATCH_SIZE
        self._train_flags: Flags = {"model": base.name, "lr": lr, "global_batch_size": batch_size} | flags.train
        self._trainer = build(ddp.Settings, self._train_flags | {"data": (flags.out,), "out": flags.out})
        self._training_seconds = seconds(flags.train["time_budget"])

        if on_cpu:
            _check_weights_fit(base.name, self._parameters * DTYPES[self._trainer.precision or "fp32"].itemsize)

        self._eval_flags: Flags = {"seq_len": self._seq_len, "precision": self._trainer.precision} | flags.eval
        if flags.eval["tasks"] == ("cursor",):
            self._eval_flags.setdefault("max_new_tokens", min(self._eval_flags["seq_len"] // 4, _LONGEST_LINE))
        if self._eval_flags["seq_len"] < _SHORTEST_ROW_WITH_SNIPPETS:
            self._eval_flags.setdefault("context", "none")
        elif "format" not in flags.infill:  # llama.vim sends snippets, however the model was trained.
            self._eval_flags.setdefault("context", "related")
        if "lang" in flags.clean:  # Without it, `eval` would pass over the prose that was asked for.
            self._eval_flags.setdefault("lang", flags.clean["lang"])

        self._serving_problems = converter.obstacles(base.name, flags.infill.get("format"))

    def announce(self) -> None:
        trainer = self._trainer
        device = self._base.saved.device
        method = f"LoRA of rank {trainer.lora_rank}" if trainer.lora_rank else "all weights"
        batch = f"{counted(trainer.global_batch_size, 'row')} of {self._seq_len:,} tokens in a step"
        length = counted(trainer.steps, "step") if trainer.steps else f"{trainer.epochs:g} epochs"
        plan = [
            ("model", f"{self._flags.model}, with {counted(self._parameters, 'parameter')}"),
            ("device", f"{device_name(device)}, in {trainer.precision or best_precision(device)}"),
            ("clean", f"filter and deduplicate the code, and hold out {self._flags.clean['valid_fraction']:.0%} of it"),
            ("infill", "make and pack the examples"),
            ("train", f"{method}, {batch}, with a learning rate of {trainer.lr:g}"),
            ("", f"for {trainer.time_budget} or {length}, whichever ends first"),
            ("eval", f"score it and its base on the held-out files, for up to about {self._eval_flags['max_time']}"),
        ]
        log.info(aligned(plan))
        for problem in self._serving_problems:
            log.warning(f"llama.cpp will not serve this model as it is trained. {problem}")
        if not self._serving_problems and not converter.named_checkout(None):
            log.info(converter.NOT_ASKED)

    @functools.cached_property
    def _seconds_for_row(self) -> float:
        """The time of a forward pass over one row. Measuring it also shows that the base loads, and can be scored."""
        seq_len = self._eval_flags["seq_len"]
        queries = [Query([0] * (seq_len - 1), [])] * self._trainer.global_batch_size
        with self._base.saved.loaded(self._eval_flags["precision"], len(queries)) as model:
            model.complete(queries[:1], 1, set())  # The first pass is slower than the others.
            started = time.perf_counter()
            rows = len(model.complete(queries, 1, set()))
            return (time.perf_counter() - started) / (rows * seq_len) * self._seq_len

    @property
    def _seconds_for_step(self) -> float:
        """At the least: a backward pass takes as long as a forward pass, or longer."""
        return 2 * self._seconds_for_row * self._trainer.global_batch_size

    def check_time(self) -> None:
        """Say now if the time that is allowed is too short to learn, or to tell whether the model has learned."""
        for_steps = self._seconds_for_step * min(self._trainer.steps or _FEWEST_STEPS, _FEWEST_STEPS)
        if self._training_seconds < for_steps:
            steps = int(self._training_seconds / self._seconds_for_step)
            log.warning(
                f"--max-time {self._trainer.time_budget} is too short to learn much: it allows at most "
                f"{counted(steps, 'step')} on this device. Allow {duration(for_steps)} or more."
            )
        for_masks = 2 * self._seconds_for_row * FEWEST_MASKS  # Two models answer each.
        if seconds(self._eval_flags["max_time"]) < for_masks or self._eval_flags["samples"] < FEWEST_MASKS:
            log.warning(
                f"The scoring is too short to tell whether the model has gained. Under [eval] in a --config file, set "
                f"samples to at least {FEWEST_MASKS} and max_time to more than {duration(for_masks)}."
            )

    def run(self, folder: AdaptFolder) -> Report:
        """Once training has begun, the data stays as it is, and each stage is skipped if it is done."""
        record = folder.record()
        assert record is not None
        is_new = not folder.has_training
        with _stage("clean"):
            # People go on editing while a model trains. That must not cost them a run that was stopped.
            are_paths = all(isinstance(source, str) for source in self._sources)
            if not is_new and not record.scored and are_paths and _is_finished(folder.clean):
                log.info(f"Going on with the code as it was when this run began, in {folder.clean}.")
            else:
                self._clean(folder, overwrite=is_new)
            code = _count_code(folder.clean)
        with _stage("infill"):
            if is_new or not _is_finished(folder.data):
                self._infill(folder)
            log.info(summary(folder.data, open_output(folder.data).manifest))
        if is_new:
            self._check_masks(folder)
        with _stage("train"):
            record = self._train(folder, record)
        with _stage("eval"):
            return self._eval(folder, record, code)

    @_without_messages()
    def rehearse(self, folder: AdaptFolder) -> None:
        """Do all that could be refused, up to the first step of training. Nothing is reported or uploaded."""
        with _stage("clean"):
            self._clean(folder, overwrite=False)
            _count_code(folder.clean)
        with _stage("infill"):
            self._infill(folder)
        self._check_masks(folder)
        with _stage("train"):
            prepare_repository(self._trainer)
            if self._trainer.wandb:
                require("wandb", "wandb")
            _train_in_memory(
                self._trainer_flags(folder) | {"steps": 1, "eval_rows": 1, "wandb": None, "push_to_hub": None}
            )

    def _clean(self, folder: AdaptFolder, overwrite: bool) -> None:
        try:
            clean(*self._sources, out=folder.clean, overwrite=overwrite, **{"lang": "code"} | self._flags.clean)
        except NothingToKeep as error:
            raise DatakitError(f"There is too little code to learn from. {error}") from None
        log.info(summary(folder.clean, open_output(folder.clean).manifest))

    def _infill(self, folder: AdaptFolder) -> None:
        """Each epoch gets other examples. The files that choose the best step are not those that are scored."""
        flags = {"seq_len": self._seq_len, "draws": max(math.ceil(self._trainer.epochs), 1)} | self._flags.infill
        if isinstance(self._base.prompting, PrefixPrompting) and flags.keys().isdisjoint(_SHAPING_FLAGS):
            flags["middles"] = _MIDDLES_FOR_NEW_FORMAT
        flags |= {"out": folder.data, "tokenizer": self._base.saved.tokenizer_folder, "split": TRAIN, "overwrite": True}
        for share in _VALIDATION_SHARES:
            with contextlib.suppress(NothingToKeep):
                infill(folder.clean, valid_fraction=share, **flags)
                return
        log.info("The files are too few to validate on some, so the last step's model will be kept.")
        infill(folder.clean, **flags)

    def _check_masks(self, folder: AdaptFolder) -> None:
        """Raises, before the training, if the held-out files have nothing to mask."""
        trial = {"samples": _TRIAL_MASKS, "context": "none", "split": (VALIDATION,)}
        with _naming_the_table("eval"), _without_messages():
            source_masks([folder.clean], build(EvalCommand, self._eval_flags | trial), [self._base])

    def _train(self, folder: AdaptFolder, record: AdaptRecord) -> AdaptRecord:
        asked = as_saved(self._flags.train)
        if record.trained == asked and folder.has_model:
            log.info(f"{folder.final} is up to date.")
            return record
        if folder.has_checkpoint:  # Without one the trainer refuses to go on, and the record stays true.
            folder.save(AdaptRecord(record.data))
        _train_in_memory(self._trainer_flags(folder))
        folder.remove_report()
        record = AdaptRecord(record.data, trained=asked)
        folder.save(record)
        return record

    def _trainer_flags(self, folder: AdaptFolder) -> Flags:
        """Validate and save a few times within the steps that the time allows, and keep the best of those models."""
        trainer = self._trainer
        data = open_tokens(folder.data)
        steps_in_time = self._training_seconds / self._seconds_for_step
        every = math.ceil(min(total_steps(trainer, epoch_rows(data, TRAIN)), steps_in_time) / _VALIDATIONS)
        flags: Flags = {"micro_batch_size": trainer.global_batch_size, "save_every": min(every, _MOST_STEPS_UNSAVED)}
        if VALIDATION in data.splits and trainer.eval_split != "none":
            flags |= {
                "keep_best": True,
                "eval_every": every,
                "eval_rows": _VALIDATION_BATCHES * trainer.global_batch_size,
            }
        if data.manifest.tokenizer.added and trainer.lora_rank:
            flags["sentinel_lr_factor"] = _NEW_SENTINELS_LR_FACTOR
        return flags | self._train_flags | {"data": folder.data, "out": folder.path}

    def _eval(self, folder: AdaptFolder, record: AdaptRecord, code: CodeCounts) -> Report:
        asked = as_saved(self._eval_flags | {"folder": ascii(folder.path)})  # The report names the folder's files.
        report = folder.read_report()
        if report and record.scored == asked:
            log.info(f"{folder.page} is up to date.")
            return report

        adapted, answers = evaluate(folder.final, folder.clean, against=self._flags.model, **self._eval_flags)
        comparison = adapted.against
        assert comparison is not None
        verdict = judge(adapted, comparison)
        kept_step = SavedModel(folder.final).trained_steps
        steps_in_epoch = epoch_rows(open_tokens(folder.data), TRAIN) / self._trainer.global_batch_size
        report = Report(
            verdict=verdict,
            base=comparison.base,
            adapted=msgspec.structs.replace(adapted, against=None),
            difference=Gains(comparison.tasks, comparison.languages, comparison.repositories),
            intervals={
                "base": score_intervals(answers, [answer.base_answer or "" for answer in answers]),
                "adapted": score_intervals(answers, [answer.answer for answer in answers]),
            },
            code=code,
            training=read_history(folder.metrics, kept_step, steps_in_epoch, self._trainer.lr),
            page=folder.page,
            serving_problems=self._serving_problems,
            next_commands=next_commands(folder.final, folder.export) if verdict.better else {},
        )
        folder.write_report(
            report, render_page(report, answers), answers, AdaptRecord(record.data, record.trained, asked)
        )
        return report


def _check_weights_fit(model: str, size: int) -> None:
    """On a CPU this cannot be found by trying: the system would kill the process."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if size > memory:
        raise DatakitError(
            f"{model} does not fit in memory: its weights take {size / 1e9:,.1f} GB, and this machine has "
            f"{memory / 1e9:,.1f} GB and no GPU. Choose a smaller --model."
        )


def _is_finished(output: str) -> bool:
    return os.path.isfile(os.path.join(output, MANIFEST))


def _count_code(cleaned: str) -> CodeCounts:
    """Raises if there is too little to learn from."""
    output = open_output(cleaned)
    files = {TRAIN: 0, VALIDATION: 0}
    size = 0
    for shard in output.manifest.shards:
        files[shard.split] += shard.rows
        if shard.split == TRAIN:
            for batch in pq.ParquetFile(output.path(shard.file)).iter_batches(batch_size=256, columns=["content"]):
                size += pc.sum(pc.binary_length(batch["content"])).as_py()

    if files[TRAIN] < _FEWEST_TRAINING_FILES or size < _FEWEST_TRAINING_BYTES:
        dropped = ", ".join(f"{count:,} {reason}" for reason, count in output.manifest.dropped.items()) or "none"
        raise DatakitError(
            f"There is too little code to learn from: {counted(files[TRAIN], 'file')} with {counted(size, 'byte')} to "
            f"train on ({files[VALIDATION]:,} held out; dropped: {dropped}). The least is {_FEWEST_TRAINING_FILES} "
            f"files and {_FEWEST_TRAINING_BYTES:,} bytes, and a gain takes far more. Add related repositories."
        )
    if files[VALIDATION] < FEWEST_FILES:
        log.warning(
            f"{counted(files[VALIDATION], 'file')} held out: too few to tell whether the model has gained. That takes "
            f"{FEWEST_FILES}. Add sources, or raise --valid-fraction."
        )
    return CodeCounts(files[TRAIN], size, files[VALIDATION], output.manifest.dropped)


def _train_in_memory(flags: Flags) -> None:
    """Each time that memory runs out, go on with half the micro-batch, and at last with recomputed activations."""
    while True:
        try:
            with contextlib.redirect_stdout(sys.stderr):  # Standard output is for the verdict.
                datakit.trainers.train("ddp", **flags)
            return
        except OutOfMemory as error:
            if error.phase == "build" or (flags["micro_batch_size"] == 1 and flags.get("activation_checkpointing")):
                raise DatakitError(
                    f"{flags['model']} does not fit in memory for training, even one row at a time. "
                    "Choose a smaller --model, or a lower --seq-len."
                ) from None
        finally:
            gc.collect()  # The next try needs the trainer's memory, and so does scoring.
        if flags["micro_batch_size"] == 1:
            log.info("Memory ran out. Going on with activation checkpointing.")
            flags = flags | {"activation_checkpointing": True}
        else:
            halves = range(flags["micro_batch_size"] // 2, 0, -1)
            size = next(size for size in halves if flags["global_batch_size"] % size == 0)
            log.info(f"Memory ran out. Going on with {counted(size, 'row')} at a time.")
            flags = flags | {"micro_batch_size": size, "eval_batch_size": size}


@contextlib.contextmanager
def _stage(name: str) -> Iterator[None]:
    log.info(f"\nStage {list(STAGES).index(name) + 1} of {len(STAGES)}: {name}")
    with _naming_the_table(name):
        yield


@contextlib.contextmanager
def _naming_the_table(stage: str) -> Iterator[None]:
    """A stage's errors name the flags of its own command, which `adapt` takes only from a --config file."""
    try:
        yield
    except DatakitError as error:
        named = set(re.findall(r"(?<= )--[a-z][a-z0-9-]*", str(error)))
        if not named <= {flag(name) for name in fields([AdaptSettings])}:
            error.args = (f"{error} (This stage's flags go under [{stage}] in a --config file.)",)
        raise
