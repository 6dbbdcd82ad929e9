"""The one block: attention, then cross-attention if it decodes, then a feed-forward."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from pretrax.models.attention import Attention
from pretrax.models.cache import Cache
from pretrax.models.context import Context
from pretrax.models.feed_forward import Experts, FeedForward
from pretrax.models.layers import Norm
from pretrax.models.settings import ModelSettings
from pretrax.models.sharding import placed
from pretrax.models.visibility import Visibility

ACROSS = {
    # Two texts have no distances or neighbours in common. Sinusoids act outside of attention.
    "positions": "sinusoidal",
    **dict.fromkeys(("mix_neighbours", "value_embeddings", "relative_segments"), False),
}


class Source(NamedTuple):
    """What cross-attention reads."""

    states: Float[Array, "rows k width"] | None
    """None once the caches hold it."""
    visibility: Visibility


class Block(nnx.Module):
    def __init__(self, settings: ModelSettings, rngs: nnx.Rngs, decodes: bool = False) -> None:
        self.settings = settings
        self.attention = Attention(settings, rngs, decodes)
        self.attention_norm = Norm(settings, settings.width)
        across = settings.model_copy(update=ACROSS)
        self.cross_attention = Attention(across, rngs) if decodes else None
        self.cross_attention_norm = Norm(settings, settings.width) if decodes else None
        self.feed_forward = (Experts if settings.experts > 1 else FeedForward)(settings, rngs)
        self.feed_forward_norm = Norm(settings, settings.width)

    def __call__(
        self,
        x: Float[Array, "rows q width"],
        memory: Float[Array, "rows m width"] | Cache | None,
        visibility: Visibility,
        context: Context,
        window: int,
        is_first: Bool[Array, ""],
        embedded: Float[Array, "rows n value_width"] | None,
        source: Source | None = None,
    ) -> Float[Array, "rows q width"]:
        """The keys are `memory`, then as many of `x` as `visibility` has keys left for.

        The rest of `x` only asks. That is XLNet's query stream.
        """
        pre_norm = self.settings.norm_position == "pre"

        def attention_norm(h: Array) -> Array:
            normed = self.attention_norm(h)
            return jnp.where(is_first, h, normed) if self.settings.skip_first_norm else normed

        def attend(queries: Array) -> Array:
            if isinstance(memory, Cache):
                return self.attention(
                    queries, queries, visibility, context, window, memory, embedded
                )
            keys = queries
            if memory is not None:
                earlier = attention_norm(memory) if pre_norm else memory
                keys = jnp.concatenate([earlier, queries], axis=1)
            keys = keys[:, : visibility.keys.positions.shape[1]]
            return self.attention(queries, keys, visibility, context, window, None, embedded)

        def residual(x: Array, sublayer: Callable, norm: Callable) -> Array:
            change = sublayer(norm(x) if pre_norm else x)
            if x.dtype == jnp.bfloat16:
                # XLA would add the residual inside the product, for which it must first copy it.
                change = jax.lax.optimization_barrier(change)
            change = context.dropout(change, self.settings.dropout_at("residual"))
            x = placed(x + change.astype(x.dtype), "rows")
            return x if pre_norm else norm(x)

        x = residual(x, attend, attention_norm)
        if source and self.cross_attention is not None and self.cross_attention_norm is not None:
            across, cache = (
                self.cross_attention,
                memory.source if isinstance(memory, Cache) else None,
            )
            x = residual(
                x, lambda h: across(h, *source, context, 0, cache), self.cross_attention_norm
            )
        places = visibility.queries
        return residual(x, lambda h: self.feed_forward(h, places, context), self.feed_forward_norm)
