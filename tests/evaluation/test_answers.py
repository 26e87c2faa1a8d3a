"""The progress of a model's answers."""

import contextlib
import itertools
import types

import pytest

from datakit.evaluation import answers


@pytest.mark.parametrize(
    ("deadline", "expected"),
    [(None, [10, 20, 30]), (1000, [10, 20, 30]), (4, [25, 50, 75]), (2, [50, 100, 100]), (0, [100, 100, 100])],
)
def test_progress_follows_the_work_or_the_time_whichever_ends_first(monkeypatch, deadline, expected):
    steps = []
    seconds = itertools.count()
    monkeypatch.setattr(answers, "progress", lambda *_: contextlib.nullcontext(steps.append))
    monkeypatch.setattr(answers, "time", types.SimpleNamespace(monotonic=lambda: next(seconds)))
    with answers._timed_progress("cursor", 100, deadline) as advance:
        for _ in range(3):
            advance(10)
    assert list(itertools.accumulate(steps)) == expected
