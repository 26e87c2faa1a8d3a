"""Whether the adapted model is better than its base, and if it is not, the likely causes."""

from collections.abc import Iterator

import msgspec

from datakit.adapting.history import History
from datakit.adapting.sizing import LITTLE_CODE, Code
from datakit.evaluation.askers import LeftToRightAsker
from datakit.evaluation.comparing import FEWEST_FILES
from datakit.evaluation.scores import Comparison, Difference, Differences, Scores
from datakit.wording import counted

_FEW_TOKENS = 200_000
_OVERFITTING = 1.05  # The last validation loss over the lowest.
_SELDOM_STOPS = 0.5


class Verdict(msgspec.Struct):
    better: bool
    headline: str
    evidence: str
    causes: list[str]  # The likeliest first. None if it is better.


def judge(adapted: Scores, comparison: Comparison, history: History, code: Code) -> Verdict:
    """It is better if, on the first task, the whole interval of its gain in exact match is above zero."""
    task = next(iter(adapted.tasks))
    gains = comparison.tasks[task]
    evidence = (
        f"It matches {adapted.tasks[task].exact_match:.1%} of {counted(gains.masks, 'held-out mask')} exactly, and the "
        f"base {comparison.base.tasks[task].exact_match:.1%}: {_in_words(gains.exact_match)}. "
        f"In edit similarity the difference is {_in_words(gains.edit_similarity)}."
    )
    if _is_gain(gains.exact_match) and not _is_loss(gains.edit_similarity):
        return Verdict(True, "The adapted model is better than its base.", evidence, [])
    causes = [*_faults_of_training(adapted, task, history), *_limits(adapted, comparison, task, history, code)]
    fallback = "The base model may be too small to learn more of this code. Try a larger --model."
    return Verdict(False, _headline(gains), evidence, causes or [fallback])


def _is_gain(difference: Difference) -> bool:
    return difference.low is not None and difference.low > 0


def _is_loss(difference: Difference) -> bool:
    return difference.high is not None and difference.high < 0


def _in_words(difference: Difference) -> str:
    points = f"{100 * difference.difference:+.1f} points"
    if difference.low is None or difference.high is None:
        return f"{points}, with no interval"
    return f"{points}, with a 95% interval from {100 * difference.low:+.1f} to {100 * difference.high:+.1f}"


def _headline(gains: Differences) -> str:
    if _is_loss(gains.exact_match):
        return "The adapted model is not better than its base: it is worse. Keep the base."
    if _is_loss(gains.edit_similarity):
        return "The adapted model is not better than its base: its answers are further from the code. Keep the base."
    if gains.exact_match.difference <= 0:
        return "The adapted model is not better than its base."
    return "The adapted model is not better than its base by more than chance can explain."


def _faults_of_training(adapted: Scores, task: str, history: History) -> Iterator[str]:
    losses = [loss for _, loss in history.validation_loss]
    if losses and history.epochs > 1 and min(losses) < losses[0] and losses[-1] > _OVERFITTING * min(losses):
        yield (
            f"It learned the training files by heart: the held-out loss fell to {min(losses):.2f}, and rose again to "
            f"{losses[-1]:.2f}. Add sources, or set epochs = 1 under [train] in a --config file, with --overwrite."
        )
    elif losses and losses[-1] > losses[0]:
        yield (
            f"The learning rate was too high: the held-out loss rose from {losses[0]:.2f} to {losses[-1]:.2f}. "
            f"Set lr = {history.lr / 5:.0e} under [train] in a --config file, with --overwrite."
        )
    stopped = adapted.tasks[task].stopped
    if history.out_of_time and (history.tokens < _FEW_TOKENS or history.epochs < 1):
        sign = f", and only {stopped:.0%} of its answers stop by themselves" if stopped < _SELDOM_STOPS else ""
        yield (
            f"The training was too short: the time ended it after {counted(history.tokens, 'token')}, or "
            f"{history.epochs:.2g} epochs{sign}. Run the command again with a longer --max-time, or use a GPU."
        )


def _limits(adapted: Scores, comparison: Comparison, task: str, history: History, code: Code) -> Iterator[str]:
    """What the code, the base model and the test allow."""
    gains = comparison.tasks[task]
    base = comparison.base
    if not adapted.tasks[task].exact_match and not base.tasks[task].exact_match:
        yield "Neither model completes any mask exactly. Start from a stronger --model, one that was trained on code."
    if code.training_bytes < LITTLE_CODE:
        yield f"There is little code to learn from: {counted(code.training_bytes, 'byte')}. Add related repositories."
    elif not history.out_of_time and history.tokens < _FEW_TOKENS:
        yield (
            f"The training was too short: it ended after {counted(history.tokens, 'token')}. "
            "Raise steps or epochs under [train] in a --config file."
        )
    if gains.files < FEWEST_FILES:
        yield (
            f"The masks come from {counted(gains.files, 'file')}, and an interval needs {FEWEST_FILES}. "
            "Add sources or raise --valid-fraction, with --overwrite."
        )
    elif gains.exact_match.difference > 0 and not _is_gain(gains.exact_match):
        yield (
            f"The test is too small for a gain of this size: {counted(gains.masks, 'mask')} of "
            f"{counted(gains.files, 'file')}. Raise samples and max_time under [eval] in a --config file."
        )
    if base.format != LeftToRightAsker.name and base.tasks[task].exact_match:
        yield "The base model infills already, and if this code is public, it may have been trained on it."
