"""A model that sees its own answer gives probabilities that sum to more than 1."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import (
    CLS,
    EOS,
    PAD,
    SEP,
    build,
    loss_function,
    outcome_of,
    prepare,
    random_batches,
    row_of,
    stack,
)

from pretrax.models import Context, Places, Visibility
from pretrax.objectives.plm import Permuted
from pretrax.objectives.targets import Targets

STRINGS = np.array(list(itertools.product(range(3), repeat=3)))


def all_strings(prefix=()):
    return stack([row_of([*prefix, *s], documents=[1] * (len(prefix) + 3)) for s in STRINGS])


def total_probability(*outcomes):
    return float(jnp.exp(-sum(outcome.sums["tokens"] for outcome in outcomes)).sum())


@pytest.mark.parametrize("preset", ["modern", "speedrun", "gpt1", "gpt3", "transformer_xl"])
def test_causal_probabilities_sum_to_one(preset):
    blueprint, weights = build(preset, vocabulary=3)
    assert total_probability(outcome_of(blueprint, weights, all_strings([1]))) == pytest.approx(
        1, abs=1e-5
    )


@pytest.mark.parametrize("preset", ["modern", "speedrun", "transformer_xl"])
def test_probabilities_sum_to_one_across_segments_joined_by_memory(preset):
    blueprint, weights = build(preset, vocabulary=3, objective__name="memory_lm")
    loss, carry, outcomes = loss_function(blueprint), None, []
    text = np.pad(STRINGS, ((0, 0), (1, 0)))
    for i in range(3):
        rows = stack([row_of(s[i : i + 2], [1, 1], continues=i > 0) for s in text])
        batch = prepare(blueprint.objective, rows, carry=carry)
        outcomes.append(loss(weights, batch.examples, batch.carry))
        carry = outcomes[-1].carry
    assert total_probability(*outcomes) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("preset", ["modern", "speedrun", "bert", "xlnet"])
def test_permutation_probabilities_sum_to_one_in_every_order(preset):
    blueprint, weights = build(preset, vocabulary=3, objective__name="plm")
    loss, rows = loss_function(blueprint), all_strings()
    targets = Targets(np.tile(np.arange(3), (27, 1)), STRINGS, np.ones((27, 3), np.float32))
    carry, by_order = blueprint.objective.initial_carry(27, True), []
    for ranks in itertools.permutations([1, 2, 3]):
        outcome = loss(weights, Permuted(rows, np.tile(ranks, (27, 1)), targets), carry)
        assert total_probability(outcome) == pytest.approx(1, abs=1e-5)
        by_order.append(outcome.sums["tokens"])
    assert len(np.unique(np.round(by_order, 3), axis=0)) == 6


def test_full_experts_drop_no_token_because_of_one_that_it_may_not_see():
    full = {"model__experts": 2, "model__expert_capacity": 0.1, "model__layers": 2}
    blueprint, weights = build(vocabulary=3, objective__name="plm", **full)
    rows = stack([row_of([*s, 0, 1, 2, 2, 1, 0, 0, 2], [1] * 11) for s in STRINGS])
    targets = Targets(np.tile(np.arange(3), (27, 1)), STRINGS, np.ones((27, 3), np.float32))
    batch = Permuted(rows, np.tile([3, 2, 1] + [0] * 8, (27, 1)), targets)
    carry = blueprint.objective.initial_carry(27, True)
    dropping, whole = (
        loss_function(blueprint, mode)(weights, batch, carry) for mode in (True, False)
    )
    assert total_probability(dropping) == pytest.approx(1, abs=1e-5)
    assert not np.allclose(dropping.sums["tokens"], whole.sums["tokens"], atol=1e-3)


@pytest.mark.parametrize("preset", ["speedrun", "t5"])
def test_a_prefix_is_read_both_ways_and_what_follows_it_sums_to_one(preset):
    blueprint, weights = build(preset, vocabulary=3, objective__name="prefix_lm")
    objective, rows = blueprint.objective, all_strings([1, 0, 2])
    drawn = prepare(objective, rows).examples
    assert {tuple(each) for each in drawn.targets.weights.tolist()} == {
        (0,) * n + (1,) * (5 - n) for n in range(5)
    }
    with_three = np.flatnonzero(drawn.targets.weights.sum(1) == 3)[0]
    weighted = drawn.targets._replace(weights=drawn.targets.weights[np.full(27, with_three)])
    batch = drawn._replace(ranks=drawn.ranks[np.full(27, with_three)], targets=weighted)
    assert total_probability(loss_function(blueprint)(weights, batch, None)) == pytest.approx(
        1, abs=1e-5
    )
    assert objective.visibility(batch).mask()[0].sum(1).tolist() == [3, 3, 3, 4, 5]


@pytest.mark.parametrize("preset", ["modern", "speedrun"])
def test_a_query_sees_exactly_the_tokens_before_it_in_the_order(preset):
    blueprint, weights = build(preset, objective__name="plm")
    loss, ranks = loss_function(blueprint), np.array([[2, 3, 1]] * 4)  # the order (2, 0, 1)
    rows = stack([row_of(tokens) for tokens in ([6, 6, 6], [7, 6, 6], [6, 7, 6], [6, 6, 7])])
    carry, seen = blueprint.objective.initial_carry(4, True), []
    for query in range(3):
        targets = Targets(np.full((4, 1), query), np.full((4, 1), 9), np.ones((4, 1)))
        sums = loss(weights, Permuted(rows, ranks, targets), carry).sums["tokens"]
        seen.append(set(np.flatnonzero(np.abs(sums[1:] - sums[0]) > 1e-6)))
    assert seen == [{2}, {2, 0}, set()]


def test_the_orders_that_training_draws_give_a_distribution_over_the_targets():
    blueprint, weights = build("xlnet", vocabulary=8, objective__rate=0.2)
    objective = blueprint.objective
    batch = prepare(objective, random_batches(objective, 4).at(0))
    loss, fillings = loss_function(blueprint), np.array(list(itertools.product(range(8), repeat=3)))
    for index in range(4):
        example = jax.tree.map(lambda x, i=index: np.array(x)[[i] * 512], batch.examples)
        columns, used = example.targets.columns, example.targets.weights > 0
        ids = np.where(used, fillings, example.targets.ids)
        np.put_along_axis(example.row.tokens, columns, ids, axis=1)
        example = example._replace(targets=example.targets._replace(ids=ids))
        outcome = loss(weights, example, objective.initial_carry(512, True))
        assert used[0].sum() >= 2
        assert total_probability(outcome) == pytest.approx(8 ** (~used[0]).sum(), rel=1e-4)


def test_xlnets_memory_holds_nothing_of_the_text_that_the_next_row_predicts():
    blueprint, weights = build("xlnet")
    reused = list(range(6, 14))
    carries = [
        outcome_of(
            blueprint, weights, stack([row_of([*reused, *[a] * 3, SEP, 9, 9, SEP, CLS])])
        ).carry
        for a in (20, 21)
    ]
    assert carries[0].documents.all()
    np.testing.assert_array_equal(carries[0].states, carries[1].states)


def run_in_segments(blueprint, weights, tokens, documents, size, training=False):
    loss, total = loss_function(blueprint, training), []
    carry = blueprint.objective.initial_carry(1, training)
    for start in range(0, len(tokens) - 1, size):
        part = slice(start, start + size + 1)
        rows = stack([row_of(tokens[part], documents[part], continues=start > 0)])
        outcome = loss(weights, prepare(blueprint.objective, rows).examples, carry)
        total.append(float(outcome.sums["tokens"][0]))
        carry = outcome.carry
    return total


@pytest.mark.parametrize("preset", ["modern", "transformer_xl"])
def test_segments_with_full_memory_equal_one_long_pass(preset):
    tokens, documents = np.random.default_rng(0).integers(6, 32, 13), [1] * 13
    causal, weights = build(preset, objective__name="clm")
    expected = outcome_of(causal, weights, stack([row_of(tokens)])).sums["tokens"][0]
    memory = {"objective__memory": 4, "objective__eval_memory": 8, "objective__name": "memory_lm"}
    recurrent, _ = build(preset, objective__eval_same_length=False, **memory)
    evaluated = run_in_segments(recurrent, weights, tokens, documents, 4)
    assert sum(evaluated) == pytest.approx(expected, rel=1e-5)
    # Training remembers one segment only, so it agrees on the first two and no further.
    trained = run_in_segments(recurrent, weights, tokens, documents, 4, training=True)
    assert trained[:2] == pytest.approx(evaluated[:2], rel=1e-5)
    assert trained[2] != pytest.approx(evaluated[2], rel=1e-4)


def test_same_length_evaluation_is_a_sliding_window():
    tokens = np.random.default_rng(0).integers(6, 32, 13)
    windowed, weights = build("transformer_xl", objective__name="clm", model__windows=3)
    expected = outcome_of(windowed, weights, stack([row_of(tokens)])).sums["tokens"][0]
    recurrent, _ = build("transformer_xl", objective__eval_memory=3)
    assert sum(run_in_segments(recurrent, weights, tokens, [1] * 13, 4)) == pytest.approx(
        expected, rel=1e-5
    )


def test_in_document_mode_memory_of_another_document_changes_nothing():
    blueprint, weights = build("transformer_xl", objective__isolate_documents=True)
    a, b = [6, 7, 8, EOS], [9, 10, 11, 12, 13]
    after = run_in_segments(blueprint, weights, a + b, [1] * 4 + [2] * 5, 4)[1]
    assert after == pytest.approx(run_in_segments(blueprint, weights, b, [2] * 5, 4)[0], rel=1e-5)


@pytest.mark.parametrize("preset", ["transformer_xl", "xlnet"])
def test_memory_counts_only_for_rows_that_continue(preset):
    blueprint, weights = build(preset)
    rows = random_batches(blueprint.objective, 2).at(0)
    fresh = outcome_of(blueprint, weights, rows)
    again = outcome_of(
        blueprint, weights, rows._replace(continues=np.array([False, True])), fresh.carry
    )
    change = np.abs(again.sums["tokens"] - fresh.sums["tokens"])
    assert change[0] < 1e-5 < 1e-3 < change[1]


@pytest.mark.parametrize("preset", ["modern", "speedrun", "gpt2"])
def test_isolated_documents_score_as_they_do_alone(preset):
    blueprint, weights = build(preset, objective__isolate_documents=True)
    rows = stack(
        [
            row_of([6, 7, EOS, 9, 10, EOS], [1, 1, 1, 2, 2, 2]),
            row_of([6, 7, EOS, PAD, PAD, PAD]),
            row_of([9, 10, EOS, PAD, PAD, PAD]),
        ]
    )
    example = prepare(blueprint.objective, rows).examples
    assert example.positions[0].tolist() == [0, 1, 2, 0, 1]
    assert example.targets.weights[0].tolist() == [1, 1, 0, 1, 1]
    packed, first, second = outcome_of(blueprint, weights, rows).sums["tokens"]
    assert packed == pytest.approx(first + second, abs=1e-5)


@pytest.mark.parametrize("preset", ["modern", "speedrun", "bert"])
def test_padding_changes_no_real_position(preset):
    blueprint, weights = build(preset, objective__name="mlm")

    @jax.jit
    def states(ids):
        visibility = Visibility.among(Places.in_order(ids.shape[1], ids != PAD))
        return blueprint.bind(weights).backbone(ids, visibility, Context.inference()).states[0, :4]

    text = [CLS, 7, 8, SEP]
    np.testing.assert_allclose(
        states(np.array([text + [PAD] * 6])), states(np.array([text])), atol=1e-5
    )
