"""The tokens to be predicted, and their cross-entropy."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int

from pretrax.models import ModelSettings
from pretrax.models.parts import in_parts
from pretrax.models.sharding import devices_along, is_sharded
from pretrax.objectives.metrics import Mean

MIN_LOGIT = float(jnp.finfo(jnp.float32).min)
STATISTICS = "softmax_statistics"
SAVE_PRODUCTS_AND_STATISTICS = jax.checkpoint_policies.save_from_both_policies(
    jax.checkpoint_policies.dots_saveable, jax.checkpoint_policies.save_only_these_names(STATISTICS)
)


class Targets(NamedTuple):
    """A fixed number of slots, so that heads compute logits only here. Unused ones weigh 0."""

    columns: Int[Array, "*rows slots"]
    ids: Int[Array, "*rows slots"]
    weights: Float[Array, "*rows slots"]

    @classmethod
    def where(cls, chosen: Bool[Array, " n"], tokens: Int[Array, " n"], slots: int) -> Self:
        """The chosen tokens of one row, from the left. Columns are distinct, even if unused."""
        columns = jnp.argsort(~chosen, stable=True)[:slots]
        return cls(columns, tokens[columns], chosen[columns].astype(jnp.float32))

    def chosen(self, length: int) -> Bool[Array, "rows n"]:
        """For a batch, the inverse of `where`."""
        nowhere = jnp.zeros((len(self.columns), length), bool)
        return jnp.put_along_axis(nowhere, self.columns, self.weights > 0, axis=1, inplace=False)

    def pick(self, states: Float[Array, "rows n width"]) -> Float[Array, "rows slots width"]:
        return jnp.take_along_axis(
            states, self.columns[..., None], axis=1, mode="promise_in_bounds"
        )


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def cross_entropy(
    logits: Float[Array, "n classes"], ids: Int[Array, " n"], smoothing: float = 0.0
) -> tuple[Float[Array, " n"], Bool[Array, " n"]]:
    """Also whether the target alone came first: a tie does not count as right.

    The other classes share `smoothing` of the target's probability.
    """
    return _cross_entropy_forward(logits, ids, smoothing)[0]


def _cross_entropy_forward(
    logits: Array, ids: Array, smoothing: float
) -> tuple[tuple[Array, Array], tuple]:
    # With the target struck out, one maximum serves the softmax and the accuracy.
    reduce_on_cpu = _reduce_in_one_pass if is_sharded() else _reduce_in_place
    others, picked, other_maximum, other_sum = jax.lax.platform_dependent(
        logits, ids, cpu=reduce_on_cpu, default=_reduce_in_one_pass
    )
    peak = jnp.maximum(picked, other_maximum)
    normalizer = peak + jnp.log(other_sum * jnp.exp(other_maximum - peak) + jnp.exp(picked - peak))
    picked, normalizer = checkpoint_name((picked, normalizer), STATISTICS)
    losses = normalizer - picked
    if smoothing:
        losses += smoothing * (picked - (logits.sum(1) - picked) / (logits.shape[1] - 1))
    return (losses, picked > other_maximum), (others, picked, normalizer, ids)


def _reduce_in_place(logits: Array, ids: Array) -> tuple[Array, Array, Array, Array]:
    """Return the logits, the target's, the others' maximum, and their sum of exponentials over it.

    The returned logits are undefined at `ids`.
    """
    at_target = jnp.arange(len(ids)), ids
    others = logits.at[at_target].set(MIN_LOGIT, unique_indices=True)
    maximum = others.max(axis=1)
    return others, logits[at_target], maximum, jnp.exp(others - maximum[:, None]).sum(axis=1)


def _reduce_in_one_pass(logits: Array, ids: Array) -> tuple[Array, Array, Array, Array]:
    """Return what `_reduce_in_place` does, by an online softmax that reads each logit once."""

    def combine(left: tuple, right: tuple) -> tuple[Array, Array]:
        left_maximum, left_sum = left
        right_maximum, right_sum = right
        ratio = jnp.exp(-jnp.abs(left_maximum - right_maximum))
        total = jnp.where(
            left_maximum > right_maximum, left_sum + ratio * right_sum, right_sum + ratio * left_sum
        )
        return jnp.maximum(left_maximum, right_maximum), total

    is_target = jnp.arange(logits.shape[1]) == ids[:, None]
    if devices_along("vocabulary") > 1:  # a gather would collect the shards
        target_logits = jnp.sum(logits, axis=1, where=is_target)
    else:
        target_logits = jnp.take_along_axis(logits, ids[:, None], axis=1, mode="clip")[:, 0]
    operands = (
        jnp.where(is_target, MIN_LOGIT, jnp.maximum(logits, MIN_LOGIT)),
        jnp.ones_like(logits),
    )
    maximum, total = jax.lax.reduce(operands, (MIN_LOGIT, 0.0), combine, (1,))
    return logits, target_logits, maximum, total


def _cross_entropy_backward(smoothing: float, saved: tuple, gradients: tuple) -> tuple[Array, None]:
    others, picked, normalizer, ids = saved
    is_target = jnp.arange(others.shape[1]) == ids[:, None]
    at_target, elsewhere = jnp.expm1(picked - normalizer), jnp.exp(others - normalizer[:, None])
    if smoothing:
        at_target, elsewhere = at_target + smoothing, elsewhere - smoothing / (others.shape[1] - 1)
    return jnp.where(is_target, at_target[:, None], elsewhere) * gradients[0][:, None], None


cross_entropy.defvjp(_cross_entropy_forward, _cross_entropy_backward)


Graded = tuple[Float[Array, "rows slots"], Bool[Array, "rows slots"]]
"""Each target's cross-entropy in float32, and whether it was the first guess."""


def graded(
    logits: Float[Array, "rows slots classes"],
    ids: Int[Array, "rows slots"],
    smoothing: float = 0.0,
) -> Graded:
    flat = logits.reshape(ids.size, -1).astype(jnp.float32)
    losses, right = cross_entropy(flat, ids.ravel(), smoothing)
    return losses.reshape(ids.shape), right.reshape(ids.shape)


def summed(
    grades: Graded, weights: Float[Array, "rows slots"]
) -> tuple[Float[Array, " rows"], Mean]:
    """Each row's weighted sum of cross-entropies, and the accuracy."""
    return jnp.sum(grades[0] * weights, axis=1), Mean.of(grades[1], weights)


def token_loss(
    logits: Float[Array, "rows slots classes"],
    ids: Int[Array, "rows slots"],
    weights: Float[Array, "rows slots"],
) -> tuple[Float[Array, " rows"], Mean]:
    """For logits that exist already. `Network.token_loss` makes them a part at a time."""
    return summed(graded(logits, ids), weights)


def map_over_targets(
    function: Callable[[Any, Int[Array, " chunk"]], Any],
    inputs: Any,
    model: ModelSettings,
    vocabulary_size: int,
) -> Any:
    """Call `function`, which computes logits, on chunks of the target slots of `inputs`.

    A chunk has at most `model.logits_at_once` logits on a device. If one chunk holds every slot,
    the logits are computed once, and a bfloat16 step keeps no float32 copy of them.
    """
    rows_per_device = len(jax.tree.leaves(inputs)[0]) / devices_along("rows")
    logits_per_slot = rows_per_device * vocabulary_size / devices_along("vocabulary")
    if model.dtype == jnp.bfloat16:
        function = jax.checkpoint(function, policy=SAVE_PRODUCTS_AND_STATISTICS)
    return in_parts(function, inputs, max(1, int(model.most_logits / logits_per_slot)))
