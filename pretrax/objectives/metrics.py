"""Metrics are sums until they are read, so they add up over microbatches, devices and batches."""

from typing import NamedTuple, Protocol, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float


class Metric(Protocol):
    """A pytree whose leaves can be added."""

    def value(self) -> float | None:
        """None if nothing was counted."""


class Mean(NamedTuple):
    total: Float[Array, ""]
    weight: Float[Array, ""]

    @classmethod
    def of(cls, values: Array, weights: Array) -> Self:
        weights = weights.astype(jnp.float32)
        return cls(jnp.sum(values * weights), jnp.sum(weights))

    def value(self) -> float | None:
        return float(self.total / self.weight) if self.weight else None


class Majority(NamedTuple):
    """The accuracy of always giving the commoner of two answers."""

    positives: Mean

    def value(self) -> float | None:
        share = self.positives.value()
        return None if share is None else max(share, 1 - share)


class AreaUnderCurve(NamedTuple):
    """The chance that a positive outscores a negative. Logits within 1/32 may count as a tie."""

    histograms: Float[Array, "2 bins"]

    @classmethod
    def of(cls, logits: Array, labels: Bool[Array, "..."], weights: Array) -> Self:
        bins = jnp.clip((logits + 16) * 32, 0, 1023).astype(jnp.int32)
        empty = jnp.zeros((2, 1024))
        return cls(empty.at[labels.astype(jnp.int32), bins].add(weights.astype(jnp.float32)))

    def value(self) -> float | None:
        negatives, positives = np.asarray(self.histograms, np.float64)
        pairs = negatives.sum() * positives.sum()
        return float(positives @ (negatives.cumsum() - negatives / 2) / pairs) if pairs else None
