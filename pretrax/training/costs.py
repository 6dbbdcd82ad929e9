"""What a step costs, read off its traced computation. No objective needs a formula of its own."""

import timeit
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import partial_eval
from jaxtyping import Array

from pretrax.objectives import Objective
from pretrax.training import losses
from pretrax.training.blueprint import Blueprint, Weights
from pretrax.training.flop_count import count_flops
from pretrax.training.muon import count_newton_schulz_flops
from pretrax.training.optimizers import rule_of
from pretrax.training.settings import OptimizerSettings


def _prepare_blank_batch(objective: Objective, row_count: int, training: bool) -> losses.Prepared:
    batch = jax.tree.map(
        lambda x: jnp.broadcast_to(x, (row_count, *np.shape(x))), objective.blank()
    )
    carry = objective.initial_carry(row_count, training)
    return losses.prepare(objective, batch, jnp.arange(row_count), jax.random.key(0), carry)


def loss_of(blueprint: Blueprint, rows: int, training: bool = True) -> Callable[[Weights], Array]:
    """The loss of so many rows in one piece. Only for tracing."""
    objective = blueprint.objective

    def loss(weights: Weights) -> Array:
        batch = _prepare_blank_batch(objective, rows, training)
        totals, _ = losses.score(blueprint, weights, batch, jax.random.key(0), training)
        return totals.loss(objective)

    return loss


class StepFlops(NamedTuple):
    model: int
    optimizer: int
    is_static: bool
    """False if the data decides how often a product runs."""


def count_step_flops(
    blueprint: Blueprint, optimizer: OptimizerSettings, row_count: int
) -> StepFlops:
    """Count the products that a step executes: the model's, and those of Muon's update.

    The count is that of the portable step, so no device, mesh or microbatch count changes it.
    It has no recomputation, no padding for a kernel, and XLA's attention.
    """
    portable = blueprint.with_model(
        precision="float32",
        rematerialize="none",
        attention="xla",
        logits_at_once=2**62,
        scan_layers=True,
    )

    def compute_gradients(weights: Weights) -> tuple[Weights, losses.Totals, Any]:
        batch = _prepare_blank_batch(portable.objective, row_count, training=True)
        return losses.gradients(portable, weights, batch, jax.random.key(0), microbatches=1)

    trace = jax.make_jaxpr(compute_gradients, return_shape=True)
    traced, (gradients, _, _) = trace(portable.abstract())
    live_jaxpr, _ = partial_eval.dce_jaxpr(traced.jaxpr, True)
    model_count = count_flops(live_jaxpr)
    optimizer_flops = sum(
        count_newton_schulz_flops(spec.shape)
        for name, spec in portable.specs.items()
        if name in gradients and rule_of(optimizer, spec) == "muon"
    )
    return StepFlops(model_count.flops, optimizer_flops, model_count.is_static)


def matrix_rate() -> float:
    """The FLOPs a second of a large matrix product on the first device, in its usual precision."""
    size, dtype = (1024, jnp.float32) if jax.default_backend() == "cpu" else (8192, jnp.bfloat16)
    square, multiply = jnp.ones((size, size), dtype), jax.jit(jnp.matmul)
    seconds = timeit.repeat(
        lambda: multiply(square, square).block_until_ready(), number=1, repeat=20
    )
    return 2 * size**3 / min(seconds)
