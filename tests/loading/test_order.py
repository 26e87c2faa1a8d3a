import collections
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from datakit.arrays.ragged import offsets_of
from datakit.loading.mixes import whole_shares
from datakit.loading.order import RowOrder


def stream(sizes, count, *, weights=None, start=0, seed=0):
    shares = whole_shares(weights or [1] * len(sizes))
    draws = np.arange(len(sizes) + 1)
    return RowOrder.first([""] * len(sizes), shares, seed).rows(start, count, draws, offsets_of(sizes))


@given(st.integers(1, 5000), st.integers(0, 10**9), st.integers(0, 2**64 - 1))
def test_each_epoch_is_a_permutation(size, epoch, seed):
    assert sorted(stream([size], size, start=epoch * size, seed=seed)) == list(range(size))


def test_orders_are_unrelated_across_seeds_and_epochs():
    size = 4000
    orders = [stream([size], size, start=epoch * size, seed=seed) for seed in (1, 2) for epoch in range(3)]
    for first, second in itertools.combinations([np.arange(size), *orders], 2):
        assert abs(np.corrcoef(first, second)[0, 1]) < 0.06
        assert (first == second).sum() < 8


@pytest.mark.parametrize("size", [4096, 5000, 65536])
def test_even_places_get_even_and_odd_rows_alike(size):
    for seed in range(5):
        rows = stream([size], size, seed=seed)
        assert abs((rows[::2] % 2).mean() - 0.5) < 2.5 / size**0.5


def test_all_orders_of_a_small_set_are_about_equally_likely():
    counts = collections.Counter(map(tuple, stream([4], 4 * 12000).reshape(-1, 4).tolist()))
    assert len(counts) == 24
    assert sum((count - 500) ** 2 / 500 for count in counts.values()) < 50  # Chi-squared, 23 degrees, p = 0.001.


@pytest.mark.parametrize(
    ("weights", "shares"),
    [
        ([0.75, 0.25], [3, 1]),
        ([0.1, 0.2, 0.7], [1, 2, 7]),
        ([1 / 3, 2 / 3], [1, 2]),
        ([6e12, 4e12], [3, 2]),
        ([5], [1]),
    ],
)
def test_weights_become_whole_shares(weights, shares):
    assert whole_shares(weights) == shares


def test_awkward_weights_stay_close_far_into_a_run():
    weights = [np.pi, np.e, 2**0.5, 1e-30]
    rows = stream([10] * 4, 10000, weights=weights, start=2**61)
    assert np.abs(np.bincount(rows // 10, minlength=4) - 10000 * np.array(weights) / sum(weights)).max() < 3


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 20)), min_size=1, max_size=6), st.integers(0, 10**12))
def test_a_mix_is_exact_and_each_source_goes_through_whole_epochs(sources, start):
    weights, sizes = map(list, zip(*sources, strict=True))
    bounds = offsets_of(sizes)
    window = stream(sizes, sum(weights), weights=weights, start=start)
    assert np.histogram(window, bounds - 0.5)[0].tolist() == weights

    rows = stream(sizes, 60 * sum(weights), weights=weights)
    for first, size, weight in zip(bounds, sizes, weights, strict=False):
        own = (first <= rows) & (rows < first + size)
        assert np.abs(own.cumsum() - np.arange(1, len(rows) + 1) * weight / sum(weights)).max() <= 1.5
        epochs = (rows[own][: 3 * size] - first).reshape(3, size)
        assert (np.sort(epochs) == np.arange(size)).all()
        assert size < 10 or len(set(map(tuple, epochs))) == 3


@given(st.lists(st.integers(1, 9), min_size=1, max_size=6), st.integers(0, 300))
def test_the_rows_read_of_each_source_are_counted_without_reading_them(weights, places):
    order = RowOrder.first([""] * len(weights), whole_shares(weights), 0)
    sources = stream([1] * len(weights), places, weights=weights)
    assert order.rows_read(places) == np.bincount(sources, minlength=len(weights)).tolist()
