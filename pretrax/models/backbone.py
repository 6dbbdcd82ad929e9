"""The backbone that every objective shares: embeddings, then an encoder."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from pretrax.models import local_init
from pretrax.models.block import Source
from pretrax.models.cache import Cache
from pretrax.models.context import Context, scramble
from pretrax.models.layers import Dense, Norm, Weight, initial, rms_normalize
from pretrax.models.positions import sinusoids
from pretrax.models.settings import ModelSettings
from pretrax.models.sharding import Axes, gathered, placed
from pretrax.models.stack import run_blocks, stack_blocks
from pretrax.models.visibility import Places, Visibility

BY_TOKEN = ("vocabulary", "width")


class Encoded(NamedTuple):
    states: Float[Array, "rows n width"]
    layer_inputs: Float[Array, "layers rows n width"]


class Memory(NamedTuple):
    """Each layer's inputs for the tokens just before a row, oldest first."""

    states: Float[Array, "rows layers m width"]
    documents: Int[Array, "rows m"]
    """0 marks an empty slot, which nothing attends to."""

    @classmethod
    def empty(cls, settings: ModelSettings, rows: int, size: int) -> Self:
        states = jnp.zeros((rows, settings.layers, size, settings.width), settings.dtype)
        return cls(states, jnp.zeros((rows, size), jnp.int32))

    def cleared(self, where: Bool[Array, " rows"]) -> Self:
        return self._replace(documents=jnp.where(where[:, None], 0, self.documents))

    def places(self) -> Places:
        return Places(jnp.arange(-self.documents.shape[1], 0)[None], self.documents)

    def extended(self, encoded: Encoded, documents: Int[Array, "rows kept"]) -> Self:
        """Takes in a row's first tokens, one for each of `documents`, and drops the oldest."""
        kept = documents.shape[1]
        new = jax.lax.stop_gradient(encoded.layer_inputs[:, :, :kept]).swapaxes(0, 1)
        states = jnp.concatenate([self.states, new.astype(self.states.dtype)], axis=2)
        return type(self)(states[:, :, kept:], jnp.hstack([self.documents, documents])[:, kept:])


def _rows_of(table: Weight, ids: Int[Array, "..."]) -> Float[Array, "... table_width"]:
    return gathered(table[...], table.axes)[ids]


class Embeddings(nnx.Module):
    def __init__(self, settings: ModelSettings, vocabulary: int, rngs: nnx.Rngs) -> None:
        def table(
            rows: int, axes: Axes = (None, "width"), width: int = settings.table_width
        ) -> Weight:
            return Weight(initial(settings, (rows, width), rngs), "embedding", axes)

        self.settings = settings
        self.tokens = table(vocabulary, BY_TOKEN)
        self.tokens[...] = local_init.with_shared_feature(settings, self.tokens[...])
        learned = settings.positions == "learned"
        positions = settings.position_offset + (settings.max_positions or 0)
        self.positions = table(positions) if learned else None
        self.segments = table(settings.segment_types) if settings.segment_types else None
        self.values = (
            table(vocabulary, BY_TOKEN, settings.value_width) if settings.value_embeddings else None
        )
        hashed = jnp.zeros((settings.bigrams, settings.table_width))
        self.bigrams = Weight(hashed, "embedding", BY_TOKEN) if settings.bigrams else None
        self.norm = Norm(settings, settings.table_width) if settings.embedding_norm else None

    def __call__(
        self,
        ids: Int[Array, "rows n"],
        places: Places,
        context: Context,
        before: Int[Array, "rows n"] | None = None,
        packed: bool = False,
    ) -> Float[Array, "rows n table_width"]:
        """`before` is the token that precedes each, or -1, where that is not in `ids`.

        `packed` is the promise of `Visibility.among`.
        """
        x = placed(_rows_of(self.tokens, ids), "rows")
        if self.bigrams is not None:
            numbered = jnp.asarray(ids)[..., None] + 1  # 0 is a token that may not be seen
            previous = Visibility.among(places, packed=packed).neighbour(numbered, 1)[..., 0]
            previous = previous if before is None else before + 1
            pairs = scramble(scramble(previous.astype(jnp.uint32)) + ids.astype(jnp.uint32))
            x += _rows_of(self.bigrams, pairs % self.settings.bigrams)
        if self.settings.scale_embeddings:
            x *= self.settings.table_width**0.5
        return self.place(x, places, context)

    def for_values(self, ids: Int[Array, "rows n"]) -> Float[Array, "rows n value_width"] | None:
        if self.values is None:
            return None
        return rms_normalize(placed(_rows_of(self.values, ids), "rows"), self.settings.norm_epsilon)

    def place(
        self, x: Float[Array, "rows n table_width"], places: Places, context: Context
    ) -> Float[Array, "rows n table_width"]:
        """Everything after the token lookup, for vectors that stand in for tokens."""
        settings = self.settings
        if self.positions is not None:
            x += _rows_of(self.positions, places.positions + settings.position_offset)
        if settings.positions == "sinusoidal":
            x += sinusoids(places.positions, settings.table_width)
        if self.segments is not None:
            segments = 0 if places.segments is None else places.segments
            x += _rows_of(self.segments, jnp.minimum(segments, settings.segment_types - 1))
        if self.norm is not None:
            x = self.norm(x)
        return context.dropout(x, settings.dropout_at("embedding"))


