import pytest
from msgspec.structs import replace

from datakit.adapting.history import History
from datakit.adapting.sizing import Code, choose_draws
from datakit.adapting.verdict import judge
from datakit.evaluation.scores import Comparison, Difference, Differences, Scores, TaskScores

CODE = Code(training_files=400, training_bytes=4_000_000, held_out_files=100, dropped={})
HISTORY = History(900, 9_000_000, 3.0, 600.0, False, 1e-3, [], [(0, 2.0), (450, 1.5), (900, 1.4)])
GAIN = Difference(0.05, 0.01, 0.09)
LOSS = Difference(-0.05, -0.09, -0.01)
UNSURE = Difference(0.02, 0.0, 0.04)


def verdict(exact_match, similarity=UNSURE, files=100, code=CODE, **history):
    def scores(share):
        return Scores("name", "cpu", "qwen", 128, 32, 0, {}, {"cursor": TaskScores(500, 0, share, 0.6, 0.9, 1.0)})

    comparison = Comparison(scores(0.3), {"cursor": Differences(500, files, exact_match, similarity)}, {}, {})
    return judge(scores(0.3 + exact_match.difference), comparison, replace(HISTORY, **history), code)


def test_only_an_interval_above_zero_is_better():
    found = verdict(GAIN)
    assert found.better and not found.causes
    assert "35.0% of 500 held-out masks exactly, and the base 30.0%: +5.0 points" in found.evidence
    for other in (verdict(UNSURE, GAIN), verdict(LOSS), verdict(GAIN, LOSS), verdict(Difference(0.5, None, None))):
        assert not other.better and other.causes
        assert other.headline.startswith("The adapted model is not better")
    assert "it is worse" in verdict(LOSS).headline


@pytest.mark.parametrize(
    ("found", "cause"),
    [
        (verdict(LOSS, validation_loss=[(0, 2.0), (900, 2.5)]), "Set lr = 2e-04"),
        (verdict(LOSS, validation_loss=[(0, 2.0), (300, 1.5), (900, 2.1)]), "by heart"),
        (verdict(LOSS, out_of_time=True, epochs=0.1), "longer --max-time"),
        (verdict(LOSS, code=replace(CODE, training_bytes=50_000)), "little code"),
        (verdict(Difference(0.1, None, None), files=3), "an interval needs 5"),
        (verdict(UNSURE), "test is too small"),
        (verdict(LOSS), "infills already"),
    ],
)
def test_the_likely_cause_follows_the_evidence(found, cause):
    assert cause in found.causes[0]


def test_draws_follow_the_time_up_to_the_epochs():
    assert [choose_draws(CODE, rows, epochs=3) for rows in (100, 4000, 10**9)] == [1, 2, 3]
