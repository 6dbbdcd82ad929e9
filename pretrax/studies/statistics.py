"""Intervals and tests for scores that vary both with the training seed and with the test items."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import optimize, special

LEVEL = 0.05
SMALLEST_P = 1e-12

Bounds = tuple[float, float]
UNBOUNDED = (-math.inf, math.inf)
METRIC_BOUNDS: dict[str, Bounds] = {
    **dict.fromkeys(("accuracy", "f1", "exact_match"), (0.0, 1.0)),
    **dict.fromkeys(("spearman", "pearson"), (-1.0, 1.0)),
    **dict.fromkeys(("bleu", "chrf"), (0.0, 100.0)),
    **dict.fromkeys(("bits_per_byte", "rmse"), (0.0, math.inf)),
    "perplexity": (1.0, math.inf),
}
"""By a part of the metric's name: "f1" covers "entity_f1"."""


def get_metric_bounds(metric: str) -> Bounds:
    return next((bounds for name, bounds in METRIC_BOUNDS.items() if name in metric), UNBOUNDED)


def get_difference_bounds(metric: str) -> Bounds:
    low, high = get_metric_bounds(metric)
    return low - high, high - low


class Sample(NamedTuple):
    """One arm on one yardstick."""

    values: Float[np.ndarray, " seeds"]
    resampled: Float[np.ndarray, "seeds resamples"]
    """On bootstrap samples of the items. Those of arms with the same items correspond."""
    items: int


class Variance(NamedTuple):
    value: float
    freedom: float


class Estimate(NamedTuple):
    mean: float
    parts: tuple[Variance, ...]

    def margin(self, level: float = LEVEL) -> float:
        """Banerjee's: each part keeps its own quantile.

        Pooled degrees of freedom would trust a seed variance that is small only by luck.
        """
        squares = (special.stdtrit(f, level / 2) ** 2 * value for value, f in self.parts if value)
        return math.sqrt(sum(squares))

    def interval(self, bounds: Bounds = UNBOUNDED) -> tuple[float, float]:
        """Return the confidence interval's intersection with `bounds`.

        The true value lies within `bounds`, so this changes neither the coverage nor any test.
        """
        return max(bounds[0], self.mean - self.margin()), min(bounds[1], self.mean + self.margin())

    def p_value(self) -> float:
        """The level at which the interval just leaves out zero."""

        def slack(log_level: float) -> float:
            return self.margin(math.exp(log_level)) - abs(self.mean)

        if slack(0) >= 0:
            return 1.0
        if slack(math.log(SMALLEST_P)) <= 0:
            return SMALLEST_P
        return math.exp(optimize.brentq(slack, math.log(SMALLEST_P), 0, xtol=1e-4))


def _over_seeds(*samples: Sample) -> Variance:
    """Of a mean, or of a difference of means.

    With few seeds and one noisy arm, Welch's degrees of freedom claim too much. The fewest of any
    arm (Hsu's) are safe, but find little. Halfway between them does well in simulation.
    """
    seeds = np.array([len(sample.values) for sample in samples])
    if seeds.min() < 2:
        return Variance(0.0, 1)
    each = np.array([sample.values.var(ddof=1) for sample in samples]) / seeds
    shares = each / each.sum() if each.sum() else np.ones_like(each)
    return Variance(each.sum(), (1 / np.sum(shares**2 / (seeds - 1)) + seeds.min() - 1) / 2)


def _over_items(resampled: Float[np.ndarray, " resamples"], items: int) -> Variance:
    # A bootstrap's variance is too small by this factor.
    return Variance(resampled.var(ddof=1) * items / (items - 1) if items > 1 else 0.0, items - 1)


def mean_of(sample: Sample) -> Estimate:
    """With one seed, its interval covers the items alone."""
    items = _over_items(sample.resampled.mean(0), sample.items)
    return Estimate(float(sample.values.mean()), (_over_seeds(sample), items))


def difference(first: Sample, second: Sample) -> Estimate:
    """Paired by item, so that how hard the items are cancels out."""
    items = [_over_items(s.resampled.mean(0), s.items) for s in (first, second)]
    if first.items == second.items:
        items = [_over_items(first.resampled.mean(0) - second.resampled.mean(0), first.items)]
    gap = float(first.values.mean() - second.values.mean())
    return Estimate(gap, (_over_seeds(first, second), *items))


def testable(*samples: Sample) -> bool:
    return all(len(sample.values) > 1 and sample.items > 1 for sample in samples)


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjusted so that, below LEVEL, the chance of any false claim is at most LEVEL."""
    order = np.argsort(p_values)
    raised = np.maximum.accumulate(np.sort(p_values) * np.arange(len(order), 0, -1))
    return np.minimum(raised, 1)[np.argsort(order)].tolist()
