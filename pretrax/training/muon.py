"""Muon (Jordan et al., 2024): Nesterov momentum, orthogonalized by Newton-Schulz iterations."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pretrax.models.sharding import is_sharded, partition
from pretrax.training.blueprint import WeightSpec

Matrices = Float[Array, "matrices rows columns"]

COEFFICIENTS = (3.4445, -4.7750, 2.0315)
"""An iteration maps each singular value s to a s + b s^3 + c s^5."""
ITERATION_COUNT = 5
NORM_EPSILON = 1e-8


def scale_by_muon(
    momentum: float, specs: Mapping[str, WeightSpec], dtype: DTypeLike
) -> optax.GradientTransformation:
    """Return optax's transformation of this name, with its matrix products in `dtype`.

    The last two axes of a weight are a matrix. The state is optax's, and stays float32.
    """

    def update_momentum(gradients: Any, state: Any, _: Any = None) -> tuple[Any, Any]:
        count = optax.safe_increment(state.count)
        average = optax.tree.update_moment(gradients, state.mu, momentum, order=1)
        lookahead = jax.tree.map(
            lambda mean, gradient: momentum * mean + (1 - momentum) * gradient,
            optax.tree.bias_correction(average, momentum, optax.safe_increment(count)),
            optax.tree.bias_correction(gradients, momentum, count),
        )
        updates = jax.tree.map_with_path(orthogonalize_weight, lookahead)
        return updates, state._replace(count=count, mu=average)

    def orthogonalize_weight(path: tuple, update: Array) -> Array:
        return orthogonalize(update.astype(dtype), specs[path[-1].key]).astype(jnp.float32)

    return optax.GradientTransformation(
        optax.contrib.scale_by_muon(COEFFICIENTS).init, update_momentum
    )


def count_newton_schulz_flops(shape: tuple[int, ...]) -> int:
    """Count the products that orthogonalize a weight of `shape`, at two FLOPs a multiply-add."""
    short_side, long_side = sorted(shape[-2:])
    # The Gram matrix, its square, and the product of their polynomial with the matrix.
    iteration_flops = 2 * short_side**2 * (long_side + short_side + long_side)
    return math.prod(shape[:-2]) * ITERATION_COUNT * iteration_flops


def orthogonalize(update: Array, spec: WeightSpec) -> Array:
    """Orthogonalize each matrix of `update`. On a mesh, each device takes a few whole matrices."""
    if not is_sharded():
        matrices = update.reshape(-1, *update.shape[-2:])
        return _run_newton_schulz(matrices).reshape(update.shape)
    sharding = partition(spec.axes, spec.shape)
    return jax.shard_map(
        partial(_orthogonalize_shard, sharding),
        in_specs=sharding,
        out_specs=sharding,
        check_vma=False,
    )(update)


def _orthogonalize_shard(sharding: PartitionSpec, shard: Array) -> Array:
    """Exchange a slice of every matrix for all of some matrices, and back, by all-to-all."""
    entries = tuple(sharding)
    exchanges = [(entries[axis], axis % 3) for axis in (-2, -1) if entries[axis]]
    matrices = shard.reshape(-1, *shard.shape[-2:])
    matrix_count = len(matrices)
    matrices = _pad_to_multiple(matrices, math.prod(jax.lax.axis_size(n) for n, _ in exchanges))
    for mesh_axis, axis in exchanges:
        matrices = jax.lax.all_to_all(matrices, mesh_axis, 0, axis, tiled=True)
    matrices = _split_over_replicas(matrices)
    for mesh_axis, axis in reversed(exchanges):
        matrices = jax.lax.all_to_all(matrices, mesh_axis, axis, 0, tiled=True)
    return matrices[:matrix_count].reshape(shard.shape)


def _split_over_replicas(matrices: Matrices) -> Matrices:
    """Orthogonalize `matrices`, which all devices along the data axis hold, a share on each."""
    replica_count = jax.lax.axis_size("data")
    # A group has at most one replica for each matrix, so padding less than doubles the memory.
    group_size = max(n for n in range(1, len(matrices) + 1) if replica_count % n == 0)
    if group_size == 1:
        return _run_newton_schulz(matrices)
    shares = _pad_to_multiple(matrices, group_size).reshape(group_size, -1, *matrices.shape[1:])
    own_share = _run_newton_schulz(shares[jax.lax.axis_index("data") % group_size])
    groups = [list(range(i, i + group_size)) for i in range(0, replica_count, group_size)]
    gathered = jax.lax.all_gather(own_share, "data", axis_index_groups=groups, tiled=True)
    return gathered[: len(matrices)]


def _pad_to_multiple(matrices: Matrices, multiple: int) -> Matrices:
    return jnp.pad(matrices, ((0, -len(matrices) % multiple), (0, 0), (0, 0)))


@jax.named_scope("newton_schulz")
def _run_newton_schulz(matrices: Matrices) -> Matrices:
    if matrices.dtype == jnp.bfloat16:
        return _iterate_in_bfloat16(matrices)
    with jax.default_matmul_precision("highest"):
        return _iterate_in_float32(matrices)


def _compute_norms(matrices: Matrices) -> Float[Array, "matrices 1 1"]:
    """Return the Frobenius norms. Dividing by them leaves no singular value above 1."""
    norms = jnp.linalg.norm(matrices.astype(jnp.float32), axis=(1, 2), keepdims=True)
    return norms + NORM_EPSILON


def _iterate_in_float32(matrices: Matrices) -> Matrices:
    if matrices.shape[1] > matrices.shape[2]:
        return _iterate_in_float32(matrices.mT).mT
    a, b, c = COEFFICIENTS

    def iterate_once(_: int, x: Matrices) -> Matrices:
        gram = x @ x.mT
        return a * x + (b * gram + c * gram @ gram) @ x

    return jax.lax.fori_loop(0, ITERATION_COUNT, iterate_once, matrices / _compute_norms(matrices))


def _iterate_in_bfloat16(x: Matrices) -> Matrices:
    """Run the same iterations with no transpose of `x`, and no elementwise pass over it.

    XLA fuses `A @ B + C` into one GEMM call, but no scalar factor. So the iterate is `scale * x`,
    and every factor is applied to the Gram matrix, which is the smaller, in one float32 kernel.
    """
    a, b, c = COEFFICIENTS
    is_tall = x.shape[1] > x.shape[2]
    identity = jnp.eye(min(x.shape[1:]), dtype=jnp.float32)
    scale = 1 / _compute_norms(x)
    for _ in range(ITERATION_COUNT):
        gram = jnp.einsum("mki,mkj->mij" if is_tall else "mik,mjk->mij", x, x)
        factor = scale**2 / a * (b * identity + c * scale**2 * gram)
        polynomial = gram @ factor.astype(x.dtype)
        x += x @ polynomial if is_tall else polynomial @ x
        scale *= a
    return (scale * x).astype(x.dtype)
