"""How much better one model's answers are than another's to the same masks, and how sure that is."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from datakit.evaluation.scores import Answer, Difference, Differences

_RESAMPLES = 2000
_INTERVAL = (2.5, 97.5)  # Percentiles.
FEWEST_FILES = 5  # Resampling fewer would give an interval that is far too narrow.
_UNKNOWN = "unknown"


def differences_by(
    group_of: Callable[[Answer], str | None],
    ours: Sequence[Answer],
    theirs: Sequence[Answer],
    files: Sequence[Hashable],
) -> dict[str, dict[str, Differences]]:
    """For each group, and in it for each task. `files[i]` names the file of the i-th mask."""
    members: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, answer in enumerate(ours):
        members[group_of(answer) or _UNKNOWN][answer.task].append(index)
    found: dict[str, dict[str, Differences]] = {}
    for group, by_task in sorted(members.items()):
        found[group] = {}
        for task, indices in by_task.items():
            pairs = [(ours[index], theirs[index]) for index in indices]
            found[group][task] = _differences(pairs, [files[index] for index in indices])
    return found


def _differences(pairs: list[tuple[Answer, Answer]], files: list[Hashable]) -> Differences:
    return Differences(
        masks=len(pairs),
        files=len(set(files)),
        exact_match=paired_difference([ours.exact_match - theirs.exact_match for ours, theirs in pairs], files),
        edit_similarity=paired_difference(
            [ours.edit_similarity - theirs.edit_similarity for ours, theirs in pairs], files
        ),
    )


def paired_difference(gains: Sequence[float], files: Sequence[Hashable]) -> Difference:
    """The mean of the gains, with a 95% bootstrap interval. Masks of one file are alike, so files are resampled."""
    numbers = {file: number for number, file in enumerate(dict.fromkeys(files))}
    owners = [numbers[file] for file in files]
    sums = np.bincount(owners, weights=gains)
    counts = np.bincount(owners)
    mean = float(sums.sum() / counts.sum())
    if len(numbers) < FEWEST_FILES:
        return Difference(mean, None, None)
    rng = np.random.default_rng(0)
    resamples = (rng.integers(len(numbers), size=len(numbers)) for _ in range(_RESAMPLES))
    low, high = np.percentile([sums[drawn].sum() / counts[drawn].sum() for drawn in resamples], _INTERVAL)
    return Difference(mean, float(low), float(high))
