"""A score with its count, its 95% interval and the chance level."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from pretrax.objectives.tallies import Tally, ratio

Z = 1.959964


@dataclass(frozen=True)
class Score:
    metric: str
    value: float | None
    """None where the yardstick does not apply. `details` then has a "reason"."""
    low: float | None = None
    high: float | None = None
    count: int = 0
    chance: float | None = None
    higher_is_better: bool = True
    details: dict[str, Any] = field(default_factory=dict)
    tally: Tally | None = field(default=None, repr=False, compare=False)

    def plain(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "tally"}

    def add_details(self, details: dict[str, Any]) -> Self:
        return replace(self, details=self.details | details)

    @classmethod
    def of(cls, tally: Tally, **details: Any) -> Self:
        low, high = interval(tally)
        facts = tally.count, float(tally.chance), tally.higher_is_better
        return cls(tally.metric, tally.value(), low, high, *facts, details, tally)

    @classmethod
    def inapplicable(cls, metric: str, reason: str) -> Self:
        return cls(metric, None, details={"reason": reason})


def interval(tally: Tally) -> tuple[float | None, float | None]:
    """Wilson's for a share of single items, which holds at 0 and 1 too. Otherwise a bootstrap."""
    items, count = tally.items, len(tally.items)
    is_proportion = tally.reduce is ratio and tally.higher_is_better and np.all(items[:, 1] == 1)
    if is_proportion and np.all((items[:, 0] >= 0) & (items[:, 0] <= 1)):
        share, pull = tally.value(), Z**2 / count
        spread = np.sqrt(pull * share * (1 - share) + pull**2 / 4)
        low, high = np.clip((share + pull / 2 + np.array([-spread, spread])) / (1 + pull), 0, 1)
        # Rounding can move a bound past a proportion of 0 or 1.
        return min(float(low), share), max(float(high), share)
    if count < 2:
        return None, None
    low, high = np.quantile(tally.resampled, [0.025, 0.975])
    return float(low), float(high)


def by_owner(items: np.ndarray, owners: np.ndarray, fewest: int = 20) -> np.ndarray:
    """Items of one document are not independent. Given enough documents, each becomes one item."""
    distinct, places = np.unique(owners, return_inverse=True)
    if len(distinct) < fewest:
        return items
    sums = np.zeros((len(distinct), items.shape[1]))
    np.add.at(sums, places, items)
    return sums
