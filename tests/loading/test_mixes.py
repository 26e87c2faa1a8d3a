"""Naming a mix, its shares of the tokens, and stages that go on where the last one stopped."""

import json
import shutil

import pytest

from datakit import Loader
from datakit.errors import UsageError
from datakit.loading.mixes import parse_mix
from tests.loading.support import numbered, steps, take, write_output


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Three sources of 30 rows, which are numbered from 100, 200 and 300."""
    return [numbered(tmp_path_factory.mktemp("source"), 30, first=first) for first in (100, 200, 300)]


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


def of_source(rows, first):
    return [row for row in rows if first <= row < first + 100]


def test_a_mix_is_named_by_folders_and_weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "year=2024").mkdir()
    entries = ["a", "b=0.5", "year=2024", "year=2023=3", "lang=java"]
    assert parse_mix(entries) == {"a": 1, "b": 0.5, "year=2024": 1, "year=2023": 3, "lang=java": 1}
    with pytest.raises(UsageError, match="a is named twice"):
        parse_mix(["a", "a=2"])


def test_token_shares_are_those_of_the_batches(folders, tmp_path):
    short = write_output(tmp_path, {"train": [[([5], [5])]] * 7}, 4)
    loader = Loader({folders[0]: 1, short: 3}, global_batch_size=8)
    batch = loader.batch(0)
    tokens = batch["input_ids"][batch["segment_ids"] > 0]
    assert loader.token_shares == [(tokens != 5).mean(), (tokens == 5).mean()] == [0.5, 0.5]


def test_stages_go_on_in_each_source_whatever_else_changes(folders, tmp_path):
    a, b, c = folders
    first = Loader({a: 1, b: 2}, global_batch_size=4, seed=1)
    seen = take(first, 5)

    second = Loader({c: 1, shutil.copytree(b, tmp_path / "moved"): 1}, global_batch_size=3, seed=2)
    second.continue_from(saved(first))
    assert second.step == 0
    assert second.rows_read(0) == [0, len(of_source(seen, 200))]
    seen += take(second, 7)

    third = Loader({b: 1, a: 3, c: 1}, global_batch_size=5, seed=3)  # The second stage did not read `a`.
    third.continue_from(saved(second))
    seen += take(third, 60)
    assert third.rows_read(60) == [len(of_source(seen, first)) for first in (200, 100, 300)]
    for first_row in 100, 200, 300:
        rows = of_source(seen, first_row)
        assert sorted(rows[:30]) == sorted(rows[30:60]) == list(range(first_row, first_row + 30))


@pytest.mark.parametrize("sources", [1, 2])
def test_a_later_stage_resumes_from_its_own_state(folders, sources):
    mix = dict.fromkeys(folders[:sources], 1)
    first = Loader(mix, global_batch_size=4)
    take(first, 3)
    second = Loader(mix, global_batch_size=4, seed=9)
    second.continue_from(saved(first))
    assert take(second, 2) == steps(first, 3, 5)

    resumed = Loader(mix, global_batch_size=4, seed=9)
    batches = iter(resumed)
    take(batches, 2)  # It is at the saved step, and has read ahead in another order.
    resumed.load_state_dict(saved(second))
    assert take(batches, 4) == steps(first, 5, 9)


def test_a_state_that_lists_no_sources_is_continued_too(folders):
    a, b, _ = folders
    first = Loader({a: 1, b: 2}, global_batch_size=6, seed=1)
    take(first, 4)
    same_mix = Loader({a: 1, b: 2}, global_batch_size=6)
    same_mix.continue_from({name: value for name, value in saved(first).items() if name != "sources"})
    assert take(same_mix, 3) == steps(first, 4, 7)

    alone = Loader(b, global_batch_size=4, seed=1)
    seen = take(alone, 4)
    assert "sources" not in saved(alone)
    mixed = Loader({a: 1, b: 1}, global_batch_size=2)
    mixed.continue_from(saved(alone))
    assert sorted(seen + of_source(take(mixed, 14), 200)) == list(range(200, 230))
