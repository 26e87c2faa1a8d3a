"""What `eval` finds. These are also the shapes of its `--json` and `--predictions`."""

import statistics
from typing import Any

import msgspec


class Answer(msgspec.Struct, omit_defaults=True):
    task: str
    source: str
    language: str | None
    repository: str | None
    line: int
    prefix: str
    middle: str
    suffix: str
    answer: str
    exact_match: bool
    edit_similarity: float
    stopped: bool
    tokens: int  # In the true middle.
    loss: float  # For each of those tokens.
    base_answer: str | None = None  # With --against.


class TaskScores(msgspec.Struct):
    masks: int
    too_long: int
    exact_match: float
    edit_similarity: float
    stopped: float
    loss: float


class Difference(msgspec.Struct):
    """The model's measure minus the base's, and the ends of its 95% interval. Too few files give no interval."""

    difference: float
    low: float | None
    high: float | None


class Differences(msgspec.Struct):
    masks: int
    files: int
    exact_match: Difference
    edit_similarity: Difference


class Comparison(msgspec.Struct):
    base: "Scores"
    tasks: dict[str, Differences]
    languages: dict[str, dict[str, Differences]]  # By language, and then by task.
    repositories: dict[str, dict[str, Differences]]


class Scores(msgspec.Struct, omit_defaults=True):
    model: str
    device: str
    format: str
    seq_len: int
    max_new_tokens: int
    seed: int
    documents: dict[str, Any]  # The counts of a manifest's "documents", and "masked".
    tasks: dict[str, TaskScores]
    against: Comparison | None = None


def task_scores(answers: list[Answer], too_long: int) -> TaskScores:
    return TaskScores(
        masks=len(answers),
        too_long=too_long,
        exact_match=statistics.fmean(answer.exact_match for answer in answers),
        edit_similarity=statistics.fmean(answer.edit_similarity for answer in answers),
        stopped=statistics.fmean(answer.stopped for answer in answers),
        loss=sum(answer.loss * answer.tokens for answer in answers) / max(sum(answer.tokens for answer in answers), 1),
    )
