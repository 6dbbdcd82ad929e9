import typing

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_trees_close, build, prepare, random_batches

from pretrax.models import Context, Encoder, Places, Visibility
from pretrax.models.backbone import Encoded
from pretrax.models.block import FeedForward
from pretrax.models.settings import DropoutSite
from pretrax.training import losses

pytestmark = pytest.mark.integration


def gradients(blueprint, weights, microbatches=1):
    batch = prepare(blueprint.objective, random_batches(blueprint.objective, 2).at(0))
    run = jax.jit(lambda w: losses.gradients(blueprint, w, batch, jax.random.key(0), microbatches))
    return run(weights)


@pytest.mark.parametrize(
    ("preset", "settings"),
    [
        ("gpt3", {"model__layers": 3}),  # one period of windows, and a remainder
        ("albert", {"objective__masking": "token"}),  # every weight shared
        ("transformer_xl", {}),  # some weights shared, and memory
    ],
)
def test_scanned_and_unrolled_layers_read_the_same_weights_alike(preset, settings):
    (unrolled, weights), (scanned, _) = (
        build(preset, model__scan_layers=scan, model__dropout=0.2, **settings)
        for scan in (False, True)
    )
    assert scanned.specs == unrolled.specs
    assert_trees_close(gradients(scanned, weights), gradients(unrolled, weights), 2e-5)


@pytest.mark.parametrize("preset", ["bert", "xlnet", "electra"])
def test_trimming_the_last_layer_changes_no_gradient_or_dropout_sample(monkeypatch, preset):
    sites = typing.get_args(DropoutSite)
    blueprint, weights = build(preset, model__dropout=0.2, model__dropout_sites=sites)
    trimmed, encode = gradients(blueprint, weights), Encoder.__call__

    def whole_then_picked(*arguments, at=None):
        states, layer_inputs = encode(*arguments)
        picked = states if at is None else jnp.take_along_axis(states, at[..., None], 1)
        return Encoded(picked, layer_inputs)

    monkeypatch.setattr(Encoder, "__call__", whole_then_picked)
    assert_trees_close(trimmed, gradients(blueprint, weights), 2e-5)


def test_shared_weights_are_stored_once():
    specs = build("transformer_xl")[0].specs
    assert specs["backbone.encoder.blocks.attention.positions.content_bias"].shape == (1, 2, 8)
    assert specs["backbone.encoder.blocks.attention.query.kernel"].shape == (2, 16, 16)


@pytest.mark.parametrize(("windows", "reach"), [((2,), 2), ((2, 4), 4), ((0, 2), 7)])
def test_each_layer_takes_its_window_from_the_pattern(windows, reach):
    blueprint, weights = build(model__windows=windows)
    ids = jnp.full((2, 8), 6).at[1, 0].set(7)
    places = Places.in_order(8)
    encode = jax.jit(lambda w: blueprint.objective.encode(blueprint.bind(w), ids, places))
    first, second = encode(weights).states
    assert np.flatnonzero(np.abs(first - second).max(1) > 1e-6).tolist() == list(range(reach + 1))


@pytest.mark.parametrize(("scan", "microbatches"), [(False, 1), (True, 2)])
def test_a_layer_can_add_a_loss_term(monkeypatch, scan, microbatches):
    blueprint, weights = build(model__scan_layers=scan)
    plain_gradient, plain, _ = gradients(blueprint, weights)
    forward = FeedForward.__call__

    def penalized(self, x, places, context):
        context.add_loss("size", jnp.full(len(x), jnp.sum(self.up.kernel[...] ** 2) / 2))
        return forward(self, x, places, context)

    monkeypatch.setattr(FeedForward, "__call__", penalized)
    gradient, totals, _ = gradients(blueprint, weights, microbatches)
    name, objective = "backbone.encoder.blocks.feed_forward.up.kernel", blueprint.objective
    added = totals.loss(objective) - plain.loss(objective)
    assert added == pytest.approx(float(jnp.sum(weights[name] ** 2) / 2), rel=1e-5)
    np.testing.assert_allclose(gradient[name] - plain_gradient[name], weights[name], atol=1e-5)


@pytest.mark.parametrize(
    ("preset", "settings"),
    [("speedrun", {"model__experts": 2}), ("xlnet", {}), ("bert", {"model__scan_layers": True})],
)
def test_the_states_at_some_columns_are_those_of_the_whole_pass(preset, settings):
    blueprint, weights = build(preset, objective__name="mlm", **settings)
    ids, columns = np.random.default_rng(0).integers(6, 32, (2, 9)), np.array([[8, 0], [3, 4]])
    visibility = Visibility.among(Places.in_order(9, np.arange(9) < np.array([[9], [5]])))

    @jax.jit
    def states(at):
        return blueprint.bind(weights).backbone(ids, visibility, Context.inference(), at=at).states

    expected = np.take_along_axis(states(None), columns[..., None], 1)
    np.testing.assert_allclose(states(columns), expected, atol=1e-5)
