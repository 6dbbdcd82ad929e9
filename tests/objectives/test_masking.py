import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import CLS, MASK, PAD, SEP, prepare, row_of, small_config, stack

from pretrax.data.vocabulary import Vocabulary
from pretrax.objectives.selection import budget, choose_spans, choose_words


def corrupt(row, copies, vocabulary=32, **settings):
    """The inputs of many copies of a row, and which of their tokens are targets."""
    own = {f"objective__{name}": value for name, value in settings.items()}
    config = small_config(objective__name="mlm", **own)
    masked = prepare(config.build_objective(Vocabulary(vocabulary)), stack([row] * copies)).examples
    chosen = np.zeros(masked.inputs.shape)
    np.put_along_axis(chosen, np.asarray(masked.targets.columns), masked.targets.weights, axis=1)
    return np.asarray(masked.inputs), chosen, masked


def test_padding_and_special_tokens_are_never_targets():
    inputs, chosen, _ = corrupt(row_of([CLS, 7, 8, SEP, PAD, PAD]), 20, rate=1.0)
    assert (chosen == [0, 1, 1, 0, 0, 0]).all()
    assert (inputs[:, [0, 3, 4, 5]] == [CLS, SEP, PAD, PAD]).all()


@pytest.mark.parametrize(("specials", "expected"), [(False, {6, 7}), (True, set(range(8)))])
def test_random_replacements_are_ordinary_tokens_unless_asked(specials, expected):
    shares = {"mask_share": 0, "random_share": 1, "random_specials": specials}
    inputs, _, masked = corrupt(row_of([6] * 100), 100, vocabulary=8, rate=1.0, **shares)
    assert set(inputs.ravel()) == expected
    assert masked.visibility().mask().all()


def test_targets_are_masked_replaced_and_kept_80_10_10():
    inputs, chosen, masked = corrupt(row_of([9] * 100), 1000, vocabulary=10_000, rate=1.0)
    shares = [
        np.mean(inputs == MASK),
        np.mean((inputs != MASK) & (inputs != 9)),
        np.mean(inputs == 9),
    ]
    np.testing.assert_allclose(shares, [0.8, 0.1, 0.1], atol=0.005)
    np.testing.assert_allclose([m.value() for m in masked.shares().values()], shares, atol=1e-4)
    assert chosen.all()


def test_the_rate_is_exact_uniform_and_drawn_afresh_for_each_row():
    inputs, chosen, _ = corrupt(row_of([9] * 500), 400, mask_share=1, random_share=0)
    assert ((inputs == MASK) == chosen).all()
    assert (chosen.sum(1) == 75).all()
    assert len(np.unique(chosen, axis=0)) == 400
    assert np.abs(chosen.mean(0) - 0.15).max() < 0.08


@pytest.mark.parametrize("masking", ["token", "whole_word", "ngram"])
def test_a_row_with_one_eligible_token_has_one_target(masking):
    assert (corrupt(row_of([CLS, 7, SEP]), 10, masking=masking)[1] == [0, 1, 0]).all()


@pytest.mark.parametrize("rate", [0.15, 0.5])
def test_words_are_chosen_wholly_or_not_at_all(rate):
    row = row_of([6, 7, 8, 9, 10, 11], word_starts=[1, 0, 0, 1, 1, 0])
    chosen = corrupt(row, 200, masking="whole_word", rate=rate)[1]
    expected = {0.15: {(0, 0, 0, 1, 0, 0)}, 0.5: {(1, 1, 1, 0, 0, 0), (0, 0, 0, 1, 1, 1)}}
    assert set(map(tuple, chosen)) == expected[rate]


def test_a_row_whose_words_all_exceed_the_budget_hides_one_whole():
    row = row_of([6, 7, 8, 9, 10], word_starts=[1, 0, 0, 1, 0])
    assert (corrupt(row, 10, masking="whole_word")[1] == [0, 0, 0, 1, 1]).all()


FLAGS = st.lists(st.booleans(), min_size=24, max_size=24).map(np.array)
jitted_words = jax.jit(choose_words, static_argnums=4)


@given(FLAGS, FLAGS, st.integers(1, 12), st.sampled_from([1, 3]), st.integers(0, 99))
def test_word_selection_keeps_words_whole_and_within_budget(eligible, starts, count, longest, seed):
    chosen = np.asarray(jitted_words(jax.random.key(seed), eligible, starts, count, longest))
    assert not (chosen & ~eligible).any()
    assert chosen.any() == eligible.any()
    word = np.cumsum(starts | ~eligible | ~np.roll(eligible, 1))
    words = [chosen[eligible & (word == w)] for w in np.unique(word[eligible])]
    assert all(w.all() or not w.any() for w in words)
    assert chosen.sum() <= count or sum(w.all() for w in words) == 1
    if longest == 1:
        assert all(len(w) > count - chosen.sum() for w in words if not w.any())


def run_lengths(chosen):
    edges = np.diff(np.pad(np.asarray(chosen), ((0, 0), (1, 1))).astype(int).ravel())
    return np.flatnonzero(edges == -1) - np.flatnonzero(edges == 1)


def test_ngram_lengths_fall_as_one_over_n():
    everywhere = jnp.ones(4000, bool)
    choose = functools.partial(choose_words, eligible=everywhere, word_starts=everywhere)
    chosen = jax.vmap(lambda key: choose(key, count=60, longest=3))(
        jax.random.split(jax.random.key(0), 100)
    )
    lengths = run_lengths(chosen)
    np.testing.assert_allclose(
        np.bincount(lengths)[1:4] / len(lengths), np.array([6, 3, 2]) / 11, atol=0.03
    )


def test_xlnet_targets_are_85_of_512_in_spans():
    eligible = jnp.ones(512, bool)
    choose = jax.vmap(lambda key: choose_spans(key, eligible, budget(1 / 6, eligible), 1 / 6, 5))
    chosen = jax.jit(choose)(jax.random.split(jax.random.key(0), 300))
    assert (chosen.sum(1) == 85).all()
    lengths, one_over_n = run_lengths(chosen), 1 / np.arange(1, 6)
    shares = np.bincount(lengths)[1:6] / len(lengths)
    np.testing.assert_allclose(shares, one_over_n / one_over_n.sum(), atol=0.04)
    assert chosen.mean(0).min() > 0.02
