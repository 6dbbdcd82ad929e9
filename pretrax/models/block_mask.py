"""An attention mask as integer bounds, from which a kernel finds the blocks that it can skip.

Every rule of a `Visibility` is one or two comparisons `query_bounds[i] >= key_bounds[i]`. The
extremes of a block's bounds then decide whether none, some or all of its pairs are visible.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from pretrax.models.visibility import Visibility

MAX_BOUND = np.iinfo(np.int32).max
"""The bound of a key that no query sees. A query that sees no key has its negative."""


class MaskBounds(NamedTuple):
    queries: Int[Array, "rows comparisons q"]
    keys: Int[Array, "rows comparisons k"]


def create_bounds(visibility: Visibility, row_count: int, alignment: int) -> MaskBounds:
    """Convert `visibility` to bounds, padded with masked tokens to a multiple of `alignment`."""
    queries = visibility.queries
    keys = visibility.keys
    query_positions = queries.positions
    key_positions = keys.positions

    comparisons = []
    if visibility.causal:
        comparisons.append((query_positions, key_positions))
    elif visibility.window:
        comparisons.append((query_positions + visibility.window - 1, key_positions))
    if visibility.window:
        comparisons.append((visibility.window - 1 - query_positions, -key_positions))
    if queries.documents is not None and keys.documents is not None:
        for sign in (1, -1):
            query_bound = jnp.where(queries.documents == 0, -MAX_BOUND, sign * queries.documents)
            key_bound = jnp.where(keys.documents == 0, MAX_BOUND, sign * keys.documents)
            comparisons.append((query_bound, key_bound))
    if queries.ranks is not None and keys.ranks is not None:
        comparisons.append((queries.ranks, keys.ranks))
    if not comparisons:  # the alignment's padding still needs one
        comparisons.append((jnp.zeros_like(query_positions), jnp.zeros_like(key_positions)))

    def stack_bounds(bounds: tuple[Array, ...], padding_value: int) -> Array:
        length = bounds[0].shape[1]
        stacked = jnp.stack([jnp.broadcast_to(x, (row_count, length)) for x in bounds], axis=1)
        padding = [(0, 0), (0, 0), (0, -length % alignment)]
        return jnp.pad(stacked.astype(jnp.int32), padding, constant_values=padding_value)

    query_bounds, key_bounds = zip(*comparisons, strict=True)
    return MaskBounds(stack_bounds(query_bounds, -MAX_BOUND), stack_bounds(key_bounds, MAX_BOUND))


def classify_blocks(
    bounds: MaskBounds, block_size: int
) -> tuple[Bool[Array, "rows q_blocks k_blocks"], Bool[Array, "rows q_blocks k_blocks"]]:
    """Return the blocks that may hold a visible pair, and those that hold only visible pairs."""
    leading_shape = bounds.queries.shape[:2]
    queries = bounds.queries.reshape(*leading_shape, -1, 1, block_size)
    keys = bounds.keys.reshape(*leading_shape, 1, -1, block_size)
    any_visible = jnp.all(queries.max(-1) >= keys.min(-1), axis=1)
    all_visible = jnp.all(queries.min(-1) >= keys.max(-1), axis=1)
    return any_visible, all_visible


def compute_block_ranges(
    any_visible: Bool[Array, "rows a b"], all_visible: Bool[Array, "rows a b"]
) -> Int[Array, "rows a 4"]:
    """Return the start and stop of the blocks to visit along `b`, then of a run with no masking.

    The first range is never empty, so that a kernel always writes its output.
    """
    block_count = any_visible.shape[-1]
    indices = jnp.arange(block_count)
    stop = jnp.max(jnp.where(any_visible, indices + 1, 1), axis=-1)
    start = jnp.minimum(jnp.min(jnp.where(any_visible, indices, block_count), axis=-1), stop - 1)
    unmasked_start = jnp.min(jnp.where(all_visible, indices, block_count), axis=-1)
    ends_run = ~all_visible & (indices > unmasked_start[..., None])
    unmasked_stop = jnp.min(jnp.where(ends_run, indices, block_count), axis=-1)
    return jnp.stack([start, stop, unmasked_start, unmasked_stop], axis=-1).astype(jnp.int32)
