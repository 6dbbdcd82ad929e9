"""Initial weights under which each head already looks at one neighbour.

Otherwise a model must first discover which positions are adjacent. That takes much of a small run,
and until then a bidirectional model ignores its context.
"""

from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pretrax.models.feed_forward import Experts
from pretrax.models.positions import bucket_of, rotary_frequencies
from pretrax.models.settings import ModelSettings

if TYPE_CHECKING:
    from pretrax.models.backbone import Embeddings, Encoder

GOLDEN_RATIO = (1 + 5**0.5) / 2
SHARED_ENERGY = 0.25
"""The share of an embedding's squared length that lies in the feature common to all tokens."""
FAST_PAIRS = 4
"""So many of a head's rotary pairs turn fast enough to tell neighbours apart."""
NEIGHBOUR_BIAS = 5.0


def _offset(head: int) -> int:
    """-1, 1, -2, 2, ..."""
    return (head // 2 + 1) * (-1) ** (head + 1)


def with_shared_feature(settings: ModelSettings, vectors: Float[Array, "... width"]) -> Array:
    """Rotary scores depend on the distance alone only where queries and keys are constant."""
    if not (settings.local_init and settings.positions == "rotary"):
        return vectors
    size = settings.init_std * (settings.table_width * SHARED_ENERGY / (1 - SHARED_ENERGY)) ** 0.5
    return vectors.at[..., 0].set(size)


def turn_the_shared_feature(settings: ModelSettings, encoder: Encoder) -> None:
    """Makes of it a constant key, and a constant query that is turned by each head's offset."""
    if encoder.projection is not None:
        kernel = encoder.projection.kernel
        kept = jnp.linalg.norm(kernel[0])
        kernel[...] = kernel[...].at[0].set(0).at[0, 0].set(kept)
    frequencies = rotary_frequencies(settings.head_width, settings.rotary_base)
    fast = np.arange(len(frequencies)) < FAST_PAIRS
    # Under QK-norm only the proportion to the content counts. Otherwise it sets the scores' range.
    strength = (settings.head_width / fast.sum() / (SHARED_ENERGY * settings.width)) ** 0.5
    pairs = fast * strength * (2 if settings.qk_norm else 1)

    def constant(offset: int) -> np.ndarray:
        return np.hstack(
            [pairs * np.cos(offset * frequencies), -pairs * np.sin(offset * frequencies)]
        )

    attention, feed_forward = encoder.blocks.attention, encoder.blocks.feed_forward
    first_rows = (
        (attention.query, np.hstack([constant(_offset(head)) for head in range(settings.heads)])),
        (attention.key, np.tile(constant(0), settings.key_value_heads or settings.heads)),
        *((layer, 0) for layer in (attention.value, feed_forward.up, feed_forward.gate) if layer),
        *([(feed_forward.router, 0)] if isinstance(feed_forward, Experts) else []),
    )
    for layer, row in first_rows:
        layer.kernel[...] = layer.kernel[...].at[..., 0, :].set(row)


def raise_a_bucket(settings: ModelSettings, encoder: Encoder) -> None:
    buckets, heads = encoder.blocks.attention.buckets, np.arange(settings.heads)
    assert buckets is not None
    distances = (
        -np.array([_offset(head) for head in heads.tolist()]) if buckets.both_ways else heads
    )
    table = buckets.table[...].at[:, bucket_of(distances, buckets.both_ways), heads]
    buckets.table[...] = table.set(NEIGHBOUR_BIAS)


def compare_sinusoids(settings: ModelSettings, embeddings: Embeddings, encoder: Encoder) -> None:
    """Writes sinusoids into the first features of the positions, and has attention compare them."""
    assert embeddings.positions is not None
    size = min(settings.head_width, settings.table_width) // 2 * 2
    # Irregular frequencies, so that no two positions look alike.
    frequencies = np.pi * (GOLDEN_RATIO * np.arange(1, size // 2 + 1) % 1)
    angles = np.arange(embeddings.positions.shape[0])[:, None] * frequencies
    # As strong as the token and its segment together.
    amplitude = 2 * settings.init_std * (settings.table_width / size) ** 0.5
    table = np.zeros(embeddings.positions.shape, np.float32)
    table[:, :size] = amplitude * np.hstack([np.sin(angles), np.cos(angles)])
    embeddings.positions[...] = jnp.asarray(table)
    if encoder.projection is not None:
        kernel = encoder.projection.kernel
        kernel[...] = kernel[...].at[:size, :size].add(np.eye(size))

    attention = encoder.blocks.attention
    queries, keys = (
        np.zeros(layer.kernel.shape[1:], np.float32) for layer in (attention.query, attention.key)
    )
    for head, start in enumerate(range(0, settings.query_width, settings.head_width)):
        offset = _offset(head)
        cos, sin = np.diag(np.cos(offset * frequencies)), np.diag(np.sin(offset * frequencies))
        queries[:size, start : start + size] = np.block([[cos, -sin], [sin, cos]])
        if start < keys.shape[1]:
            keys[:size, start : start + size] = np.eye(size)
    attention.query.kernel[...] = attention.query.kernel[...] + queries
    attention.key.kernel[...] = attention.key.kernel[...] + keys
