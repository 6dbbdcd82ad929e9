"""From rows to the loss and its gradient, the same for any number of microbatches or devices."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, ArrayLike, Key

from pretrax.errors import PretraxError
from pretrax.models import Context
from pretrax.models.sharding import placed
from pretrax.objectives import Objective, Row
from pretrax.objectives.metrics import Mean, Metric
from pretrax.training.blueprint import Blueprint, Weights

INITIALIZATION, TRAINING, VALIDATION = range(3)


def key_for(seed: ArrayLike, purpose: int, step: ArrayLike = 0) -> Array:
    key = jax.random.key(seed, impl="threefry2x32")
    return jax.random.fold_in(jax.random.fold_in(key, purpose), step)


class Totals(NamedTuple):
    """Sums, which add up over microbatches and batches."""

    sums: dict[str, Array]
    counts: dict[str, Array]
    metrics: dict[str, Metric]

    def loss(self, objective: Objective, counts: dict[str, Array] | None = None) -> Array:
        """Each term's sum over its count. A term with no targets adds nothing."""
        counts, weights = counts or self.counts, objective.term_weights()
        return sum(  # type: ignore[return-value]
            weights.get(term, 1.0) * total / (counts[term] + (counts[term] == 0))
            for term, total in self.sums.items()
        )

    def report(self, objective: Objective, part: str = "") -> dict[str, float | None]:
        """Plain numbers, from totals on the host. A part's go under its label, but for "loss"."""
        report: dict[str, float | None] = {"loss": float(self.loss(objective))}
        for term, count in self.counts.items():
            report[f"{term}_loss"] = float(self.sums[term] / count) if count else None
            report[f"{term}_count"] = float(count)
        report |= {name: metric.value() for name, metric in self.metrics.items()}
        return {"loss": report["loss"]} | {labelled(part, name): x for name, x in report.items()}


def labelled(part: str, name: str) -> str:
    return f"{part}_{name}" if part else name


class Prepared(NamedTuple):
    """Everything about a batch that has an entry for each row."""

    examples: Any
    counts: dict[str, Array]
    real: Array
    keys: Key[Array, " rows"]
    carry: Any


def prepare(objective: Objective, rows: Row, indices: Array, key: Array, carry: Any) -> Prepared:
    """`indices` name the rows: a row's randomness comes from `key` and its index alone."""
    keys = jax.vmap(lambda index: jax.random.split(jax.random.fold_in(key, index)))(indices)
    examples, counts = jax.vmap(objective.prepare)(rows, keys[:, 0])
    real = jnp.any(rows.documents != 0, axis=1)
    counts = {term: jnp.where(real, count, 0).astype(jnp.float32) for term, count in counts.items()}
    return Prepared(examples, counts, real, keys[:, 1], carry)


def score(
    blueprint: Blueprint, weights: Weights, batch: Prepared, key: Array, training: bool
) -> tuple[Totals, Any]:
    """One forward pass: its totals and the next carry. Added losses count in training only."""
    context = Context.seeded(batch.keys, key, training)
    network = blueprint.bind(weights)
    # This covers an objective's own products, which an accelerator would otherwise round.
    is_float32 = blueprint.objective.model.dtype == jnp.float32
    with jax.default_matmul_precision("highest" if is_float32 else None):
        outcome = blueprint.objective.loss(network, batch.examples, batch.carry, context)
    shapes = {term: jnp.shape(sums) for term, sums in outcome.sums.items()}
    if shapes != dict.fromkeys(batch.counts, batch.real.shape):
        raise PretraxError(
            f"The objective's prepare counts the terms {sorted(batch.counts)}, so its loss must "
            f"return one sum a row for each, of shape {batch.real.shape}. It returns {shapes}."
        )
    added = context.losses if training else {}
    sums = {
        term: jnp.sum(each, where=batch.real, dtype=jnp.float32)
        for term, each in {**outcome.sums, **added}.items()
    }
    counts = {term: batch.counts.get(term, batch.real).sum(dtype=jnp.float32) for term in sums}
    figures = {n: Mean(*x.sum(0, where=batch.real[:, None])) for n, x in context.figures.items()}
    return Totals(sums, counts, {**outcome.metrics, **figures}), outcome.carry


def gradients(
    blueprint: Blueprint, weights: Weights, batch: Prepared, key: Array, microbatches: int
) -> tuple[Weights, Totals, Any]:
    """Return the gradient of the whole batch's loss, the totals, and the next carry.

    A weight that no gradient can reach, such as one behind `stop_gradient`, has no entry.
    """
    trainable: set[str] = set()

    def share_of_loss(weights: Weights, part: Prepared) -> tuple[Array, tuple[Totals, Any]]:
        weights = _record_trainable(weights, trainable)
        totals, carry = score(blueprint, weights, part, key, training=True)
        whole = {term: batch.counts.get(term, batch.real).sum() for term in totals.sums}
        return totals.loss(blueprint.objective, whole), (totals, carry)

    def accumulate(total: Weights, part: Prepared) -> tuple[Weights, tuple[Totals, Any]]:
        gradient, results = jax.grad(share_of_loss, has_aux=True)(weights, part)
        return blueprint.sharded(jax.tree.map(jnp.add, total, gradient)), results

    weights = blueprint.unstack(weights)  # once, not in every microbatch
    zeros = jax.tree.map(jnp.zeros_like, weights)
    total, results = jax.lax.scan(accumulate, zeros, _split(batch, microbatches))
    gradient = {name: jnp.asarray(g) for name, g in total.items() if name in trainable}
    return gradient, *_join(*results)


def _record_trainable(weights: Weights, trainable: set[str]) -> Weights:
    """Return `weights`. Tracing the backward pass adds the names that it reaches to `trainable`."""

    def forward(primals: Any) -> tuple[Weights, None]:
        return jax.custom_derivatives.custom_vjp_primal_tree_values(primals), None

    def backward(_: None, cotangents: Weights) -> tuple[Weights]:
        for name, layers in cotangents.items():
            if not all(isinstance(x, SymbolicZero) for x in jax.tree.leaves(layers)):
                trainable.add(name)
        return (cotangents,)

    identity = jax.custom_vjp(lambda weights: weights)
    identity.defvjp(forward, backward, symbolic_zeros=True)
    return identity(weights)


def evaluate(
    blueprint: Blueprint, weights: Weights, batch: Prepared, key: Array, microbatches: int
) -> tuple[Totals, Any]:
    parts = _split(batch, microbatches)
    return _join(*jax.lax.map(lambda part: score(blueprint, weights, part, key, False), parts))


def _split(batch: Prepared, parts: int) -> Prepared:
    """Deals the rows out in turn, so that each device keeps its own rows in every part."""

    def deal(x: Array) -> Array:
        return placed(x.reshape(len(x) // parts, parts, *x.shape[1:]).swapaxes(0, 1), None, "rows")

    return jax.tree.map(deal, batch)


def _join(totals: Totals, carry: Any) -> tuple[Totals, Any]:
    def gather(x: Array) -> Array:
        return x.swapaxes(0, 1).reshape(x.shape[0] * x.shape[1], *x.shape[2:])

    return jax.tree.map(lambda x: x.sum(0), totals), jax.tree.map(gather, carry)
