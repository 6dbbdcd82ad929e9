"""The inputs of one attention call, which every kernel takes."""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32

from pretrax.models.visibility import Visibility

Heads = Float[Array, "rows heads n head_width"]
Bias = Callable[[Heads, Visibility], Float[Array, "#rows heads q #k"]]


@dataclass(frozen=True)
class AttentionDropout:
    rate: float
    seeds: UInt32[Array, "rows 2"]
    query_indices: Int[Array, "#rows q"]
    """The index of each query in its sequence. Computing fewer queries then changes no mask."""
    sequence_length: int

    def compute_offsets(self, head_count: int, key_count: int) -> UInt32[Array, "#rows heads q"]:
        """Return the random counter of each query's first key. Later keys count up from it."""
        head_starts = jnp.arange(head_count)[:, None] * self.sequence_length
        return (head_starts + self.query_indices[:, None]).astype(jnp.uint32) * key_count


@dataclass(frozen=True)
class Problem:
    """One call of attention, after its projections. `k` and `v` may have fewer heads than `q`."""

    q: Heads
    k: Heads
    v: Heads
    visibility: Visibility
    shift: Float[Array, "heads 1 head_width"] | None = None
    """Added to the queries where they meet the keys."""
    biases: tuple[Bias, ...] = ()
    """Each gets some queries with their visibility, and adds to their scores."""
    dropout: AttentionDropout | None = None

    @property
    def scale(self) -> float:
        return self.q.shape[-1] ** -0.5

    def shift_queries(self) -> Heads:
        """Return the queries as they multiply the keys."""
        if self.shift is None:
            return self.q.astype(self.v.dtype)
        return (self.q + self.shift).astype(self.v.dtype)

    def compute_bias(self) -> Float[Array, "#rows heads q #k"] | None:
        """Return the sum of `biases`, which is added to the scores before they are scaled."""
        if not self.biases:
            return None
        first, *others = (bias(self.q, self.visibility) for bias in self.biases)
        return sum(others, first)
