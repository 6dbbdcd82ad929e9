import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import assert_trees_close, small_config

import pretrax
from pretrax.models import Context, Places
from pretrax.models.feed_forward import Experts, FeedForward

ROWS, LENGTH, WIDTH = 3, 24, 16
X = np.random.default_rng(0).normal(size=(ROWS, LENGTH, WIDTH)).astype("f")
REAL = np.arange(LENGTH) >= np.array([[0], [5], [0]])


def layer(experts, **settings):
    model = small_config("gpt2", model__experts=experts, model__init_std=0.4, **settings).model
    return Experts(model, nnx.Rngs(0))


def run(module, x, training, ranks=None):
    context = Context.inference()
    context.training = training
    places = Places.in_order(LENGTH, REAL)._replace(ranks=ranks)
    return module(x, places, context), context.losses, context.figures


def naive(module, x, capacity, order):
    """Token by token, as the paper describes it."""
    output, balance, drops = jnp.zeros(x.shape), [], []
    choices = np.argmax(X @ np.asarray(jax.lax.stop_gradient(layer(4).router.kernel[...])), -1)
    gates = jax.nn.softmax(x @ module.router.kernel[...])
    every = jnp.einsum("rnw,ewh->rneh", x, module.up.kernel[...]) + module.up.bias[...]
    every = (
        jnp.einsum("rneh,ehw->rnew", jax.nn.gelu(every), module.down.kernel[...])
        + module.down.bias[...]
    )
    served = np.zeros((ROWS, LENGTH, 4))
    for row in range(ROWS):
        load = np.zeros(4)
        for column in (column for column in order if REAL[row, column]):
            load[choices[row, column]] += 1
            served[row, column, choices[row, column]] = load[choices[row, column]] <= capacity
        balance.append(0.01 * 4 * jnp.sum(load / load.sum() * gates[row][REAL[row]].mean(0)))
        drops.append(load.sum() - served[row].sum())
    output = jnp.einsum("rne,rnew->rnw", served * gates, every)
    return output, jnp.stack(balance), drops


@pytest.mark.parametrize(("training", "backward"), [(True, False), (True, True), (False, False)])
def test_routing_matches_a_naive_reference(training, backward):
    module, order = layer(4, model__expert_capacity=0.9), range(LENGTH)[:: -1 if backward else 1]
    ranks = np.tile(order, (ROWS, 1)) if backward else None
    output, losses, figures = jax.jit(lambda x: run(module, x, training, ranks))(X)
    expected, balance, drops = naive(module, X, 5 if training else LENGTH, order)
    assert_trees_close((output, losses["balance"]), (expected, balance), 1e-4)
    assert figures["expert_drops"].tolist() == np.c_[drops, REAL.sum(1)].tolist()
    assert (sum(drops) > 0) == training
    if training:
        ours = jax.jit(jax.grad(lambda m, x: (run(m, x, True, ranks)[0] * X).sum(), (0, 1)))
        theirs = jax.grad(lambda m, x: (naive(m, x, 5, order)[0] * X).sum(), (0, 1))
        assert_trees_close(ours(module, X), theirs(module, X), 1e-3)


def test_one_expert_is_the_dense_model():
    module = layer(1)
    dense = FeedForward(module.settings, nnx.Rngs(1))
    dense.up.kernel[...], dense.down.kernel[...] = module.up.kernel[0], module.down.kernel[0]
    output, losses, _ = run(module, X, True)
    np.testing.assert_allclose(output[REAL], run(dense, X, True)[0][REAL], atol=1e-5)
    np.testing.assert_allclose(losses["balance"], 0.01, rtol=1e-5)
    assert small_config("switch", model__experts=1) == small_config("t5")


def test_flops_count_the_router_and_the_spare_capacity():
    dense, sparse = (
        pretrax.plan(pretrax.get_config(name, {"model.layers": 1})) for name in ("t5", "switch")
    )
    assert 1.05 < sparse["flops_per_step"] / dense["flops_per_step"] < 1.25
    assert sparse["parameters"] - dense["parameters"] == 7 * 2 * 128 * 512 + 128 * 8
