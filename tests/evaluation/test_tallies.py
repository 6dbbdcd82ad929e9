import numpy as np
import pytest
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st

from pretrax.evaluation.scores import Score
from pretrax.evaluation.translation import translation_scores
from pretrax.objectives import tallies


def values(results):
    return {tally.metric: tally.value() for tally in results}


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(-9, 9)), min_size=2, max_size=30))
def test_correlations_are_scipys(pairs):
    x, y = zip(*pairs, strict=True)
    expected = {"spearman": 0, "pearson": 0}
    if len(set(x)) > 1 and len(set(y)) > 1:
        expected = {
            "spearman": scipy.stats.spearmanr(x, y)[0],
            "pearson": scipy.stats.pearsonr(x, y)[0],
        }
    assert values(tallies.correlations(x, y)) == pytest.approx(expected, abs=1e-9)


def test_an_entity_is_right_only_with_its_type_and_both_ends():
    gold = [["B-PER", "I-PER", "O", "B-LOC", "B-LOC"], ["S-ORG", "B-ORG", "E-ORG", "O"]]
    guess = [["B-PER", "O", "O", "I-LOC", "B-LOC"], ["S-PER", "B-ORG", "E-ORG", "O"]]
    assert tallies.entities(gold[0]) == {("PER", 0, 2), ("LOC", 3, 4), ("LOC", 4, 5)}
    assert values(tallies.tags(gold, guess)) == {"entity_f1": 3 / 5, "accuracy": 6 / 9}
    assert values(tallies.tags([["NOUN", "X"]], [["NOUN", "NOUN"]])) == {"accuracy": 0.5}


def test_answers_are_compared_as_in_squad():
    gold = [["The Eiffel Tower"], ["in 1889", "1889"], ["red apples"], ["北京大学"]]
    guesses = ["eiffel tower.", "1889", "apples and pears", "北京"]
    f1 = (1 + 1 + 0.4 + 2 / 3) / 4
    assert values(tallies.answers(gold, guesses)) == pytest.approx({"f1": f1, "exact_match": 0.5})


def test_ties_share_the_point_even_after_rounding():
    scores = [np.array([-30, -30.00001]), np.array([-1.0, -2]), np.array([-1.0, -1, -1, -5])]
    tally = tallies.preferences("accuracy", scores, [0, 1, 2])
    assert tally.items[:, 0].tolist() == [0.5, 0, 1 / 3]
    assert tally.chance == pytest.approx((0.5 + 0.5 + 0.25) / 3)


@pytest.mark.parametrize("right", [0, 7, 20])
def test_a_shares_interval_is_wilsons(right):
    score = Score.of(tallies.mean("accuracy", np.arange(20) < right, 0.5))
    expected = scipy.stats.binomtest(right, 20).proportion_ci(method="wilson")
    assert (score.low, score.high) == pytest.approx(expected, abs=1e-6)


def test_the_bootstrap_is_as_wide_as_theory_says():
    x, noise = np.random.default_rng(0).normal(size=(2, 1000))
    score = Score.of(tallies.correlations(x, x + noise)[1])
    expected = scipy.stats.pearsonr(x, x + noise).confidence_interval()
    assert (score.low, score.high) == pytest.approx(expected, abs=0.006)


@given(st.lists(st.tuples(st.floats(-5, 5), st.floats(-5, 5)), min_size=2, max_size=5))
@settings(max_examples=10)
def test_intervals_stay_within_their_metrics_range(pairs):
    x, y = np.array(pairs).round(3).T
    for tally in [*tallies.correlations(x, y), *tallies.correlations(x, 3 * x)]:
        score = Score.of(tally)
        assert -1 <= score.low <= score.high <= 1
    score = Score.of(tallies.mean("accuracy", x <= y, 0.5))
    assert 0 <= score.low <= score.value <= score.high <= 1


def test_perfect_translation_scores_exactly_100():
    texts = ["the cat carried a red lantern", "a sailor painted the old harbour"]
    for score in translation_scores(texts, texts):
        assert score.low == score.value == score.high == 100
