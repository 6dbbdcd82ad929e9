import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_trees_close, build

from pretrax.training.blueprint import WeightSpec
from pretrax.training.optimizers import Schedule, build_optimizer, rule_of, warmup_steps
from pretrax.training.settings import OptimizerSettings


def rates(steps=6, **settings):
    settings = OptimizerSettings(**{"lr": 1, "warmup": 2, "decay_start": 0} | settings)
    schedule = Schedule.of(settings, steps, warmup_steps(settings, steps))
    return schedule.rate(settings.schedule, jnp.arange(steps + 1))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0, 0.5, 1, 0.75, 0.5, 0.25, 0]),
        ({"warmup": 1 / 3}, [0, 0.5, 1, 0.75, 0.5, 0.25, 0]),
        ({"warmup": 0, "decay_start": 2 / 3}, [1, 1, 1, 1, 1, 0.5, 0]),
        ({"decay_end": 2 / 3, "floor": 0.1}, [0, 0.5, 1, 0.55, 0.1, 0.1, 0.1]),
        ({"schedule": "cosine"}, [0, 0.5, 1, 0.85355, 0.5, 0.14645, 0]),
        ({"schedule": "constant"}, [0, 0.5, 1, 1, 1, 1, 1]),
        ({"schedule": "inverse_sqrt"}, [0, 0.5, 1, 0.81650, 0.70711, 0.63246, 0.57735]),
    ],
)
def test_schedules(settings, expected):
    np.testing.assert_allclose(rates(**settings), expected, atol=1e-5)


def descend(optimizer, weights, gradients):
    @jax.jit
    def step(weights, state, gradient):
        updates, state = optimizer.update(gradient, state, weights)
        return optax.apply_updates(weights, updates), state

    state = optimizer.init(weights)
    for gradient in gradients:
        weights, state = step(weights, state, gradient)
    return weights


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_decay_reaches_matrices_and_embeddings_but_no_scale_or_bias(name):
    blueprint, weights = build("xlnet", model__layers=1)
    ones, zeros = (jax.tree.map(fill, weights) for fill in (np.ones_like, np.zeros_like))
    settings = OptimizerSettings(name=name, weight_decay=0.1)
    for key, after in descend(
        build_optimizer(settings, blueprint.specs, 0.1), ones, [zeros]
    ).items():
        np.testing.assert_allclose(
            after, 1 if key.endswith(("scale", "bias")) else 0.99, err_msg=key
        )


def test_muon_takes_hidden_matrices_by_role_not_rank():
    specs = build("bert", model__tie_head=False)[0].specs
    by_muon = {name for name, spec in specs.items() if rule_of(OptimizerSettings(), spec) == "muon"}
    assert by_muon == {name for name in specs if name.endswith("kernel")} - {
        "heads.sentence.kernel"
    }


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("adamw", optax.adamw(0.1, b1=0.8, b2=0.99, weight_decay=0.2)),
        ("lamb", optax.lamb(0.1, b1=0.8, b2=0.99, eps=1e-8, weight_decay=0.2)),
        ("muon", optax.contrib.muon(0.1, beta=0.85, weight_decay=0.2, consistent_rms=0.2)),
    ],
)
def test_a_stack_is_updated_as_optax_would_update_its_layers_apart(name, reference):
    rng = np.random.default_rng(0)
    weight, *gradients = jnp.float32(
        rng.normal(size=(4, 2, 4, 6)) * np.array([1, 10])[:, None, None]
    )
    specs = {"w": WeightSpec((2, 4, 6), "matrix", ("layers", None, None))}
    ours = build_optimizer(OptimizerSettings(name=name, weight_decay=0.2, clip=None), specs, 0.1)
    actual = descend(ours, {"w": weight}, [{"w": g} for g in gradients])["w"]
    assert_trees_close(list(actual), descend(reference, list(weight), map(list, gradients)), 1e-4)


@pytest.mark.parametrize(("scale", "side"), [("outputs", 4), ("longer_side", 16)])
def test_muon_scales_a_narrowing_matrix_by_the_side_that_is_asked(scale, side):
    specs = {"w": WeightSpec((16, 4), "matrix", (None, None))}
    optimizer = build_optimizer(OptimizerSettings(muon_scale=scale), specs, 1.0)
    gradient = jnp.float32(np.random.default_rng(0).normal(size=(16, 4)))
    moved = descend(optimizer, {"w": jnp.zeros((16, 4))}, [{"w": gradient}])["w"]
    # Five Newton-Schulz steps leave the singular values within 0.35 of 1.
    np.testing.assert_allclose(np.linalg.svd(moved)[1], 0.2 * side**0.5, rtol=0.35)


def test_berts_adam_has_no_bias_correction_and_gradients_are_clipped():
    settings = OptimizerSettings(
        name="adamw", beta1=0.9, beta2=0.999, bias_correction=False, epsilon=0.01
    )
    optimizer = build_optimizer(settings, {"w": WeightSpec((2,), "bias", (None,))}, 1.0)
    after = descend(optimizer, {"w": jnp.zeros(2)}, [{"w": jnp.array([3.0, 4])}])["w"]
    clipped = np.array([0.6, 0.8])
    np.testing.assert_allclose(after, -0.1 * clipped / (0.001**0.5 * clipped + 0.01), rtol=1e-4)


def test_rates_decay_by_layer_and_scale_by_role():
    blueprint, weights = build("bert")
    settings = OptimizerSettings(name="adamw", layer_decay=0.5, embedding_rate=3, clip=None)
    ones, zeros = (jax.tree.map(fill, weights) for fill in (np.ones_like, np.zeros_like))
    moved = descend(build_optimizer(settings, blueprint.specs, 1.0), zeros, [ones])
    expected = {
        "heads.sentence.kernel": 1,
        "backbone.pooler.bias": 1,
        "backbone.encoder.blocks.attention_norm.scale": [[0.25], [0.5]],
        "backbone.embeddings.norm.scale": 0.125,
        "backbone.embeddings.tokens": 3 * 0.125,
    }
    for name, rate in expected.items():
        np.testing.assert_allclose(-moved[name], np.broadcast_to(rate, moved[name].shape), 1e-4)
