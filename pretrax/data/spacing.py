"""Even samples of what is too long to read whole. They depend on no seed."""

import numpy as np


def evenly_spaced(total: int, most: int) -> np.ndarray:
    """Indices of all, or of `most`."""
    return np.arange(min(total, most)) * total // max(1, min(total, most))


def spread_over(counts: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """The same over lists of these lengths: each pick's list, and its index there."""
    edges = np.append(0, np.cumsum(counts))
    picked = evenly_spaced(edges[-1], most)
    owners = edges.searchsorted(picked, side="right") - 1
    return owners, picked - edges[owners]
