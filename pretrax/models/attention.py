"""The one attention. Queries come apart from keys, so memory, streams and cache are one call."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from pretrax.models.attention_inputs import AttentionDropout, Bias, Heads, Problem
from pretrax.models.cache import Cache
from pretrax.models.context import Context
from pretrax.models.kernels import attend
from pretrax.models.layers import Dense, Weight, apply_with_remat, rms_normalize
from pretrax.models.positions import (
    BucketedPositions,
    RelativePositions,
    RelativeSegments,
    compute_rotary_sines,
    rotate,
)
from pretrax.models.settings import ModelSettings
from pretrax.models.sharding import placed
from pretrax.models.visibility import Places, Visibility

NEIGHBOUR_GAIN = 4
"""Adam moves a weight by about the rate in a step, which is too slow for shares of order 1."""


class Attention(nnx.Module):
    def __init__(self, settings: ModelSettings, rngs: nnx.Rngs, decodes: bool = False) -> None:
        width, shared = settings.width, settings.value_width
        dense = partial(Dense, settings, width, rngs=rngs, bias=settings.attention_bias)
        self.settings = settings
        self.query = dense(settings.query_width, axes=("width", "heads"))
        self.key = dense(shared, axes=("width", "heads"))
        self.value = dense(shared, axes=("width", "heads"))
        self.output = Dense(
            settings,
            settings.query_width,
            width,
            rngs,
            bias=settings.attention_bias,
            axes=("heads", "width"),
            ends_sublayer=True,
        )
        self.neighbours = (
            Weight(jnp.zeros((2, width)), "scale") if settings.mix_neighbours else None
        )
        self.embedded_share = (
            Weight(jnp.full(shared, 0.5), "scale") if settings.value_embeddings else None
        )
        relative = settings.positions == "relative"
        self.positions = RelativePositions(settings, rngs) if relative else None
        bucketed = settings.positions == "buckets"
        self.buckets = BucketedPositions(settings, both_ways=not decodes) if bucketed else None
        self.segments = RelativeSegments(settings, rngs) if settings.relative_segments else None

    def __call__(
        self,
        queries: Float[Array, "rows q width"],
        keys: Float[Array, "rows k width"] | None,
        visibility: Visibility,
        context: Context,
        window: int = 0,
        cache: Cache | None = None,
        embedded: Float[Array, "rows n value_width"] | None = None,
    ) -> Float[Array, "rows q width"]:
        """With a `cache`, `keys` are the queries' own tokens, and `visibility` covers it all.

        They are None if it holds them all already. `embedded` values belong to the last keys.
        Those from a memory have none.
        """
        settings, dtype = self.settings, self.output.dtype
        visibility = visibility.within(window)
        rotary_base = (window and settings.window_rotary_base) or settings.rotary_base

        def by_head(x: Float[Array, "rows n width"]) -> Heads:
            x = x.reshape(*x.shape[:2], -1, settings.head_width).swapaxes(1, 2)
            return placed(x, "rows", "heads")

        def for_scores(x: Float[Array, "rows n width"], places: Places) -> Heads:
            if settings.positions != "rotary" and not settings.qk_norm:
                return by_head(x)
            sines = None
            if settings.positions == "rotary":
                sines = compute_rotary_sines(places.positions, settings.head_width, rotary_base)
            return apply_with_remat(rotate_and_normalize, x, sines)

        def rotate_and_normalize(x: Float[Array, "rows n width"], sines: Any) -> Heads:
            heads = by_head(x)
            if sines is not None:
                heads = rotate(heads, *sines)
            if settings.qk_norm:
                heads = rms_normalize(heads, settings.norm_epsilon)
            return heads.astype(dtype)

        q = for_scores(self.query(queries), visibility.queries)
        if keys is None:
            assert cache is not None
            k, v = cache.keys, cache.values
        else:
            k = for_scores(self.key(keys), visibility.queries if cache else visibility.keys)
            v = by_head(self.value(keys))
            if embedded is not None and self.embedded_share is not None:
                padded = jnp.pad(embedded, [(0, 0), (keys.shape[1] - embedded.shape[1], 0), (0, 0)])
                v += by_head(padded * self.embedded_share[...]).astype(v.dtype)
            if cache:
                k, v, keys = cache.extend(k, v, keys)

        biases: list[Bias] = []
        if self.positions is not None:
            biases.append(self.positions.scorer(visibility, context))
        biases += [scorer for scorer in (self.buckets, self.segments) if scorer is not None]
        shift = None if self.positions is None else self.positions.content_bias[...][:, None]
        dropout = None
        if context.training and (rate := settings.dropout_at("attention")):
            seeds = context.fork().row_seeds
            dropout = AttentionDropout(rate, seeds, *context.locate_columns(q.shape[2]))
        mask = visibility.simplify_positions()
        problem = Problem(q, k.astype(dtype), v, mask, shift, tuple(biases), dropout)
        mixed = placed(attend(problem, settings), "rows", "heads")
        output = self.output(mixed.swapaxes(1, 2).reshape(*queries.shape[:2], settings.query_width))
        if self.neighbours is not None and keys is not None:
            for side, distance in enumerate([1] if visibility.causal else [1, -1]):
                output += (
                    NEIGHBOUR_GAIN * self.neighbours[side] * visibility.neighbour(keys, distance)
                )
        return output
