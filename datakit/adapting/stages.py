"""The stages of `adapt`, in their order. Each is skipped when it is done."""

import contextlib
import gc
import logging
import math
import os
import sys
from collections.abc import Iterator
from typing import Any

import datakit.trainers
from datakit.adapting import scoring, sizing
from datakit.adapting.advice import advising
from datakit.adapting.fitting import fit_to_device
from datakit.adapting.folder import AdaptFolder, Record, as_saved
from datakit.adapting.history import read_history
from datakit.adapting.page import write_page
from datakit.adapting.report import Gains, Report, duration, read_report, write_report
from datakit.adapting.request import Request
from datakit.adapting.verdict import judge
from datakit.commands.clean import clean
from datakit.commands.infill import infill
from datakit.errors import DatakitError
from datakit.evaluation.scoring import open_subject
from datakit.exporting.gguf import checks
from datakit.exporting.gguf.commands import next_commands
from datakit.inspecting.summary import summary
from datakit.loading.sources import epoch_rows
from datakit.runtime.identity import saved_identity
from datakit.settings import build
from datakit.shards.output import open_output, open_tokens
from datakit.sources.splits import TRAIN
from datakit.trainers.core.schedule import total_steps
from datakit.trainers.pytorch.settings import DdpSettings
from datakit.wording import aligned, counted

log = logging.getLogger("datakit")

_STAGES = ("clean", "infill", "train", "eval")
_NEW_SENTINELS_LR_FACTOR = 10  # They start from nothing, and a short run must learn to stop at one.
_MIDDLES_FOR_NEW_FORMAT = 8
_SHAPING_FLAGS = ("middles", "format", "spans", "train_on")  # With one of these, the user has shaped the examples.


