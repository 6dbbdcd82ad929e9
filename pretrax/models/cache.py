"""The keys and values that decoding keeps from one token to the next."""

from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from pretrax.models.attention_inputs import Heads
from pretrax.models.settings import ModelSettings


@jax.tree_util.register_dataclass
@dataclass
class Cache:
    """One layer's. It is given to the backbone in place of a memory, and attention extends it."""

    keys: Heads
    values: Heads
    inputs: Heads | None
    """Attention's own input, as one head, if it mixes in its neighbours."""
    filled: ArrayLike
    source: "Cache | None" = None
    """Cross-attention's, which is filled once."""

    @classmethod
    def empty(cls, settings: ModelSettings, rows: int, capacity: int, source: int = 0) -> Self:
        """`source` is the length of what cross-attention reads."""
        shape = (rows, settings.key_value_heads or settings.heads, capacity, settings.head_width)
        keys, values = (jnp.zeros(shape, settings.dtype) for _ in range(2))
        inputs = jnp.zeros((rows, 1, capacity, settings.width)) if settings.mix_neighbours else None
        across = cls.empty(settings.replace(mix_neighbours=False), rows, source) if source else None
        return cls(keys, values, inputs, jnp.int32(0), across)

    def extend(self, keys: Heads, values: Heads, inputs: Array) -> tuple[Heads, Heads, Array]:
        """Writes these after what it holds, and returns all of its slots."""

        def write(old: Heads, new: Heads) -> Heads:
            return jax.lax.dynamic_update_slice_in_dim(old, new.astype(old.dtype), self.filled, 2)

        self.keys, self.values = write(self.keys, keys), write(self.values, values)
        if self.inputs is not None:
            self.inputs = write(self.inputs, inputs[:, None])
        self.filled += keys.shape[2]
        return self.keys, self.values, inputs if self.inputs is None else self.inputs[:, 0]
