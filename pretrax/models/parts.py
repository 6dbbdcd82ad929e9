"""Computing something large a part at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int


def in_parts(function: Callable[[Any, Int[Array, " part"]], Any], inputs: Any, most: int) -> Any:
    """Calls `function` on at most so many columns of `inputs`, and on their indices.

    Columns are the second axis of each array, and of each result. The backward pass computes a
    part again, so only one part's intermediate values exist at a time.
    """
    columns = jax.tree.leaves(inputs)[0].shape[1]
    if jax.export.is_symbolic_dim(columns) or columns <= most:
        return function(inputs, jnp.arange(columns))
    count = -(-columns // most)
    size = -(-columns // count)

    def split(x: Array) -> Array:
        spare = [(0, 0), (0, count * size - columns), *[(0, 0)] * (x.ndim - 2)]
        return jnp.pad(x, spare).reshape(len(x), count, size, *x.shape[2:]).swapaxes(0, 1)

    def join(x: Array) -> Array:
        return x.swapaxes(0, 1).reshape(x.shape[1], count * size, *x.shape[3:])[:, :columns]

    parts = jax.tree.map(split, inputs), jnp.arange(count * size).reshape(count, size)
    compute = jax.checkpoint(lambda part: function(*part), prevent_cse=False)
    return jax.tree.map(join, jax.lax.map(compute, parts))
