import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

from pretrax.api import checked
from pretrax.data.vocabulary import Vocabulary
from pretrax.models import Context, Memory, ModelSettings, Places, Visibility, kernels
from pretrax.models.attention import Attention
from pretrax.models.kernels import masked_softmax
from pretrax.models.layers import ACTIVATIONS, Norm
from pretrax.training.blueprint import Blueprint


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_query_that_sees_nothing_outputs_zero_with_finite_gradients(dtype):
    def output(scores):
        return masked_softmax(scores, jnp.array([False, False])) @ jnp.array([1, 3], dtype)

    value, gradient = jax.value_and_grad(output)(jnp.array([0.5, -2], dtype))
    assert value == 0
    assert gradient.tolist() == [0, 0]


def test_masked_softmax_and_its_gradient_match_jax():
    scores, visible = jnp.array([1.0, 30, -2, 0.5]), jnp.array([True, False, True, True])
    expected = jax.jacobian(lambda s: jax.nn.softmax(s, where=visible))(scores)
    np.testing.assert_allclose(jax.jacobian(masked_softmax)(scores, visible), expected, atol=1e-6)
    np.testing.assert_allclose(
        masked_softmax(scores, visible), jax.nn.softmax(scores, where=visible)
    )


SMALL = st.lists(st.integers(0, 2), min_size=5, max_size=5)


@given(SMALL, SMALL, st.booleans(), st.sampled_from([None, 1, 3]))
def test_the_mask_is_the_conjunction_of_its_description(documents, ranks, causal, window):
    places = Places(jnp.arange(5)[None], jnp.array([documents]), jnp.array([ranks]))
    mask = np.asarray(Visibility(places, places, causal, window).mask()[0])
    for i, j in itertools.product(range(5), repeat=2):
        same = documents[i] == documents[j] != 0
        near = window is None or abs(i - j) < window
        assert mask[i, j] == (same and near and ranks[j] <= ranks[i] and (j <= i or not causal))


def test_distances_to_memory():
    memory, own = Memory.empty(ModelSettings(), 1, 2), Places.in_order(2, jnp.ones((1, 2), bool))
    distances = Visibility(own, memory.places().then(own)).distances()
    assert distances[0].tolist() == [[2, 1, 0, -1], [3, 2, 1, 0]]


@pytest.mark.parametrize(("causal", "limit"), [(False, None), (True, None), (False, 2), (True, 2)])
def test_relative_attention_matches_the_formula_pair_by_pair(causal, limit):
    settings = ModelSettings(
        width=8,
        heads=2,
        positions="relative",
        relative_segments=True,
        qk_norm=False,
        init="normal",
        init_std=0.5,
        residual_init="same",
    )
    attention = Attention(settings, nnx.Rngs(0))
    x, segments = np.random.default_rng(0).normal(size=(5, 8)), np.array([0, 0, 0, 1, 1])
    keys = Places(jnp.arange(-2, 3)[None], segments=jnp.array([segments]))
    visibility = Visibility(keys.at(jnp.array([[2, 3, 4]])), keys, causal, max_distance=limit)
    actual = attention(jnp.array([x[2:]]), jnp.array([x]), visibility, Context.inference())[0]

    def by_head(vector, dense):
        return (vector @ np.asarray(dense.kernel[...])).reshape(2, 4)

    relative = attention.positions
    u, v = np.asarray(relative.content_bias[...]), np.asarray(relative.position_bias[...])
    s, table = np.asarray(attention.segments.bias[...]), np.asarray(attention.segments.table[...])
    for i in range(2, 5):
        q, seen, scores = by_head(x[i], attention.query), range(i + 1 if causal else 5), []
        for j in seen:
            distance = np.clip(i - j, -limit, limit) if limit else i - j
            angles = distance * 10_000 ** (-np.arange(4) / 4)
            r = by_head(np.r_[np.sin(angles), np.cos(angles)], relative.projection)
            terms = (q + u) * by_head(x[j], attention.key) + (q + v) * r
            scores.append((terms + (q + s) * table[int(segments[i] != segments[j])]).sum(1) / 2)
        shares = np.exp(scores) / np.exp(scores).sum(0)
        mixed = sum(shares[j][:, None] * by_head(x[j], attention.value) for j in seen)
        expected = mixed.ravel() @ np.asarray(attention.output.kernel[...])
        np.testing.assert_allclose(actual[i - 2], expected, atol=1e-5)


def test_the_two_forms_of_gelu():
    assert ACTIVATIONS["gelu"](jnp.float32(1)) == pytest.approx(0.841345, abs=1e-6)
    assert ACTIVATIONS["gelu_tanh"](jnp.float32(1)) == pytest.approx(0.841192, abs=1e-6)


@pytest.mark.parametrize("kind", ["layer", "rms"])
@pytest.mark.parametrize(("epsilon", "expected"), [(1e-12, 1.0), (1e-6, 0.707)])
def test_the_norm_uses_its_epsilon(kind, epsilon, expected):
    norm = Norm(ModelSettings(norm=kind, norm_epsilon=epsilon), 2)
    np.testing.assert_allclose(norm(jnp.array([-0.001, 0.001])), [-expected, expected], atol=1e-3)


@pytest.mark.parametrize("preset", ["bert", "albert"])
def test_local_init_lets_a_token_move_its_neighbours_most(preset):
    blueprint = Blueprint(checked(preset).with_model(layers=1).build_objective(Vocabulary(64)))
    ids = np.tile(np.random.default_rng(0).integers(7, 64, (8, 64)), (2, 1))
    ids[8:, 30] = 6

    @jax.jit
    def states():
        network = blueprint.bind(blueprint.initialize(jax.random.key(0)))
        return blueprint.objective.encode(network, ids, Places.in_order(64)).states

    moved = np.abs(np.subtract(*np.split(states(), 2))).mean((0, 2))
    assert set(np.argsort(-moved)[:5]) == {28, 29, 30, 31, 32}


@given(SMALL, SMALL, st.booleans(), st.sampled_from([1, -1]), st.booleans())
def test_a_neighbour_is_the_visible_key_at_that_distance(documents, ranks, causal, distance, known):
    places = Places(np.arange(5)[None], jnp.array([documents]), jnp.array([ranks]))
    visibility = Visibility(places, places, causal, by_column=known)
    mask, values = np.asarray(visibility.mask()[0]), jnp.arange(1, 6)[None, :, None]
    expected = [
        j + 1 if j in range(5) and mask[j + distance, j] else 0 for j in np.arange(5) - distance
    ]
    assert visibility.neighbour(values, distance).ravel().tolist() == expected


def test_local_init_with_rotary_positions_sends_each_head_to_its_neighbour(monkeypatch):
    def watched(scores, visible):
        seen.append(masked_softmax(scores, visible))
        return seen[-1]

    blueprint, seen = (
        Blueprint(checked("modern").with_model(layers=1).build_objective(Vocabulary(512))),
        [],
    )
    monkeypatch.setattr(kernels, "masked_softmax", watched)
    ids = np.random.default_rng(0).integers(7, 512, (32, 64))
    blueprint.bind(blueprint.initialize(jax.random.key(0))).backbone(
        ids, Visibility.among(Places.in_order(64)), Context.inference()
    )
    assert (seen[0][:, :, 30].mean(0).argmax(-1) - 30).tolist() == [-1, 1, -2, 2]
