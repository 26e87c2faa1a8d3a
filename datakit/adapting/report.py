"""What `adapt` reports: how the training went, the scores, and the verdict. `Report` is the shape of report.json."""

import statistics

import msgspec

from datakit.adapting.settings import duration
from datakit.evaluation.scores import (
    FEWEST_FILES,
    Answer,
    Comparison,
    Difference,
    Differences,
    Scores,
    edit_similarity,
    is_exact_match,
    mean_with_interval,
)
from datakit.wording import aligned, counted, one_line

FEWEST_MASKS = 50  # With fewer, the interval of a difference is wider than any gain that fine-tuning brings.
MEASURES = {"exact_match": is_exact_match, "edit_similarity": edit_similarity}

Point = tuple[int, float]  # A step and a loss.
Intervals = dict[str, dict[str, Difference]]  # By task and measure: a score, as its difference from zero.

_MOST_POINTS = 50  # Few enough to smooth the noise of small batches.


class CodeCounts(msgspec.Struct):
    """What cleaning has left. The training files include the few that are used for validation."""

    training_files: int
    training_bytes: int
    held_out_files: int
    dropped: dict[str, int]


class History(msgspec.Struct):
    steps: int
    kept_step: int  # The final model's: the step with the lowest validation loss.
    tokens: int
    epochs: float
    seconds: float
    lr: float
    loss: list[Point]  # Each is the mean since the one before.
    validation_loss: list[Point]


class Verdict(msgspec.Struct):
    better: bool
    headline: str
    evidence: str


class Gains(msgspec.Struct):
    """The adapted model minus the base, as in `against` of `datakit eval --json`."""

    tasks: dict[str, Differences]
    languages: dict[str, dict[str, Differences]]
    repositories: dict[str, dict[str, Differences]]


class Report(msgspec.Struct):
    verdict: Verdict
    base: Scores
    adapted: Scores
    difference: Gains
    intervals: dict[str, Intervals]  # Of "base" and "adapted".
    code: CodeCounts
    training: History
    page: str
    serving_problems: list[str]
    next_commands: dict[str, str]  # By what each is for. Empty unless the model is better than its base.


class _MetricsLine(msgspec.Struct):
    step: int
    loss: float
    tokens: int
    seconds: float = 0.0
    eval_loss: float | None = None
    initial_eval_loss: float | None = None


def read_history(metrics_file: str, kept_step: int | None, steps_in_epoch: float, lr: float) -> History:
    with open(metrics_file, "rb") as file:
        steps = [msgspec.json.decode(line, type=_MetricsLine) for line in file]
    width = 1 + (len(steps) - 1) // _MOST_POINTS
    groups = [steps[start : start + width] for start in range(0, len(steps), width)]
    validations = [(0, steps[0].initial_eval_loss), *((step.step, step.eval_loss) for step in steps)]
    return History(
        steps=len(steps),
        kept_step=kept_step or len(steps),
        tokens=sum(step.tokens for step in steps),
        epochs=len(steps) / steps_in_epoch,
        seconds=steps[-1].seconds,
        lr=lr,
        loss=[(group[-1].step, statistics.fmean(step.loss for step in group)) for group in groups],
        validation_loss=[(step, loss) for step, loss in validations if loss is not None],
    )


def score_intervals(answers: list[Answer], texts: list[str]) -> Intervals:
    """The scores of a model that gave these texts for the answers' masks."""
    intervals: Intervals = {}
    for task in dict.fromkeys(answer.task for answer in answers):
        own = [(answer, text) for answer, text in zip(answers, texts, strict=True) if answer.task == task]
        files = [answer.source for answer, _ in own]
        intervals[task] = {
            name: mean_with_interval([measure(text, answer.middle) for answer, text in own], files, lowest=0.0)
            for name, measure in MEASURES.items()
        }
    return intervals


def judge(adapted: Scores, comparison: Comparison) -> Verdict:
    """The model is better if, on the first task, the whole interval of its gain in exact match is above zero.

    Its edit similarity must not be clearly lower, and there must be enough masks and files to tell.
    """
    task = next(iter(adapted.tasks))
    gains = comparison.tasks[task]
    evidence = (
        f"It matches {adapted.tasks[task].exact_match:.1%} of {counted(gains.masks, 'held-out mask')} exactly, and the "
        f"base {comparison.base.tasks[task].exact_match:.1%}: {_in_words(gains.exact_match)}. "
        f"In edit similarity the difference is {_in_words(gains.edit_similarity)}."
    )
    if gains.masks < FEWEST_MASKS or gains.files < FEWEST_FILES:
        headline = (
            f"{counted(gains.masks, 'mask')} from {counted(gains.files, 'file')}: too few to tell whether the adapted "
            f"model is better than its base. That takes {FEWEST_MASKS} masks from {FEWEST_FILES} files."
        )
    elif _is_loss(gains.exact_match):
        headline = "The adapted model is not better than its base: it is worse. Keep the base."
    elif _is_loss(gains.edit_similarity):
        headline = (
            "The adapted model is not better than its base: its answers are further from the code. Keep the base."
        )
    elif gains.exact_match.low is not None and gains.exact_match.low > 0:
        return Verdict(True, "The adapted model is better than its base.", evidence)
    elif gains.exact_match.difference > 0:
        headline = "The adapted model is not better than its base by more than chance can explain."
    else:
        headline = "The adapted model is not better than its base."
    return Verdict(False, headline, evidence)


def _is_loss(difference: Difference) -> bool:
    return difference.high is not None and difference.high < 0


def _in_words(difference: Difference) -> str:
    points = f"{100 * difference.difference:+.1f} points"
    if difference.low is None or difference.high is None:
        return f"{points}, with no interval"
    return f"{points}, with a 95% interval from {100 * difference.low:+.1f} to {100 * difference.high:+.1f}"


def training_line(history: History) -> str:
    amount = f"{counted(history.steps, 'step')}, {counted(history.tokens, 'token')}"
    line = f"{amount}, {history.epochs:.2g} epochs, in {duration(history.seconds)}"
    if history.kept_step < history.steps:
        line += f"; the model is that of step {history.kept_step:,}, where the validation loss was lowest"
    return line


def summary(report: Report) -> str:
    """The report for the terminal. The verdict comes first."""
    code = report.code
    facts = [
        ("code", f"{counted(code.training_files, 'file')} to train on, and {code.held_out_files:,} held out"),
        ("training", training_line(report.training)),
        ("model", report.adapted.model),
        ("report", report.page),
    ]
    paragraphs = [f"{report.verdict.headline}\n{report.verdict.evidence}", aligned(facts)]
    if report.next_commands:
        serving = [one_line(f"warning: {problem}") for problem in report.serving_problems]
        serving.append("To serve the adapted model, export it, and then start one of the servers:")
        serving.append(aligned(list(report.next_commands.items())))
        paragraphs.append("\n".join(serving))
    return "\n\n".join(paragraphs)
