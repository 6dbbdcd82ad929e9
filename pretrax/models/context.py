"""What one forward pass shares: its randomness, and the terms and figures that layers add."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Key, UInt32

from pretrax.models.visibility import Visibility


def scramble(bits: Array) -> Array:
    """MurmurHash3's finalizer: a bijection in which each input bit flips half of the output."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def _hash(seed: UInt32[Array, "... 2"], counter: Array) -> Array:
    return _hash_counter(seed[..., :1], seed[..., 1:], counter)


def _hash_counter(first_seed: Array, second_seed: Array, counter: Array) -> Array:
    """Return random bits. Unlike Threefry, this fuses into the operation that uses them."""
    return scramble(scramble(counter ^ first_seed) + second_seed)


def _unit(bits: Array) -> Array:
    return ((bits >> 9).astype(jnp.int32).astype(jnp.float32) + 0.5) / 2**23


def is_kept(first_seed: Array, second_seed: Array, counter: Array, rate: float) -> Array:
    """Return whether the uniform number at `counter` is at least `rate`, in integer arithmetic."""
    threshold = min(math.ceil(float(np.float32(rate)) * 2**23 - 0.5), 2**23 - 1) << 9
    return _hash_counter(first_seed, second_seed, counter) >= np.uint32(threshold)


@dataclass
class Context:
    """Each row has its own seed, so its noise does not depend on the rows computed beside it."""

    row_seeds: UInt32[Array, "rows 2"]
    step_seed: UInt32[Array, " 2"]
    training: bool
    losses: dict[str, Float[Array, " rows"]] = field(default_factory=dict)
    figures: dict[str, Float[Array, "rows 2"]] = field(default_factory=dict)
    """Each row's total and weight, of a mean that is logged."""
    on_mask: Callable[[Visibility], None] | None = None
    """Called with the mask of each pass through a stack of blocks."""
    _draws: int = 0
    _picked: tuple[Int[Array, "#rows picked"], int] | None = None

    @classmethod
    def seeded(cls, row_keys: Key[Array, " rows"], step_key: Array, training: bool) -> Self:
        return cls(jax.random.key_data(row_keys), jax.random.key_data(step_key), training)

    @classmethod
    def inference(cls) -> Self:
        return cls(jnp.zeros((1, 2), jnp.uint32), jnp.zeros(2, jnp.uint32), training=False)

    def fork(self, index: int | Array | None = None) -> Self:
        """A context with other noise. Without `index`, each call gives a new one."""
        if index is None:
            self._draws += 1
            index = -self._draws  # negative, so never a caller's index
        counter = (2 * jnp.int32(index) + jnp.arange(2)).astype(jnp.uint32)
        seeds = _hash(self.row_seeds, counter), _hash(self.step_seed, counter)
        return type(self)(*seeds, self.training, on_mask=self.on_mask, _picked=self._picked)

    @contextlib.contextmanager
    def at(self, columns: Int[Array, "#rows picked"] | None, length: int) -> Iterator[None]:
        """Inside, arrays hold only these columns of a row. Each drops out what it would there."""
        self._picked = None if columns is None else (columns, length)
        try:
            yield
        finally:
            self._picked = None

    def locate_columns(self, column_count: int) -> tuple[Int[Array, "#rows n"], int]:
        """Return the index in the sequence of each of an array's columns, and that length."""
        return self._picked or (jnp.arange(column_count)[None], column_count)

    def uniform(self, shape: tuple[int, ...], per_row: bool = True) -> Array:
        """Fresh noise in (0, 1). The first axis is the rows, or else all rows share the noise."""
        fresh = self.fork()
        seed, size = (fresh.row_seeds, shape[1:]) if per_row else (fresh.step_seed, shape)
        bits = _hash(seed, jnp.arange(math.prod(size), dtype=jnp.uint32))
        return _unit(bits).reshape(shape)

    def uniform_at(
        self, lines: Int[Array, "*lines"], size: int, by_row: bool = False
    ) -> Float[Array, "rows *lines size"]:
        """These lines of each row's endless table of noise. Ask a fresh fork, or it repeats.

        `by_row`, the first axis of `lines` is the rows.
        """
        counter = lines.astype(jnp.uint32)[..., None] * size + jnp.arange(size, dtype=jnp.uint32)
        return _unit(_hash(self.row_seeds.reshape(-1, *[1] * (lines.ndim - by_row), 2), counter))

    def dropout(self, x: Array, rate: float, per_row: bool = True) -> Array:
        if not (self.training and rate):
            return x
        if self._picked and per_row:
            noise = self.fork().uniform_at(self._picked[0], x.shape[-1], by_row=True)
        else:
            noise = self.uniform(x.shape, per_row)
        return jnp.where(noise >= rate, x / (1 - rate), 0)

    def add_loss(self, name: str, loss: Float[Array, " rows"]) -> None:
        """Adds a term to the training loss, which takes its mean over the rows of the step."""
        self.losses[name] = self.losses.get(name, 0.0) + loss

    def add_figure(self, name: str, sums: Float[Array, "rows 2"]) -> None:
        self.figures[name] = self.figures.get(name, 0.0) + sums
