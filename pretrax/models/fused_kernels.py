"""Adapters from an attention call to each fused kernel: cuDNN, Mosaic GPU and TPU Splash."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array

from pretrax.models.attention_inputs import Heads, Problem
from pretrax.models.block_mask import create_bounds
from pretrax.models.layers import MATMUL_ALIGNMENT, pad_to_multiple
from pretrax.models.sharding import devices_along, is_sharded, partition
from pretrax.models.visibility import Visibility


def is_native_to_cudnn(visibility: Visibility) -> bool:
    """Return whether cuDNN applies `visibility` without a dense mask."""
    if visibility.queries.documents is not None or visibility.queries.ranks is not None:
        return False
    if visibility.causal:
        return visibility.by_column
    return not visibility.window


def attend_cudnn(problem: Problem) -> Heads:
    """Attend with cuDNN. Any rule but causality and a causal window becomes a dense mask."""
    visibility = problem.visibility
    row_count, _, query_count, head_dim = problem.q.shape

    def run(q: Heads, k: Heads, v: Heads, mask: Array | None, bias: Array | None) -> Heads:
        window = None
        if mask is None and visibility.window:
            window = (visibility.window - 1, 0)
        q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
        output = jax.nn.dot_product_attention(
            q,
            k,
            v,
            bias=bias,
            mask=mask,
            scale=problem.scale,
            is_causal=mask is None and visibility.causal,
            local_window_size=window,
            implementation="cudnn",
        )
        return output.swapaxes(1, 2)

    arrays = (problem.shift_queries(), problem.k, problem.v)
    if is_native_to_cudnn(visibility) and not problem.biases:
        padded = (pad_to_multiple(x, MATMUL_ALIGNMENT, 3) for x in arrays)
        return _map_over_devices(run, *padded, None, None)[..., :head_dim]

    shape = (row_count, 1, query_count, problem.k.shape[2])
    mask = jnp.broadcast_to(visibility.mask()[:, None], shape)
    mask = pad_to_multiple(mask, MATMUL_ALIGNMENT, 2, 3)
    sees_any_key = mask.any(-1, keepdims=True)
    bias = _compute_dense_bias(problem, MATMUL_ALIGNMENT)
    if bias is not None:  # cuDNN adds it after scaling
        bias = jnp.broadcast_to(bias * problem.scale, (row_count, *bias.shape[1:]))
    padded = (pad_to_multiple(x, MATMUL_ALIGNMENT, 2, 3) for x in arrays)
    output = _map_over_devices(run, *padded, mask | ~sees_any_key, bias)
    return jnp.where(sees_any_key, output, 0)[:, :, :query_count, :head_dim]


def attend_mosaic(problem: Problem) -> Heads:
    """Attend with the Hopper kernel, which takes any mask, bias and dropout."""
    # Importing Pallas takes a second, which other devices need not spend.
    from pretrax.models.flash_attention import flash_attention
    from pretrax.models.flash_program import TILE_SIZE, FlashInputs, FlashOptions

    row_count, head_count, query_count, head_dim = problem.q.shape
    key_count = problem.k.shape[2]
    dropout_rate = 0.0
    seeds = offsets = None
    if problem.dropout is not None:
        dropout_rate = problem.dropout.rate
        seeds = jnp.broadcast_to(problem.dropout.seeds, (row_count, 2))[:, None]
        offsets = problem.dropout.compute_offsets(head_count, key_count)
        offsets = pad_to_multiple(jnp.broadcast_to(offsets, problem.q.shape[:3]), TILE_SIZE, 2)
    fraction = _bound_visible_fraction(problem.visibility, query_count, key_count, TILE_SIZE)
    options = FlashOptions(problem.scale, dropout_rate, fraction)

    def run(
        q: Heads, k: Heads, v: Heads, bias: Any, bounds: Any, seeds: Any, offsets: Any
    ) -> Heads:
        bounds, seeds = jax.tree.map(lambda x: x[:, 0], (bounds, seeds))
        q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
        inputs = FlashInputs(q, k, v, bias, bounds, seeds, offsets)
        return flash_attention(inputs, options).swapaxes(1, 2)

    arrays = (problem.shift_queries(), problem.k, problem.v)
    padded = (pad_to_multiple(x, TILE_SIZE, 2, 3) for x in arrays)
    bias = _compute_dense_bias(problem, TILE_SIZE)
    bounds = create_bounds(problem.visibility, row_count, TILE_SIZE)
    bounds = jax.tree.map(lambda x: x[:, None], bounds)
    output = _map_over_devices(run, *padded, bias, bounds, seeds, offsets)
    return output[:, :, :query_count, :head_dim]


def attend_splash(problem: Problem) -> Heads:
    """Attend with Splash, which skips what causality and a window hide, and masks documents."""
    from jax.experimental.pallas.ops.tpu import splash_attention as library

    visibility = problem.visibility
    length = problem.k.shape[2]
    reach = visibility.window and visibility.window - 1
    sides = (reach, 0 if visibility.causal else reach)
    shape = (length, length)
    blocks: list[Any] = [math.gcd(length, 512)] * 8  # all of them, forward and backward
    mask = library.FullMask(shape) if sides == (None, None) else library.LocalMask(shape, sides, 0)

    def run(q: Heads, k: Heads, v: Heads, documents: Array | None) -> Heads:
        kernel = library.make_splash_mha_single_device(
            library.MultiHeadMask([mask] * q.shape[1]),
            block_sizes=library.BlockSizes(*blocks),
        )
        segments = None
        if documents is not None:
            segments = library.SegmentIds(documents[:, 0], documents[:, 0])
        return jax.vmap(kernel)((q * problem.scale).astype(v.dtype), k, v, segments)

    arrays = (problem.q, problem.k, problem.v)
    if visibility.queries.documents is None:
        return _map_over_devices(run, *arrays, None)
    # To the kernel, padding is one more document.
    documents = visibility.queries.documents[:, None]
    return jnp.where(documents[..., None] != 0, _map_over_devices(run, *arrays, documents), 0)


def _compute_dense_bias(problem: Problem, alignment: int) -> Array | None:
    bias = problem.compute_bias()
    if bias is None:
        return None
    bias = jnp.broadcast_to(bias.astype(problem.v.dtype), (*bias.shape[:3], problem.k.shape[2]))
    return pad_to_multiple(bias, alignment, 2, 3)


def _bound_visible_fraction(
    visibility: Visibility, query_count: int, key_count: int, tile_size: int
) -> float:
    """Return the fraction of blocks that causality and the window leave, whatever the documents."""
    if not (visibility.by_column or (visibility.consecutive_keys and visibility.causal)):
        return 1.0
    query_starts = np.arange(key_count - query_count, key_count, tile_size)
    distances = query_starts[:, None] - np.arange(0, key_count, tile_size)
    visible = np.abs(distances) - tile_size + 1 < (visibility.window or np.inf)
    if visibility.causal:
        visible &= distances + tile_size > 0
    return float(visible.mean())


def _map_over_devices(
    run: Callable[..., Heads], q: Heads, k: Heads, v: Heads, *others: Any
) -> Heads:
    """Give each device its rows and heads, since the compiler cannot partition a fused kernel.

    The first two axes of every array are rows and heads, or have size 1.
    """
    if not is_sharded():
        return run(q, k, v, *others)
    shard_count = devices_along("heads")
    if q.shape[1] % shard_count == 0:  # each shard needs a key head of its own
        copy_count = shard_count // math.gcd(shard_count, k.shape[1])
        k, v = (jnp.repeat(x, copy_count, axis=1) for x in (k, v))

    def get_spec(x: Array) -> PartitionSpec:
        return partition(("rows", "heads"), x.shape[:2])

    arguments = (q, k, v, *others)
    shard = partial(jax.shard_map, out_specs=get_spec(q), check_vma=False)
    return shard(run, in_specs=jax.tree.map(get_spec, arguments))(*arguments)
