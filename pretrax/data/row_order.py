"""The order of training rows: each source is shuffled every epoch, and sources are interleaved.

It is the order of Grain's `MapDataset.shuffle`, `repeat` and `mix`, computed for a whole batch
without their overhead for each element.
"""

from collections.abc import Sequence

import grain
import numpy as np
from jaxtyping import Int

Indices = Int[np.ndarray, " rows"]

SHUFFLE_ROUNDS = 4
SMALLEST_PROPORTION = 100
"""Weights are truncated to integers after scaling the smallest to this value."""


def interleave_sources(positions: Indices, weights: Sequence[float]) -> tuple[Indices, Indices]:
    """Return, for each of `positions` in the mixture, its source and its position in the source."""
    scale = SMALLEST_PROPORTION / min(weights)
    proportions = [int(weight * scale) for weight in weights]
    sources = np.zeros_like(positions)
    remaining_positions = positions.astype(object)  # the products may exceed 64 bits
    for source, proportion in enumerate(proportions[:-1]):
        # This source takes every position at which the count of the later sources does not grow.
        rows = np.flatnonzero(sources == source)
        total = sum(proportions[source:])
        current = remaining_positions[rows]
        later_count = current * (total - proportion) // total
        is_later = (current + 1) * (total - proportion) // total > later_count
        remaining_positions[rows] = np.where(is_later, later_count, current - later_count)
        sources[rows] += is_later
    return sources, remaining_positions.astype(np.int64)


def shuffle_positions(positions: Indices, count: int, seed: int) -> Indices:
    """Return the element of `range(count)` at each of `positions`, reshuffled in every epoch."""
    epochs, offsets = np.divmod(positions, count)
    epoch_seeds = (seed + epochs) % 2**32
    shuffle_index = grain.experimental.index_shuffle
    shuffled = [
        shuffle_index(offset, count - 1, epoch_seed, SHUFFLE_ROUNDS)
        for offset, epoch_seed in zip(offsets.tolist(), epoch_seeds.tolist(), strict=True)
    ]
    return np.array(shuffled, np.int64)
