import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from pretrax.studies.statistics import LEVEL, Sample, difference, holm, mean_of

pytestmark = pytest.mark.integration


def simulated(rng, gains, seed_spreads, item_spread, seeds=3, items=40):
    """Arms on shared items. Each arm has its own luck with seeds, with items, and with both."""
    times = rng.multinomial(items, np.full(items, 1 / items), 200) / items
    difficulty = rng.normal(0, 3, items)
    for gain, seed_spread in zip(gains, seed_spreads, strict=True):
        scores = gain + difficulty + rng.normal(0, seed_spread, (seeds, 1))
        scores += rng.normal(0, item_spread, items) + rng.normal(0, 0.2, (seeds, items))
        yield Sample(scores.mean(1), scores @ times.T, items)


def claims(samples):
    pairs = list(itertools.combinations(enumerate(samples), 2))
    adjusted = holm([difference(a, b).p_value() for (_, a), (_, b) in pairs])
    return [(i, j) for ((i, _), (j, _)), p in zip(pairs, adjusted, strict=True) if p < LEVEL]


@pytest.mark.parametrize(
    ("seed_spreads", "item_spread", "seeds"),
    [
        ([1, 1], 0, 3),
        ([1] * 5, 0, 3),
        ([1] * 5, 2, 3),
        ([0] * 5, 6, 3),
        ([1] * 5, 0, 2),
        ([3, 1], 0, 3),
        ([10, 1], 0, 2),
        ([0.1, 0.3, 1, 3, 10], 0, 3),
    ],
)
def test_arms_that_do_not_differ_have_a_winner_at_most_5_percent_of_the_time(
    seed_spreads, item_spread, seeds
):
    rng, gains, studies = np.random.default_rng(0), [0] * len(seed_spreads), 1000
    false = sum(
        bool(claims(list(simulated(rng, gains, seed_spreads, item_spread, seeds))))
        for _ in range(studies)
    )
    print(false / studies)
    assert false <= 0.05 * studies


def test_a_planted_difference_is_found_though_the_items_vary_far_more():
    rng = np.random.default_rng(0)
    found = [claims(list(simulated(rng, [1, 0, 0, 0, 0], [0.05] * 5, 0.2))) for _ in range(200)]
    planted = [(0, other) for other in range(1, 5)]
    print(np.mean([each[:4] == planted for each in found]))
    assert np.mean([each[:4] == planted for each in found]) > 0.9


def test_the_interval_of_a_mean_covers_the_truth():
    rng = np.random.default_rng(0)
    intervals = [mean_of(*simulated(rng, [7], [0.5], 1)).interval() for _ in range(1000)]
    assert 0.95 <= np.mean([low < 7 < high for low, high in intervals]) < 1


def without_items(values):
    return Sample(np.array(values), np.repeat(np.array(values)[:, None], 4, axis=1), 100)


def test_seeds_alone_give_students_interval_and_welchs_statistic():
    first, second = [0.61, 0.64, 0.66], [0.52, 0.51, 0.56]
    expected = stats.ttest_1samp(first, 0).confidence_interval()
    assert mean_of(without_items(first)).interval() == pytest.approx(tuple(expected))
    welch = stats.ttest_ind(first, second, equal_var=False)
    found = difference(without_items(first), without_items(second)).p_value()
    assert found == pytest.approx(2 * stats.t.sf(welch.statistic, (welch.df + 2) / 2), rel=1e-3)


def test_holm_on_a_worked_example():
    assert holm([0.04, 0.01, 0.03, 0.005]) == pytest.approx([0.06, 0.03, 0.06, 0.02])


@given(*[st.lists(st.floats(0, 1), min_size=2, max_size=5)] * 2)
def test_a_test_does_not_depend_on_which_arm_comes_first(first, second):
    a, b = without_items(first), without_items(second)
    assert 0 < difference(a, b).p_value() == pytest.approx(difference(b, a).p_value())
    assert difference(a, a).p_value() == 1