class Stages:
    """Making one checks the model, and writes nothing."""

    def __init__(self, request: Request, folder: AdaptFolder) -> None:
        self._request = request
        self._folder = folder
        self._fit = fit_to_device(request, folder)
        self._base = open_subject(request.model)
        self._serving_problems = checks.obstacles(request.model, request.infill.get("format"))
        self._eval_flags = scoring.eval_flags(request, self._fit.seq_len)
        self._rows_in_time = request.training_seconds * self._fit.tokens_per_second / self._fit.seq_len

    def announce(self) -> None:
        request = self._request
        fit = self._fit
        flags = fit.train
        method = f"LoRA of rank {flags['lora_rank']}" if flags["lora_rank"] else "all weights"
        batch = f"{counted(flags['global_batch_size'], 'row')} of {fit.seq_len:,} tokens in a step"
        length = counted(flags["steps"], "step") if "steps" in flags else f"{flags['epochs']:g} epochs"
        plan = [
            ("model", f"{request.model}, with {counted(fit.parameters, 'parameter')}"),
            ("device", f"{fit.device}; needs about {fit.needed_bytes / 1e9:.1f} of {fit.memory_bytes / 1e9:.1f} GB"),
            ("clean", f"filter and deduplicate the code, and hold out {request.clean['valid_fraction']:.0%} of it"),
            ("infill", f"make and pack examples in {self._folder.data}"),
            ("train", f"{method} in {flags['precision']}, {batch}, at a rate of {flags['lr']:g}"),
            ("", f"for {duration(request.training_seconds)} or {length}, whichever ends first"),
            ("eval", f"score it and its base on held-out files, for at most {duration(request.scoring_seconds)}"),
        ]
        if not self._serving_problems:
            plan.append(("serve", "llama.cpp can send this model's format, and can read its kind of tokenizer"))
        log.info(aligned(plan))
        for problem in self._serving_problems:
            log.warning(f"llama.cpp will not serve this model as it is trained. {problem}")
        if not self._serving_problems and not checks.can_ask_converter():
            log.info(checks.NOT_ASKED)

    def run(self, sources: list[Any], record: Record, keeps_code: bool) -> None:
        with _stage("clean"):
            code = self._clean(sources, keeps_code)
        with _stage("infill"):
            self._infill(code)
        with _stage("train"):
            self._train(record)
        with _stage("eval"):
            self._eval(record, code)

    def _clean(self, sources: list[Any], keeps_code: bool) -> sizing.Code:
        folder = self._folder
        if keeps_code:
            log.info(f"Going on with the code as it was when this run began, in {folder.clean}.")
        else:
            clean(*sources, out=folder.clean, **self._request.clean)
        cleaned = open_output(folder.clean)
        log.info(summary(folder.clean, cleaned.manifest))
        code = sizing.measure_code(cleaned)
        try:
            sizing.check_enough(code)
        except DatakitError:
            folder.remove_stages()  # So that the command needs no --overwrite once there is more code.
            raise
        return code

    def _infill(self, code: sizing.Code) -> None:
        folder = self._folder
        begun = saved_identity(folder.data)
        if begun:  # The time may have changed since.
            draws = begun.settings["draws"]
        else:
            draws = sizing.choose_draws(code, self._rows_in_time, self._fit.train["epochs"])
        flags = {"seq_len": self._fit.seq_len, "draws": draws} | self._request.infill
        if not self._base.asker.sees_suffix and flags.keys().isdisjoint(_SHAPING_FLAGS):
            flags["middles"] = _MIDDLES_FOR_NEW_FORMAT
        infill(folder.clean, out=folder.data, tokenizer=self._request.model, **flags)
        log.info(summary(folder.data, open_output(folder.data).manifest))

    def _train(self, record: Record) -> None:
        folder = self._folder
        asked = as_saved(self._request.train)
        if record.trained == asked and os.path.isdir(folder.final):
            log.info(f"{folder.final} is up to date.")
            return
        scoring.check_masks(folder, self._base, self._eval_flags)
        settings = build(DdpSettings, self._fit.train)
        data = open_tokens(folder.data)
        all_steps = total_steps(settings, epoch_rows(data, TRAIN))
        steps = min(all_steps, math.ceil(self._rows_in_time / settings.global_batch_size))
        if steps < all_steps:
            log.info(f"At a rough guess, the time allows {steps:,} of the {all_steps:,} steps.")
        flags = sizing.pace(steps, settings.global_batch_size)
        if data.manifest.tokenizer.added and settings.lora_rank:
            flags["sentinel_lr_factor"] = _NEW_SENTINELS_LR_FACTOR

        folder.save(Record(record.data))
        # Standard output is for the verdict.
        with contextlib.redirect_stdout(sys.stderr):
            datakit.trainers.train(**(flags | self._fit.train))
        gc.collect()  # Scoring needs the trainer's memory.
        folder.remove_report()
        record.trained = asked
        record.scored = None
        folder.save(record)

    def _eval(self, record: Record, code: sizing.Code) -> None:
        folder = self._folder
        seconds = self._request.scoring_seconds
        asked = as_saved(self._eval_flags | {"seconds": seconds})
        if read_report(folder) and record.scored == asked and os.path.exists(folder.page):
            log.info(f"{folder.report} is up to date.")
            return

        scored = scoring.score(folder, self._base, self._eval_flags, seconds)
        comparison = scored.comparison
        history = read_history(folder, self._request.training_seconds)
        report = Report(
            verdict=judge(scored.adapted, comparison, history, code),
            base=comparison.base,
            adapted=scored.adapted,
            difference=Gains(comparison.tasks, comparison.languages, comparison.repositories),
            intervals=scored.intervals,
            code=code,
            training=history,
            page=folder.page,
            serving_problems=self._serving_problems,
            next_commands=dict(next_commands(folder.final, folder.export)),
        )
        folder.remove_report()
        write_page(folder.page, report, scored.base_answers, scored.answers)
        write_report(folder, report, scored.answers)
        record.scored = asked
        folder.save(record)


@contextlib.contextmanager
def _stage(name: str) -> Iterator[None]:
    log.info(f"\nStage {_STAGES.index(name) + 1} of {len(_STAGES)}: {name}")
    with advising(name):
        yield
