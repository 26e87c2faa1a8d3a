"""The results of `eval`: the measures, their confidence intervals, and the tables that are printed.

The structs are the shapes of `--json` and `--predictions`.
"""

import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import msgspec
import numpy as np

from datakit.wording import aligned, one_line

TRAINED_ON = "trained_on"  # The reason under which a model's own training documents are counted.
FEWEST_FILES = 5  # A bootstrap over fewer files would give an interval that is far too narrow.

_RESAMPLES = 2000
_PERCENTILES = (2.5, 97.5)
_MOST_PRINTED_GROUPS = 10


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
    loss: float  # The mean over those tokens.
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


def is_exact_match(answer: str, middle: str) -> bool:
    return answer.strip() == middle.strip()


def edit_similarity(answer: str, middle: str) -> float:
    from rapidfuzz.distance import Levenshtein

    return Levenshtein.normalized_similarity(answer.strip(), middle.strip())


def task_scores(answers: Sequence[Answer], too_long: int) -> TaskScores:
    tokens = sum(answer.tokens for answer in answers)
    return TaskScores(
        masks=len(answers),
        too_long=too_long,
        exact_match=statistics.fmean(answer.exact_match for answer in answers),
        edit_similarity=statistics.fmean(answer.edit_similarity for answer in answers),
        stopped=statistics.fmean(answer.stopped for answer in answers),
        loss=sum(answer.loss * answer.tokens for answer in answers) / max(tokens, 1),
    )


def mean_with_interval(values: Sequence[float], files: Sequence[Hashable], lowest: float = -1.0) -> Difference:
    """The mean of one value for each mask, with its 95% bootstrap interval. Values lie from `lowest` to 1.

    Masks of one file are alike, so whole files are resampled. Two made-up files are among them, with one mask at each
    end of the range. Without those, 0 matches in 8 masks would have the interval 0 to 0.
    """
    numbers = {file: number for number, file in enumerate(dict.fromkeys(files))}
    mean = statistics.fmean(values)
    if len(numbers) < FEWEST_FILES:
        return Difference(mean, None, None)
    owners = [numbers[file] for file in files]
    sums = np.append(np.bincount(owners, weights=values), [lowest, 1.0])
    counts = np.append(np.bincount(owners), [1, 1])
    rng = np.random.default_rng(0)
    resamples = (rng.integers(len(sums), size=len(sums)) for _ in range(_RESAMPLES))
    low, high = np.percentile([sums[drawn].sum() / counts[drawn].sum() for drawn in resamples], _PERCENTILES)
    return Difference(mean, float(low), float(high))


def compare(
    answers: Sequence[Answer], base: Scores, base_answers: Sequence[Answer], files: Sequence[Hashable]
) -> Comparison:
    """The paired differences between two models' answers to the same masks. Mask `i` is from `files[i]`."""

    def differences(indices: list[int]) -> Differences:
        own_files = [files[i] for i in indices]
        matches = [answers[i].exact_match - base_answers[i].exact_match for i in indices]
        similarities = [answers[i].edit_similarity - base_answers[i].edit_similarity for i in indices]
        return Differences(
            masks=len(indices),
            files=len(set(own_files)),
            exact_match=mean_with_interval(matches, own_files),
            edit_similarity=mean_with_interval(similarities, own_files),
        )

    def grouped(group_of: Callable[[Answer], str | None]) -> dict[str, dict[str, Differences]]:
        members: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        for index, answer in enumerate(answers):
            members[group_of(answer) or "unknown"][answer.task].append(index)
        return {group: {task: differences(own) for task, own in members[group].items()} for group in sorted(members)}

    return Comparison(
        base=base,
        tasks=grouped(lambda _: "all")["all"],
        languages=grouped(lambda answer: answer.language),
        repositories=grouped(lambda answer: answer.repository),
    )


def score_tables(scores: Scores) -> str:
    tables = [_model_table("model", scores)]
    if scores.against:
        tables.append(_model_table("base", scores.against.base))
        tables.append(_comparison_table(scores.against))
    return "\n\n".join(tables)


def _model_table(label: str, scores: Scores) -> str:
    documents = f"{scores.documents['masked']:,} masked, of {scores.documents['read']:,} read"
    if TRAINED_ON in scores.documents["dropped"]:
        documents += f"; {scores.documents['dropped'][TRAINED_ON]:,} left out because they were trained on"
    about = [
        (label, f"{scores.model} on {scores.device}"),
        ("format", f"{scores.format}; {scores.seq_len:,} tokens, of which {scores.max_new_tokens:,} for the answer"),
        ("documents", documents),
    ]
    lines = [aligned(about), "", "task        masks  exact match  edit similarity    loss  stopped"]
    for name, task in scores.tasks.items():
        lines.append(
            f"{name:<10}{task.masks:>7,}{task.exact_match:>13.1%}{task.edit_similarity:>17.1%}"
            f"{task.loss:>8.3f}{task.stopped:>9.1%}"
        )
    return "\n".join(lines)


def _comparison_table(comparison: Comparison) -> str:
    rows = dict(comparison.tasks)
    for groups in (comparison.languages, comparison.repositories):
        if len(groups) > 1:
            largest = sorted(groups, key=lambda group: -sum(each.masks for each in groups[group].values()))
            for group in largest[:_MOST_PRINTED_GROUPS]:
                rows |= {one_line(f"{task} in {group}"): each for task, each in groups[group].items()}
    lines = [("task", f"{'masks':>6}  {'exact match':<24}edit similarity")]
    for name, each in rows.items():
        lines.append((name, f"{each.masks:>6,}  {in_points(each.exact_match):<24}{in_points(each.edit_similarity)}"))
    return f"The model minus the base, in points, with 95% intervals:\n\n{aligned(lines)}"


def in_points(difference: Difference) -> str:
    if difference.low is None or difference.high is None:
        return f"{100 * difference.difference:+.1f} (too few files)"
    return f"{100 * difference.difference:+.1f} ({100 * difference.low:+.1f} to {100 * difference.high:+.1f})"
