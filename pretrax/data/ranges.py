"""Sets of integer positions, stored as sorted disjoint ranges."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np


@dataclass(frozen=True, eq=False)
class Ranges:
    edges: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    """The start and the exclusive stop of the first range, then of the second, and so on."""

    @classmethod
    def merge(cls, starts: np.ndarray, stops: np.ndarray) -> Self:
        """Return the union of the ranges `starts[i]` to `stops[i]`, given in any order."""
        nonempty = starts < stops
        starts = np.sort(starts[nonempty], kind="stable")
        stops = np.sort(stops[nonempty], kind="stable")
        gaps = np.flatnonzero(starts[1:] > stops[:-1])
        inner_edges = np.stack([stops[gaps], starts[gaps + 1]], axis=1).ravel()
        return cls(np.concatenate([starts[:1], inner_edges, stops[-1:]]))

    @classmethod
    def union(cls, *members: Ranges) -> Self:
        edges = np.concatenate([cls().edges, *(member.edges for member in members)])
        return cls.merge(edges[0::2], edges[1::2])

    @property
    def starts(self) -> np.ndarray:
        return self.edges[0::2]

    @property
    def stops(self) -> np.ndarray:
        return self.edges[1::2]

    @property
    def size(self) -> int:
        """The number of positions."""
        return int((self.stops - self.starts).sum())

    def clip(self, start: int, stop: int) -> Ranges:
        """Return the intersection with the range from `start` to `stop`."""
        first_edge = self.edges.searchsorted(start, "right") // 2 * 2
        last_edge = (self.edges.searchsorted(stop, "left") + 1) // 2 * 2
        return Ranges(self.edges[first_edge:last_edge].clip(start, stop))

    def shift(self, offset: int) -> Ranges:
        return Ranges(self.edges + offset)

    def count_within(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Return the number of positions in each range from `starts[i]` to `stops[i]`."""
        if not len(self.edges):
            return np.zeros(len(starts), np.int64)
        totals = np.cumsum(self.stops - self.starts)

        def count_below(positions: np.ndarray) -> np.ndarray:
            indices = self.stops.searchsorted(positions).clip(max=len(totals) - 1)
            return totals[indices] - (
                self.stops[indices] - positions.clip(self.starts[indices], self.stops[indices])
            )

        return count_below(stops) - count_below(starts)
