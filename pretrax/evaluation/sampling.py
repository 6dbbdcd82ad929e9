"""Picking the next token: greedily, or with temperature, top-k and top-p."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from pretrax.errors import PretraxError


class Sampling(NamedTuple):
    """The values are traced. What is None is left out of the compiled loop."""

    seed: ArrayLike
    temperature: Any
    top_k: Any
    top_p: Any
    repetition_penalty: Any = None

    @classmethod
    def of(cls, temperature: float, top_k: int | None, top_p: float | None, seed: int) -> Self:
        checks = {
            "a temperature of 0 or more": 0 <= temperature < np.inf,
            "a top-k of 1 or more": top_k is None or top_k >= 1,
            "a top-p above 0 and up to 1": top_p is None or 0 < top_p <= 1,
            "a seed from 0 to 4294967295": 0 <= seed < 2**32,
        }
        for wanted in (wanted for wanted, holds in checks.items() if not holds):
            raise PretraxError(f"Give {wanted}.")
        values = (temperature, top_k, top_p) if temperature > 1e-6 else (None, None, None)
        return cls(np.uint32(seed), *(value and np.float32(value) for value in values))

    def penalize_repeats(
        self, logits: Float[Array, "rows vocabulary"], history: Int[Array, "rows n"]
    ) -> Float[Array, "rows vocabulary"]:
        """Lower the logits of the ids in `history`, in which a negative id is padding."""
        if self.repetition_penalty is None:
            return logits
        row_count, size = logits.shape
        indices = jnp.arange(row_count)[:, None], jnp.where(history < 0, size, history)
        seen = jnp.zeros(logits.shape, bool).at[indices].set(True, mode="drop")
        penalty = self.repetition_penalty
        return jnp.where(seen, jnp.where(logits < 0, logits * penalty, logits / penalty), logits)

    def filtered(self, logits: Float[Array, "rows vocabulary"]) -> Float[Array, "rows vocabulary"]:
        """Temperature first, then top-k, then top-p. Tokens that tie stay or go together."""
        logits = (logits - logits.max(1, keepdims=True)) / self.temperature
        if self.top_k is not None:
            logits = _keep_best(logits, lambda kept: kept.sum(1) >= self.top_k)
        if self.top_p is not None:
            shares = jax.nn.softmax(logits)
            logits = _keep_best(logits, lambda kept: shares.sum(1, where=kept) >= self.top_p)
        return logits

    def pick(
        self, logits: Float[Array, "rows vocabulary"], indices: ArrayLike, places: ArrayLike
    ) -> Int[Array, " rows"]:
        """The noise depends on the seed, the prompt's index and the token's place alone."""
        if self.temperature is None:
            return logits.argmax(1)

        def draw(row: Array, index: ArrayLike, place: ArrayLike) -> Array:
            key = jax.random.fold_in(jax.random.fold_in(jax.random.key(self.seed), index), place)
            return jax.random.categorical(key, row)

        return jax.vmap(draw)(self.filtered(logits), indices, places)


def _keep_best(logits: Array, enough: Callable[[Bool[Array, "rows vocabulary"]], Array]) -> Array:
    """The fewest of the highest logits that are `enough`. The highest must be 0.

    It finds the threshold bit by bit, which is exact and, on a CPU, much faster than sorting.
    """
    gaps = jnp.abs(logits).view(jnp.uint32)  # floats of one sign are ordered as their bits are

    def with_bit(place: Array, bound: Array) -> Array:
        wider = bound | (jnp.uint32(1 << 30) >> place.astype(jnp.uint32))
        return jnp.where(enough(gaps < wider[:, None]), bound, wider)

    bound = jax.lax.fori_loop(0, 31, with_bit, jnp.zeros(len(logits), jnp.uint32))
    return jnp.where(gaps <= bound[:, None], logits, -jnp.inf)
