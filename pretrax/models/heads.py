"""From final states to logits over the vocabulary."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from pretrax.models.backbone import Embeddings
from pretrax.models.layers import (
    ACTIVATIONS,
    Dense,
    Norm,
    Weight,
    initial,
    pad_to_multiple,
    project,
)
from pretrax.models.settings import ModelSettings
from pretrax.models.sharding import placed

VOCABULARY_ALIGNMENT = 128


class TokenHead(nnx.Module):
    def __init__(self, settings: ModelSettings, vocabulary: int, rngs: nnx.Rngs) -> None:
        self.settings = settings
        transformed = settings.head_transform
        width = settings.table_width if transformed else settings.width
        self.transform = Dense(settings, settings.width, width, rngs) if transformed else None
        self.norm = Norm(settings, width) if transformed else None
        self.matrix = (
            None
            if settings.tie_head
            else Weight(
                initial(settings, (vocabulary, width), rngs), "head", ("vocabulary", "width")
            )
        )
        self.bias = (
            Weight(jnp.zeros(vocabulary), "bias", ("vocabulary",)) if settings.head_bias else None
        )

    def __call__(
        self, x: Float[Array, "... width"], embeddings: Embeddings
    ) -> Float[Array, "... vocabulary"]:
        """Float32 logits. A tied head borrows `embeddings`, so no weight has two names."""
        settings = self.settings
        if self.transform is not None and self.norm is not None:
            x = self.norm(ACTIVATIONS[settings.activation](self.transform(x)))
        matrix = embeddings.tokens if self.matrix is None else self.matrix
        kernel = matrix[...].astype(settings.dtype)
        vocabulary_size = len(kernel)
        if settings.dtype == jnp.bfloat16:
            kernel = pad_to_multiple(kernel, VOCABULARY_ALIGNMENT, 0)
        logits = project(x, kernel.T, matrix.axes[::-1], settings.dtype)
        logits = placed(logits, "rows", *[None] * (x.ndim - 2), "vocabulary")
        logits = logits.astype(jnp.float32)[..., :vocabulary_size]
        if self.bias is not None:
            logits += self.bias[...]
        if settings.softcap:
            logits = settings.softcap * jnp.tanh(logits / settings.softcap)
        return logits
