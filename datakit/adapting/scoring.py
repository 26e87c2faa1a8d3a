"""Scoring the adapted model and its base on the same held-out masks, in a bounded time."""

import logging
import time
from typing import NamedTuple

from datakit.adapting.folder import AdaptFolder
from datakit.adapting.request import Flags, Request
from datakit.evaluation.comparing import paired_difference
from datakit.evaluation.scores import Answer, Comparison, Difference, Scores
from datakit.evaluation.scoring import Subject, compare, open_subject, set_exam, sit, sum_up
from datakit.evaluation.settings import EvalCommand
from datakit.settings import build
from datakit.sources.portions import VALIDATION

log = logging.getLogger("datakit")

MEASURES = ("exact_match", "edit_similarity")
Intervals = dict[str, dict[str, Difference]]  # By task and measure: a score, as its difference from zero.

_LONGEST_LINE = 64  # Tokens.
_SHORTEST_ROW_WITH_SNIPPETS = 512  # In a shorter one hardly any fits, and picking them takes time.
_TRIAL_MASKS = 20


class Scored(NamedTuple):
    adapted: Scores
    comparison: Comparison
    intervals: dict[str, Intervals]  # Of "base" and "adapted".
    answers: list[Answer]  # The adapted model's, each with the base's text.
    base_answers: list[Answer]


def eval_flags(request: Request, seq_len: int) -> Flags:
    flags: Flags = {"seq_len": seq_len} | request.eval
    if flags["tasks"] == ("cursor",):
        flags.setdefault("max_new_tokens", min(flags["seq_len"] // 4, _LONGEST_LINE))
    if flags["seq_len"] < _SHORTEST_ROW_WITH_SNIPPETS:
        flags.setdefault("context", "none")
    return flags


def check_masks(folder: AdaptFolder, base: Subject, flags: Flags) -> None:
    """Raises, before the training, if the held-out files have nothing to mask."""
    trial = {"samples": _TRIAL_MASKS, "context": "none", "split": (VALIDATION,)}
    set_exam([folder.clean], build(EvalCommand, flags | trial), [base])


def score(folder: AdaptFolder, base: Subject, flags: Flags, seconds: float) -> Scored:
    """Masks come from each file in turn, so the first ones are a fair sample, however few.

    1. The adapted model answers masks for half of the time.
    2. The base answers those, in the time that is left.
    3. Only the masks that both have answered count.
    """
    deadline = time.monotonic() + seconds
    adapted = open_subject(folder.final, format=flags.get("format"))
    if base.asker.sees_suffix and base.asker.name != adapted.asker.name:
        flags = {"context": "none"} | flags  # The base's format may have no place for snippets.
    command = build(EvalCommand, flags)
    whole = set_exam([folder.clean], command, [adapted, base])

    halfway = (time.monotonic() + deadline) / 2
    _, answers = sit(whole, 0, adapted, command.eval, halfway)
    exam = whole.as_far_as(answers)
    base_scores, base_answers = sit(exam, 1, base, command.eval, deadline)
    exam = exam.as_far_as(base_answers)
    answers = exam.among(answers)
    drawn = sum(len(masks.by_asker[0]) for masks in whole.tasks.values())
    if len(answers) < drawn:
        log.info(f"The time for scoring ended after {len(answers):,} of {drawn:,} masks.")

    for answer, base_answer in zip(answers, base_answers, strict=True):
        answer.base_answer = base_answer.answer
    return Scored(
        adapted=sum_up(exam, adapted, command.eval, answers),
        comparison=compare(exam, answers, base_scores, base_answers),
        intervals={"base": _intervals(base_answers), "adapted": _intervals(answers)},
        answers=answers,
        base_answers=base_answers,
    )


def _intervals(answers: list[Answer]) -> Intervals:
    intervals: Intervals = {}
    for task in dict.fromkeys(answer.task for answer in answers):
        own = [answer for answer in answers if answer.task == task]
        files = [answer.source for answer in own]
        intervals[task] = {
            measure: paired_difference([getattr(answer, measure) for answer in own], files) for measure in MEASURES
        }
    return intervals
