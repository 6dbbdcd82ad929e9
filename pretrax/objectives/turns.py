"""Which of an objective's parts each step trains. It depends on the step and the budget alone."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Phase(NamedTuple):
    end: float
    """A share of the steps."""
    weights: tuple[int, ...]
    """Each part's steps in a cycle."""


@dataclass(frozen=True)
class Turns:
    phases: tuple[Phase, ...] = (Phase(1.0, (1,)),)

    def at(self, step: int, steps: int) -> int:
        """The part that follows `step` finished steps, of `steps` in all."""
        span, cycle = next((span, cycle) for span, cycle in self._spans(steps) if step in span)
        return int(cycle[(step - span.start) % len(cycle)])

    def taken(self, step: int, steps: int) -> list[int]:
        """How many of the first `step` steps each part has."""
        taken = np.zeros(len(self.phases[0].weights), int)
        for span, cycle in self._spans(steps):
            whole, rest = divmod(len(range(span.start, min(step, span.stop))), len(cycle))
            taken += whole * np.bincount(cycle, minlength=len(taken))
            taken += np.bincount(cycle[:rest], minlength=len(taken))
        return taken.tolist()

    def shares(self) -> list[float]:
        """Each part's share of a long run's steps."""
        ends, weights = map(np.array, zip(*self.phases, strict=True))
        return (np.diff(ends, prepend=0) @ (weights / weights.sum(1, keepdims=True))).tolist()

    def _spans(self, steps: int) -> Iterator[tuple[range, np.ndarray]]:
        start = 0
        for end, weights in self.phases:
            yield range(start, start := round(end * steps)), _cycle(weights)


@functools.cache
def _cycle(weights: tuple[int, ...]) -> np.ndarray:
    """Each part's turns are spread evenly."""
    counts = np.array(weights) // np.gcd.reduce(weights)
    times = np.concatenate([(np.arange(count) + 0.5) / max(count, 1) for count in counts])
    return np.repeat(np.arange(len(counts)), counts)[np.argsort(times, stable=True)]
