import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import (
    CLS,
    PAD,
    PAPERS,
    SEP,
    assert_trees_close,
    build,
    prepare,
    random_batches,
    random_store,
    row_of,
    slow,
    stack,
)

from pretrax import PretraxError
from pretrax.data.batches import ValidationBatches
from pretrax.objectives import Objective, Outcome, Packed
from pretrax.settings import Settings
from pretrax.training import losses
from pretrax.training.blueprint import Blueprint
from pretrax.training.mesh import MeshShape
from pretrax.training.optimizers import Schedule
from pretrax.training.settings import OptimizerSettings
from pretrax.training.step import Stepper

# With no momentum, Adam's first moment is the step's gradient.
PLAIN = OptimizerSettings(name="adamw", beta1=0, clip=None, lr=1e-6, warmup=0, schedule="constant")
SEED = np.uint32(0)


def start(stepper, weights):
    def placed(like, value):
        return jax.device_put(np.array(value, like.dtype), like.sharding)

    state = jax.tree.map(lambda a: placed(a, np.zeros(a.shape)), stepper.abstract_state)
    return state._replace(weights=jax.tree.map(placed, stepper.abstract_state.weights, weights))


def take_steps(blueprint, weights, batches, mesh=(1, 1, 1), microbatches=1, optimizer=PLAIN):
    stepper = Stepper(blueprint, optimizer, MeshShape(*mesh), len(batches[0].tokens), microbatches)
    state, results = start(stepper, weights), []
    for rows in batches:
        state, result = stepper.step(state, rows, SEED, Schedule.of(optimizer, 10, 0))
        results.append(result)
    return jax.device_get((state, results))


def gradient_of(state):
    return state.optimizer["moments"].inner_states["adam"].inner_state.mu


@functools.cache
def two_steps(preset, mesh, microbatches):
    """With dropout on, carried memory, and one device's rows holding no target at all."""
    blueprint, weights = build(preset, model__dropout=0.2, model__layers=1 + (preset == "gpt3"))
    batches = [random_batches(blueprint.objective, 8).at(step) for step in range(2)]
    batches[1].documents[:2] = 0
    state, results = take_steps(blueprint, weights, batches, mesh, microbatches)
    return gradient_of(state), state.carry, [r.totals.report(blueprint.objective) for r in results]


@pytest.mark.parametrize(("mesh", "microbatches"), [slow((1, 1, 1), 4), ((4, 1, 1), 2)])
@pytest.mark.parametrize(
    "preset", [p if p in ("bert", "xlnet") else slow(p) for p in (*PAPERS, "transformer", "switch")]
)
def test_loss_and_gradients_do_not_depend_on_microbatches_or_devices(preset, mesh, microbatches):
    assert_trees_close(two_steps(preset, mesh, microbatches), two_steps(preset, (1, 1, 1), 1), 2e-5)


def test_sharded_weights_give_the_same_update_with_muon():
    blueprint, weights = build(model__layers=1)
    batches, muon = (
        [random_batches(blueprint.objective, 4).at(0)],
        OptimizerSettings(lr=0.01, epsilon=1e-4),
    )
    one, sharded = (
        take_steps(blueprint, weights, batches, mesh, optimizer=muon)
        for mesh in ((1, 1, 1), (1, 2, 2))
    )
    assert_trees_close(sharded, one, 2e-5)
    state = Stepper(blueprint, muon, MeshShape(1, 2, 2), 4, 1).abstract_state
    for leaf in jax.tree.leaves((state.weights, state.optimizer)):
        assert leaf.ndim < 2 or np.prod(leaf.sharding.shard_shape(leaf.shape)) == leaf.size // 4


class TokenValues(Objective):
    """Each real token is a target, and its id is its loss."""

    def layout(self):
        return Packed(self.vocabulary, 3)

    def prepare(self, row, key):
        return row, {"tokens": jnp.sum(row.documents != 0)}

    def loss(self, network, batch, carry, context):
        return Outcome({"tokens": jnp.sum(batch.tokens * (batch.documents != 0), 1, jnp.float32)})


def token_values():
    model, weights = build(model__layers=1)
    objective = model.objective
    return Blueprint(TokenValues(Settings(), objective.model, objective.vocabulary, 3)), weights


@pytest.mark.parametrize(("mesh", "microbatches"), [((1, 1, 1), 2), ((2, 1, 1), 1)])
def test_the_loss_is_a_sum_over_a_count_not_a_mean_of_means(mesh, microbatches):
    blueprint, weights = token_values()
    rows = stack([row_of([4, 0, 0], [1, 0, 0]), row_of([0, 0, 0], [1, 1, 1])])
    _, [result] = take_steps(blueprint, weights, [rows], mesh, microbatches)
    assert result.totals.report(blueprint.objective)["loss"] == 1


@pytest.mark.parametrize("batch_size", [1, 2, 8])
def test_validation_weighs_a_short_last_batch_rightly(batch_size):
    blueprint, weights = token_values()
    rows = [row_of([loss, 0, 0]) for loss in (1, 1, 1, 1, 6)] + [row_of([0, 0, 0])] * 7
    batches = [
        (stack(rows[i : i + batch_size]), np.arange(batch_size)) for i in range(0, 5, batch_size)
    ]
    totals = Stepper(blueprint, PLAIN, MeshShape(), batch_size, 1).validate(weights, batches)
    assert totals.report(blueprint.objective) == {"loss": 2, "tokens_loss": 2, "tokens_count": 5}


