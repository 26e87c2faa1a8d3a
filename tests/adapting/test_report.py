import pytest

from datakit.adapting.report import judge, score_intervals
from datakit.evaluation.scores import Answer, Comparison, Difference, Differences, Scores, TaskScores

GAIN = Difference(0.05, 0.01, 0.09)
LOSS = Difference(-0.05, -0.09, -0.01)
UNSURE = Difference(0.02, 0.0, 0.04)


def verdict(exact_match, similarity=UNSURE, masks=500, files=100):
    def scores(share):
        return Scores("name", "cpu", "qwen", 128, 32, 0, {}, {"cursor": TaskScores(masks, 0, share, 0.6, 0.9, 1.0)})

    comparison = Comparison(scores(0.3), {"cursor": Differences(masks, files, exact_match, similarity)}, {}, {})
    return judge(scores(0.3 + exact_match.difference), comparison)


def test_only_an_interval_above_zero_is_better():
    found = verdict(GAIN)
    assert found.better
    assert "35.0% of 500 held-out masks exactly, and the base 30.0%: +5.0 points" in found.evidence
    for other in (verdict(UNSURE, GAIN), verdict(LOSS), verdict(GAIN, LOSS)):
        assert not other.better
        assert other.headline.startswith("The adapted model is not better")
    assert "it is worse" in verdict(LOSS).headline


@pytest.mark.parametrize(
    "found",
    [verdict(GAIN, masks=8, files=8), verdict(LOSS, masks=8, files=8), verdict(Difference(0.5, None, None), files=3)],
)
def test_a_few_masks_or_files_are_too_few_to_tell(found):
    assert not found.better and "too few to tell" in found.headline


def test_a_models_own_interval_stays_between_none_and_all():
    answers = [Answer("cursor", str(i), None, None, 1, "", "x", "", "", False, 0, False, 1, 0) for i in range(8)]
    none, every = (score_intervals(answers, [text] * 8)["cursor"]["exact_match"] for text in ("y", "x"))
    # Wilson's interval for 0 of 8 ends at 0.32.
    assert (none.difference, none.low, none.high) == pytest.approx((0, 0, 0.32), abs=0.05)
    assert (every.difference, every.low, every.high) == pytest.approx((1, 0.68, 1), abs=0.05)
