"""The position schemes that need no table of positions."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from pretrax.models.attention_inputs import Bias, Heads
from pretrax.models.context import Context
from pretrax.models.layers import Dense, Weight, align_for_matmul, initial
from pretrax.models.settings import ModelSettings
from pretrax.models.visibility import Visibility

BUCKETS, FARTHEST_BUCKET = 32, 128


def rotary_frequencies(width: int, base: float) -> np.ndarray:
    return base ** -(np.arange(0, width, 2) / width)


def _angles(positions: Int[Array, "..."], width: int, base: float) -> Float[Array, "... half"]:
    return jnp.asarray(positions)[..., None] * rotary_frequencies(width, base).astype(np.float32)


def sinusoids(positions: Int[Array, "..."], width: int) -> Float[Array, "... width"]:
    """All sines, then all cosines."""
    angles = _angles(positions, width, 10_000.0)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)


def compute_rotary_sines(
    positions: Int[Array, "#rows n"], head_dim: int, base: float
) -> tuple[Float[Array, "#rows 1 n half"], Float[Array, "#rows 1 n half"]]:
    """Return the sines and cosines of RoPE's angles."""
    angles = _angles(positions, head_dim, base)[:, None]
    # Left to fuse them, XLA computes the sines again for each head, half and layer.
    return jax.lax.optimization_barrier((jnp.sin(angles), jnp.cos(angles)))


def rotate(x: Heads, sin: Array, cos: Array) -> Heads:
    """Apply RoPE to the two halves of each head, in NanoChat's direction."""
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos + second * sin, second * cos - first * sin], axis=-1)


class RelativePositions(nnx.Module):
    """Transformer-XL's score (q + v) . W_r R(i - j), and its content bias u."""

    def __init__(self, settings: ModelSettings, rngs: nnx.Rngs) -> None:
        self.settings = settings
        width, shape = settings.width, (settings.heads, settings.head_width)
        axes, shared = ("heads", None), settings.share_relative_biases
        self.projection = Dense(
            settings, width, settings.query_width, rngs, bias=False, axes=("width", "heads")
        )
        self.content_bias = Weight(initial(settings, shape, rngs), "bias", axes, shared)
        self.position_bias = Weight(initial(settings, shape, rngs), "bias", axes, shared)

    def scorer(self, visibility: Visibility, context: Context) -> Bias:
        """It scores each query against every distance once, then picks each key's distance."""
        settings, farthest = self.settings, visibility.keys.positions.shape[1] - 1
        if visibility.max_distance is not None:
            farthest = min(farthest, visibility.max_distance)
        nearest = 0 if visibility.causal else -farthest
        waves = sinusoids(jnp.arange(nearest, farthest + 1), settings.width)
        waves = context.dropout(waves, settings.dropout_at("distances"), per_row=False)
        table = self.projection(waves).reshape(len(waves), settings.heads, -1)
        table = align_for_matmul(table, 0)

        def score(q: Heads, seen: Visibility) -> Float[Array, "rows heads q k"]:
            biased = (q + self.position_bias[...][:, None]).astype(table.dtype)
            # With rows and queries as one axis, XLA transposes no scores, forward or backward.
            by_head = biased.swapaxes(0, 1)
            scores = by_head.reshape(settings.heads, -1, q.shape[3]) @ table.transpose(1, 2, 0)
            scores = scores.reshape(*by_head.shape[:3], len(table)).swapaxes(0, 1)
            return select_by_distance(scores, seen, nearest, farthest)

        return score


def select_by_distance(
    scores: Float[Array, "rows heads q distances"],
    visibility: Visibility,
    nearest: int,
    farthest: int,
) -> Float[Array, "rows heads q k"]:
    """Return each query's score at its distance to each key. `scores` start at `nearest`."""

    distances = visibility.distances()
    if not visibility.consecutive_keys or visibility.max_distance is not None:
        indices = jnp.clip(distances, nearest, farthest) - nearest
        # The gradient of an index that rows share is many times slower on a CPU.
        indices = jnp.broadcast_to(indices, (len(scores), *indices.shape[1:]))
        return jnp.take_along_axis(scores, indices[:, None], axis=-1, mode="promise_in_bounds")
    # No two keys have the same distance, so the gradient is the inverse gather, not a scatter.
    keys = visibility.keys.positions
    directions = jnp.sign(keys[:, -1] - keys[:, 0])[:, None, None] | 1
    key_indices = directions * (distances[..., :1] - nearest - jnp.arange(scores.shape[-1]))
    return _permute(scores, (distances - nearest)[:, None], key_indices[:, None])