class Encoder(nnx.Module):
    """From embeddings to final states. Both are float32, and the residual stream is `dtype`."""

    def __init__(self, settings: ModelSettings, rngs: nnx.Rngs, decodes: bool = False) -> None:
        """One that `decodes` has cross-attention, and is given a source."""
        self.settings = settings
        table_width, width = settings.table_width, settings.width
        factorized = table_width != width
        self.projection = Dense(settings, table_width, width, rngs) if factorized else None
        self.blocks = stack_blocks(settings, rngs, decodes)
        self.norm = Norm(settings, width) if settings.norm_position == "pre" else None
        if settings.local_init and settings.positions == "rotary":
            local_init.turn_the_shared_feature(settings, self)
        if settings.local_init and settings.positions == "buckets":
            local_init.raise_a_bucket(settings, self)

    def __call__(
        self,
        x: Float[Array, "rows n table_width"],
        visibility: Visibility,
        context: Context,
        memory: Memory | tuple[Cache, ...] | None = None,
        embedded: Float[Array, "rows n value_width"] | None = None,
        source: Source | None = None,
        at: Int[Array, "rows picked"] | None = None,
    ) -> Encoded:
        """With `at`, the final states are those of these columns alone."""
        if context.on_mask:
            context.on_mask(visibility)
        if self.projection is not None:
            x = self.projection(x)
        x = x.astype(self.settings.dtype)
        earlier = memory.states.swapaxes(0, 1) if isinstance(memory, Memory) else memory
        x, layer_inputs = run_blocks(
            self.blocks, placed(x, "rows"), earlier, visibility, context, embedded, source, at
        )
        if self.norm is not None:
            x = self.norm(x)
        x = x.astype(jnp.float32)
        layer_inputs = layer_inputs.astype(jnp.float32)
        with context.at(at, layer_inputs.shape[2]):
            return Encoded(context.dropout(x, self.settings.dropout_at("output")), layer_inputs)


class Backbone(nnx.Module):
    def __init__(self, settings: ModelSettings, vocabulary: int, rngs: nnx.Rngs) -> None:
        width = settings.width
        self.embeddings = Embeddings(settings, vocabulary, rngs)
        self.encoder = Encoder(settings, rngs)
        self.pooler = Dense(settings, width, width, rngs) if settings.pooler else None
        if settings.local_init and settings.positions == "learned":
            local_init.compare_sinusoids(settings, self.embeddings, self.encoder)

    def __call__(
        self,
        ids: Int[Array, "rows n"],
        visibility: Visibility,
        context: Context,
        memory: Memory | tuple[Cache, ...] | None = None,
        before: Int[Array, "rows n"] | None = None,
        at: Int[Array, "rows picked"] | None = None,
    ) -> Encoded:
        x = self.embeddings(ids, visibility.queries, context, before, visibility.by_column)
        return self.encoder(x, visibility, context, memory, self.embeddings.for_values(ids), at=at)

    def pool(self, states: Float[Array, "rows n width"]) -> Float[Array, "rows width"]:
        """The first token's state, for tasks on a whole row."""
        return states[:, 0] if self.pooler is None else jnp.tanh(self.pooler(states[:, 0]))
