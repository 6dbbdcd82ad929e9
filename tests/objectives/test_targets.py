import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import EOS, prepare, row_of, small_config, stack

from pretrax.data.vocabulary import Vocabulary
from pretrax.objectives import token_loss


def shifted(row):
    objective = small_config().build_objective(Vocabulary(32, pad=EOS))
    return prepare(objective, stack([row])).examples


def test_labels_are_shifted_once():
    inputs, targets, *_ = shifted(row_of([6, 7, 8, 9]))
    assert (inputs.tolist(), targets.ids.tolist()) == ([[6, 7, 8]], [[7, 8, 9]])
    assert token_loss(jax.nn.one_hot(inputs + 1, 32), targets.ids, targets.weights)[1].value() == 1


def test_eos_is_scored_when_it_is_also_the_padding():
    targets = shifted(row_of([7, 8, EOS, EOS, EOS], documents=[1, 1, 1, 0, 0])).targets
    assert (targets.ids.tolist(), targets.weights.tolist()) == ([[8, 5, 5, 5]], [[1, 1, 0, 0]])


def test_the_loss_of_bfloat16_logits_is_float32_and_a_tie_is_not_right():
    logits = jnp.zeros((1, 1, 50_000), jnp.bfloat16)
    sums, accuracy = token_loss(logits, jnp.array([[7]]), jnp.ones((1, 1)))
    assert sums[0] == pytest.approx(10.8198, abs=1e-3)
    assert accuracy.value() == 0


@given(st.integers(0, 10**6), st.sampled_from([0.1, 5, 200]))
def test_cross_entropy_and_its_gradient_match_optax(seed, scale):
    rng = np.random.default_rng(seed)
    logits, ids = jnp.float32(rng.normal(0, scale, (2, 3, 5))), rng.integers(5, size=(2, 3))
    weights = rng.random((2, 3), np.float32)

    def reference(logits):
        return jnp.sum(optax.softmax_cross_entropy_with_integer_labels(logits, ids) * weights)

    loss, gradient = jax.value_and_grad(lambda x: token_loss(x, ids, weights)[0].sum())(logits)
    assert loss == pytest.approx(float(reference(logits)), rel=1e-5, abs=1e-4)
    np.testing.assert_allclose(gradient, jax.grad(reference)(logits), atol=1e-4)
    right = np.average(logits.argmax(-1) == ids, weights=weights)
    assert token_loss(logits, ids, weights)[1].value() == pytest.approx(right, abs=1e-6)
