"""The report as one page, with no script and nothing to fetch. The template escapes every value."""

from pathlib import Path
from typing import NamedTuple

import jinja2

from datakit.adapting.report import MEASURES, History, Point, Report, training_line
from datakit.evaluation.scores import Answer, Difference, edit_similarity, in_points, is_exact_match
from datakit.inspecting.page import templates

# By whether the base and the adapted model are right.
_OUTCOMES = {
    (False, True): "Only the adapted model is right",
    (True, False): "Only the base is right",
    (False, False): "Neither is right",
    (True, True): "Both are right",
}
_SHOWN_OF_OUTCOME = 4
_LINES_BEFORE = 5
_LINES_AFTER = 2
_MOST_CHARACTERS = 500  # On each side of a mask.

_WIDTH = 500  # Of the chart's plot.
_HEIGHT = 170
_TICKS = 4
_LEAST_EXTENT = 0.2  # Of the loss axis, so that a flat curve looks flat.


class _ShownMask(NamedTuple):
    before: str
    after: str
    mask: Answer


class _Outcome(NamedTuple):
    title: str
    masks: int
    shown: list[_ShownMask]


class _Chart(NamedTuple):
    """In the picture's own coordinates."""

    training: list[tuple[float, float]]
    validation: list[tuple[float, float]]
    step_ticks: list[tuple[float, str]]
    loss_ticks: list[tuple[float, str]]
    width: int = _WIDTH
    height: int = _HEIGHT


def render_page(report: Report, answers: list[Answer]) -> str:
    environment = templates()
    assert environment.loader
    environment.loader = jinja2.ChoiceLoader([jinja2.FileSystemLoader(Path(__file__).parent), environment.loader])
    environment.filters |= {"points": in_points, "interval": _interval}
    environment.globals |= {"is_exact_match": is_exact_match, "edit_similarity": edit_similarity}
    return environment.get_template("report.html").render(
        report=report,
        measures=MEASURES,
        training=training_line(report.training),
        chart=_chart(report.training),
        outcomes=_outcomes(answers),
    )


def _interval(score: Difference) -> str:
    if score.low is None or score.high is None:
        return "too few files"
    return f"{100 * score.low:.1f} to {100 * score.high:.1f}"


def _outcomes(answers: list[Answer]) -> list[_Outcome]:
    """The first few masks of each outcome, so that losses are as easy to see as gains."""
    groups: dict[tuple[bool, bool], list[Answer]] = {outcome: [] for outcome in _OUTCOMES}
    for answer in answers:
        groups[is_exact_match(answer.base_answer or "", answer.middle), answer.exact_match].append(answer)
    return [
        _Outcome(_OUTCOMES[outcome], len(own), [_with_context(answer) for answer in own[:_SHOWN_OF_OUTCOME]])
        for outcome, own in groups.items()
    ]


def _with_context(answer: Answer) -> _ShownMask:
    before = "\n".join(answer.prefix.split("\n")[-1 - _LINES_BEFORE :])[-_MOST_CHARACTERS:]
    after = "\n".join(answer.suffix.split("\n")[: 1 + _LINES_AFTER])[:_MOST_CHARACTERS]
    return _ShownMask(before.replace("\r\n", "\n"), after.replace("\r\n", "\n").rstrip(), answer)


def _chart(history: History) -> _Chart:
    losses = [loss for _, loss in (*history.loss, *history.validation_loss)]
    lowest = min(losses)
    extent = max(max(losses) - lowest, _LEAST_EXTENT)

    def x(step: int) -> float:
        return round(_WIDTH * step / history.steps, 1)

    def y(loss: float) -> float:
        return round(_HEIGHT * (1 - (loss - lowest) / extent), 1)

    def placed(points: list[Point]) -> list[tuple[float, float]]:
        return [(x(step), y(loss)) for step, loss in points]

    shares = [tick / _TICKS for tick in range(_TICKS + 1)]
    steps = sorted({round(share * history.steps) for share in shares})
    levels = [lowest + share * extent for share in shares]
    return _Chart(
        training=placed(history.loss),
        validation=placed(history.validation_loss),
        step_ticks=[(x(step), f"{step:,}") for step in steps],
        loss_ticks=[(y(level), f"{level:.2f}") for level in levels],
    )
