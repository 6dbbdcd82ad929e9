"""Ways to compute softmax(q k + bias) v, and the choice of one that honours the whole mask."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pretrax.models import fused_kernels
from pretrax.models.attention_inputs import Heads, Problem
from pretrax.models.context import is_kept
from pretrax.models.layers import multiply_to_float32
from pretrax.models.parts import in_parts
from pretrax.models.settings import ModelSettings
from pretrax.models.visibility import Places

type Kernel = Callable[[Problem], Heads]

FUSED_KERNELS: dict[str, Kernel] = {
    "cudnn": fused_kernels.attend_cudnn,
    "mosaic": fused_kernels.attend_mosaic,
    "splash": fused_kernels.attend_splash,
}
LONG_ROW, QUERY_BLOCK = 2048, 256
"""With this many keys, or half as many and a window, XLA takes so many queries at a time."""
FUSED_QUERY_BLOCK = 1024
"""The same above `LONG_ROW` keys, for a fused kernel that is given a dense mask or bias."""
MAX_HEAD_DIM = 128
MAX_HOPPER_CUDNN_HEAD_DIM = 256
_watch: contextvars.ContextVar[tuple[set[str], Callable | None]] = contextvars.ContextVar("kernels")


@contextlib.contextmanager
def noting_kernels(names: set[str], fused: Callable | None = None) -> Iterator[None]:
    """Adds to `names` each kernel that is traced inside. `fused` stands in for a device's own."""
    token = _watch.set((names, fused))
    try:
        yield
    finally:
        _watch.reset(token)


@jax.custom_jvp
def masked_softmax(scores: Float[Array, "... k"], visible: Bool[Array, "... k"]) -> Array:
    """A query that sees no key gets all zeros: a uniform row would show it everything."""
    scores = jnp.where(visible, scores, -jnp.inf)
    peak = jnp.maximum(jnp.max(scores, -1, keepdims=True), jnp.finfo(scores.dtype).min)
    weights = jnp.exp(scores - peak)
    return weights * (1 / jnp.maximum(jnp.sum(weights, -1, keepdims=True), 1))


@masked_softmax.defjvp
def _masked_softmax_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """Needs only the output, where autodiff would also keep the exponentials and the mask."""
    weights, change = masked_softmax(*primals), tangents[0]
    return weights, weights * (change - jnp.sum(weights * change, -1, keepdims=True))


def choose(problem: Problem, settings: ModelSettings) -> str:
    """Return the name of the fastest kernel that computes all of `problem`."""
    query_count = problem.q.shape[2]
    key_count = problem.k.shape[2]
    is_symbolic = any(map(jax.export.is_symbolic_dim, (query_count, key_count)))
    if settings.attention == "dense" or is_symbolic or problem.visibility.allowed is not None:
        return "dense"
    if settings.dtype == jnp.bfloat16 and (name := _choose_fused(problem, settings.fused_kernel)):
        return name
    long_row = LONG_ROW // 2 if problem.visibility.window else LONG_ROW
    if key_count >= long_row and query_count > QUERY_BLOCK:
        return "blockwise"
    return "dense"


def _choose_fused(problem: Problem, device_kernel: str) -> str | None:
    visibility = problem.visibility
    head_dim = problem.q.shape[3]
    is_plain = not problem.biases and problem.dropout is None
    if device_kernel == "splash":
        is_self_attention = visibility.by_column and visibility.queries.ranks is None
        if is_plain and is_self_attention and problem.k.shape[2] % 128 == 0:
            return "splash"
        return None
    if device_kernel == "mosaic" and head_dim <= MAX_HEAD_DIM:
        if is_plain and fused_kernels.is_native_to_cudnn(visibility):
            return "cudnn"
        return "mosaic"
    max_head_dims = {"cudnn": MAX_HEAD_DIM, "mosaic": MAX_HOPPER_CUDNN_HEAD_DIM}
    # JAX compiles cuDNN's dropout seed into the step, so a resumed run would repeat its masks.
    if head_dim <= max_head_dims.get(device_kernel, 0) and problem.dropout is None:
        return "cudnn"
    return None


def attend(problem: Problem, settings: ModelSettings) -> Heads:
    name = choose(problem, settings)
    names, substitute = _watch.get((set(), None))
    names.add(name)
    if name == "dense":
        return dense(problem)
    if name == "blockwise":
        return blockwise(problem, dense, QUERY_BLOCK)
    kernel = substitute or FUSED_KERNELS[name]
    has_dense_mask = name == "cudnn" and not fused_kernels.is_native_to_cudnn(problem.visibility)
    if (problem.biases or has_dense_mask) and problem.k.shape[2] > LONG_ROW:
        return blockwise(problem, kernel, FUSED_QUERY_BLOCK)
    return kernel(problem)


def dense(problem: Problem) -> Heads:
    row_count, head_count, query_count, _ = problem.q.shape
    key_head_count, key_count = problem.k.shape[1:3]

    def group_heads(x: Array) -> Array:
        """Join the queries of heads that share their keys, so that no key is repeated."""
        return x.reshape(row_count, key_head_count, -1, x.shape[-1])

    scores = multiply_to_float32(group_heads(problem.shift_queries()), problem.k.mT)
    scores = scores.reshape(row_count, head_count, query_count, key_count)
    if (bias := problem.compute_bias()) is not None:
        scores += bias
    weights = masked_softmax(scores * problem.scale, problem.visibility.mask()[:, None])
    if (dropout := problem.dropout) is not None:
        offsets = dropout.compute_offsets(head_count, key_count)
        counters = offsets[..., None] + jnp.arange(key_count, dtype=jnp.uint32)
        first_seeds, second_seeds = dropout.seeds.T[:, :, None, None, None]
        kept = is_kept(first_seeds, second_seeds, counters, dropout.rate)
        weights = jnp.where(kept, weights / (1 - dropout.rate), 0)
    return (group_heads(weights.astype(problem.v.dtype)) @ problem.v).reshape(problem.q.shape)


def blockwise(problem: Problem, kernel: Kernel, block_size: int) -> Heads:
    """Call `kernel` on `block_size` queries at a time.

    Memory then grows with the length, not with its square. So does time, within a window.
    """
    visibility = problem.visibility
    query_count = problem.q.shape[2]
    reach = (visibility.window or query_count) - 1
    is_banded = visibility.by_column and not problem.biases and problem.dropout is None

    def attend_block(block: tuple[Array, Places, Array], indices: Int[Array, " block"]) -> Array:
        q, queries, dropout_indices = block
        k = problem.k
        v = problem.v
        keys = visibility.keys
        band_size = len(indices) + reach * (1 if visibility.causal else 2)
        if is_banded and band_size < query_count:
            start = jnp.clip(indices[0] - reach, 0, query_count - band_size)
            k, v = (jax.lax.dynamic_slice_in_dim(x, start, band_size, 2) for x in (k, v))
            keys = jax.tree.map(
                lambda x: jax.lax.dynamic_slice_in_dim(x, start, band_size, 1), keys
            )
        subproblem = replace(
            problem,
            q=q.swapaxes(1, 2),
            k=k,
            v=v,
            visibility=replace(visibility, queries=queries, keys=keys, by_column=False),
            dropout=problem.dropout and replace(problem.dropout, query_indices=dropout_indices),
        )
        return kernel(subproblem).swapaxes(1, 2)

    dropout_indices = problem.dropout and problem.dropout.query_indices
    per_query = (problem.q.swapaxes(1, 2), visibility.queries, dropout_indices)
    return in_parts(attend_block, per_query, block_size).swapaxes(1, 2)