@pytest.mark.parametrize("preset", ["electra", "xlnet"])
def test_validation_repeats_at_any_batch_size_without_dropout(preset):
    def validate(batch_size, dropout):
        blueprint, weights = build(preset, model__dropout=dropout, model__layers=1)
        batches = ValidationBatches(random_store(), blueprint.objective.layout(), batch_size, 10**6)
        totals = Stepper(blueprint, PLAIN, MeshShape(), batch_size, 1).validate(weights, batches)
        return totals.report(blueprint.objective)

    assert validate(3, dropout=0.5) == pytest.approx(validate(8, dropout=0), rel=1e-5)


def test_a_model_of_zero_logits_scores_the_log_of_its_vocabulary_on_each_token_once():
    blueprint, weights = build(model__layers=1)
    objective, store = blueprint.objective, random_store()
    batches = ValidationBatches(store, objective.layout(), 4, 10**6)
    zeros = jax.tree.map(np.zeros_like, weights)
    report = Stepper(blueprint, PLAIN, MeshShape(), 4, 1).validate(zeros, batches).report(objective)
    assert report["loss"] == pytest.approx(3.4657, abs=1e-4)
    assert report["tokens_count"] == len(store.tokens) - 1


def test_a_batch_with_no_targets_has_zero_loss_and_zero_gradients():
    blueprint, weights = build(objective__name="mlm", model__layers=1)
    state, [result] = take_steps(blueprint, weights, [stack([row_of([CLS, SEP, PAD])])])
    assert result.totals.report(blueprint.objective)["loss"] == 0
    assert not any(g.any() for g in gradient_of(state).values())


def test_identical_rows_are_corrupted_differently_by_row_step_and_seed():
    objective = build(objective__name="mlm")[0].objective
    rows = stack([row_of(np.arange(128) % 20 + 6)] * 8)

    @jax.jit
    def draw(seed, step):
        key = losses.key_for(seed, losses.TRAINING, step)
        batch = losses.prepare(objective, rows, jnp.arange(8), key, None)
        return batch.examples.inputs, jax.random.key_data(batch.keys)

    for drawn in zip(draw(0, 0), draw(0, 1), draw(1, 0), strict=True):
        assert len(np.unique(np.concatenate(drawn), axis=0)) == 24
    assert_trees_close(draw(0, 1), draw(0, 1), 0)


def test_bfloat16_compute_keeps_float32_weights_and_losses():
    blueprint, weights = build("xlnet", model__precision="bfloat16", model__layers=1)
    rows = random_batches(blueprint.objective, 4).at(0)
    state, [half] = take_steps(blueprint, weights, [rows])
    exact = build("xlnet", model__layers=1)[0]
    key = losses.key_for(SEED, losses.TRAINING)
    batch = jax.jit(
        lambda: losses.prepare(
            exact.objective, rows, np.arange(4), key, exact.objective.initial_carry(4, True)
        )
    )()
    full, _ = jax.jit(lambda w: losses.score(exact, w, batch, key, True))(weights)
    assert 0 < abs(half.totals.sums["tokens"] / full.sums["tokens"] - 1) < 0.02
    assert {leaf.dtype for leaf in jax.tree.leaves((state.weights, half))} == {np.dtype("float32")}
    # An update of 1e-6 is far below what bfloat16 could add to these weights.
    name = "backbone.encoder.blocks.feed_forward.up.kernel"
    assert np.median(np.abs(state.weights[name] - weights[name])) == pytest.approx(1e-6, rel=0.05)


def test_one_compiled_step_serves_every_rate_seed_and_length_and_donates_its_state():
    blueprint, _ = build(objective__name="memory_lm", model__layers=1)
    stepper = Stepper(blueprint, OptimizerSettings(), MeshShape(2, 1, 1), 4, 2)
    batches, state = random_batches(blueprint.objective, 4), stepper.initialize(SEED)
    for step, (lr, steps, warmup) in enumerate([(0.1, 10, 0), (0.2, 1000, 4), (0.3, 20, 2)]):
        given, schedule = state, Schedule.of(OptimizerSettings(lr=lr), steps, warmup)
        state, result = stepper.step(state, batches.at(step), np.uint32(step), schedule)
        assert result.rate == pytest.approx([0.1, 0.05, 0.3][step])
        assert all(weight.is_deleted() for weight in given.weights.values())
    assert stepper.steps[""]._cache_size() == 1


def test_the_backbone_starts_the_same_under_every_objective():
    clm, rtd = (build(objective__name=name, model__layers=1)[0] for name in ("clm", "rtd"))
    first, second = (jax.jit(b.initialize)(jax.random.key(0)) for b in (clm, rtd))
    shared = [name for name in first if name.startswith("backbone.")]
    assert_trees_close([first[name] for name in shared], [second[name] for name in shared], 0)


def test_a_loss_that_returns_a_mean_is_refused():
    class Averaging(TokenValues):
        def loss(self, *arguments):
            return Outcome({"tokens": super().loss(*arguments).sums["tokens"].mean()})

    blueprint, weights = token_values()
    objective = Averaging(**vars(blueprint.objective))
    batch = prepare(objective, stack([row_of([6, 7, 8])]))
    with pytest.raises(PretraxError, match="one sum a row"):
        losses.score(Blueprint(objective), weights, batch, jax.random.key(0), True)