@jax.custom_vjp
def _permute(x: Array, indices: Array, inverse_indices: Array) -> Array:
    """Gather along the last axis, with zeros for `indices` that are out of range."""
    in_range = (indices >= 0) & (indices < x.shape[-1])
    gathered = jnp.take_along_axis(x, indices, axis=-1, mode="clip", wrap_negative_indices=False)
    return jnp.where(in_range, gathered, 0)


_permute.defvjp(
    lambda x, indices, inverse: (_permute(x, indices, inverse), (inverse, indices)),
    lambda saved_indices, gradient: (_permute(gradient, *saved_indices), None, None),
)


def bucket_of(distances: np.ndarray, both_ways: bool) -> np.ndarray:
    """Near distances have a bucket each. Farther ones share them, on a logarithmic scale."""
    buckets = BUCKETS // 2 if both_ways else BUCKETS
    exact, size = buckets // 2, abs(distances) if both_ways else distances.clip(0)
    share = np.log2(size.clip(1) / exact) / np.log2(FARTHEST_BUCKET / exact)
    far = np.minimum(exact + (share * exact).astype(int), buckets - 1)
    return np.where(size < exact, size, far) + buckets * (both_ways & (distances < 0))


class BucketedPositions(nnx.Module):
    """T5's bias for each head and bucket of distances. A stack's layers share it."""

    def __init__(self, settings: ModelSettings, both_ways: bool) -> None:
        self.both_ways = both_ways
        zeros = jnp.zeros((BUCKETS, settings.heads))
        self.table = Weight(zeros, "embedding", (None, "heads"), shared=True)

    def __call__(self, q: Heads, visibility: Visibility) -> Float[Array, "#rows heads q k"]:
        reach = FARTHEST_BUCKET
        uses_inverse_gather = visibility.consecutive_keys and q.dtype != jnp.float32
        if (
            uses_inverse_gather
        ):  # a scatter of every pair into so few buckets serializes on an accelerator
            reach = visibility.keys.positions.shape[1] - 1
        by_distance = self.table[bucket_of(np.arange(-reach, reach + 1), self.both_ways)].T
        by_distance *= q.shape[-1] ** 0.5  # the scores are yet to be divided by this
        if uses_inverse_gather:
            shape = (*visibility.distances().shape[:1], q.shape[1], q.shape[2], 2 * reach + 1)
            scores = jnp.broadcast_to(by_distance[:, None], shape)
            return select_by_distance(scores, visibility, -reach, reach)
        index = jnp.clip(visibility.distances(), -reach, reach) + reach
        return by_distance.at[:, index].get(mode="promise_in_bounds").swapaxes(0, 1)


class RelativeSegments(nnx.Module):
    """XLNet's score (q + s) . S, with one S for keys in the query's segment and one for others."""

    def __init__(self, settings: ModelSettings, rngs: nnx.Rngs) -> None:
        shape = (settings.heads, settings.head_width)
        self.bias = Weight(initial(settings, shape, rngs), "bias", ("heads", None))
        self.table = Weight(
            initial(settings, (2, *shape), rngs), "embedding", (None, "heads", None)
        )

    def __call__(
        self, q: Float[Array, "rows heads q head_width"], visibility: Visibility
    ) -> Float[Array, "rows heads q #k"]:
        biased = q + self.bias[...][:, None]
        same, other = (jnp.sum(biased * s[:, None], -1, keepdims=True) for s in self.table[...])
        queries, keys = visibility.queries.segments, visibility.keys.segments
        if queries is None or keys is None:
            return same
        return jnp.where(queries[:, None, :, None] == keys[:, None, None, :], same, other)
