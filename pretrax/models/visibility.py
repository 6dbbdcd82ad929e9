"""Who may attend to whom, as a description. A dense mask is only one way to apply it."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, Shaped

from pretrax.errors import PretraxError


class Places(NamedTuple):
    """Where tokens stand. A field that is None on queries and keys restricts nothing."""

    positions: Int[Array, "#rows n"]
    documents: Int[Array, "rows n"] | None = None
    """A token sees only keys with its own id. No token sees a key with id 0, which is padding."""
    ranks: Int[Array, "rows n"] | None = None
    """A token sees only keys whose rank is at most its own."""
    segments: Int[Array, "rows n"] | None = None
    """0 for sentence A, 1 for sentence B. These change scores and hide nothing."""

    @classmethod
    def in_order(
        cls,
        length: int,
        real: Bool[Array, "rows n"] | None = None,
        segments: Int[Array, "rows n"] | None = None,
    ) -> Self:
        """Positions from 0, and no key where `real` is false."""
        documents = None if real is None else real.astype(jnp.int32)
        return cls(jnp.arange(length, dtype=jnp.int32)[None], documents, segments=segments)

    def then(self, later: Places) -> Places:
        def join(first: Array, second: Array) -> Array:
            rows = max(len(first), len(second))
            return jnp.hstack([jnp.broadcast_to(x, (rows, x.shape[1])) for x in (first, second)])

        return jax.tree.map(join, self, later)

    def at(self, columns: Int[Array, "rows picked"]) -> Places:
        return jax.tree.map(lambda x: jnp.take_along_axis(x, columns, axis=1), self)


def positions_within(documents: Int[Array, "*rows n"]) -> Int[Array, "*rows n"]:
    """From 0 in each run of columns that share a document."""
    columns = jnp.arange(documents.shape[-1])
    starts = jnp.where(documents != jnp.roll(documents, 1, -1), columns, 0)
    return columns - jax.lax.cummax(starts, axis=documents.ndim - 1)


@dataclass(frozen=True)
class Visibility:
    queries: Places
    keys: Places
    causal: bool = False
    window: int | None = None
    """Hides keys that are this far away, or farther."""
    max_distance: int | None = None
    """Relative positions treat greater distances as this one."""
    by_column: bool = False
    """Whether the keys are the queries and, within a document, each column is the next position."""
    allowed: Bool[Array, "rows queries keys"] | None = None
    """For what no rule describes, such as which beam descends from which."""
    consecutive_keys: bool = False
    """Whether each row's key positions all step by 1 or all by -1, and include the queries'."""

    def __post_init__(self) -> None:
        for name in ("documents", "ranks"):
            on_queries = getattr(self.queries, name) is not None
            if on_queries != (getattr(self.keys, name) is not None):
                raise PretraxError(
                    f"A Visibility has {name} on its {'queries' if on_queries else 'keys'} only, "
                    f"and the rule compares both sides. Give {name} to both, or to neither."
                )

    @classmethod
    def among(cls, places: Places, causal: bool = False, packed: bool = False) -> Self:
        """`packed` promises that each document is one run of columns, with positions in order."""
        return cls(places, places, causal, by_column=packed)

    def simplify_positions(self) -> Self:
        """Return an equivalent mask whose positions, if it is `by_column`, are the indices.

        All rows then share their distances, and a block's positions form one interval.
        """
        if not self.by_column:
            return self
        indices = jnp.arange(self.keys.positions.shape[1], dtype=jnp.int32)[None]
        queries = self.queries._replace(positions=indices)
        keys = self.keys._replace(positions=indices)
        return dataclasses.replace(self, queries=queries, keys=keys, consecutive_keys=True)

    def within(self, window: int | None) -> Self:
        """The same, no wider than `window`. None and 0 narrow nothing."""
        narrowest = min(filter(None, (self.window, window)), default=None)
        return dataclasses.replace(self, window=narrowest)

    def of(self, columns: Int[Array, "rows picked"]) -> Self:
        """What some of the queries see."""
        return dataclasses.replace(self, queries=self.queries.at(columns), by_column=False)

    def distances(self) -> Int[Array, "#rows queries keys"]:
        """How far each key lies before each query."""
        return jnp.subtract(self.queries.positions[:, :, None], self.keys.positions[:, None, :])

    def mask(self) -> Bool[Array, "#rows queries keys"]:
        queries = jax.tree.map(lambda x: jnp.asarray(x)[:, :, None], self.queries)
        visible = self._allows(queries, jax.tree.map(lambda x: jnp.asarray(x)[:, None], self.keys))
        return visible if self.allowed is None else visible & self.allowed

    def _allows(self, queries: Places, keys: Places) -> Bool[Array, "..."]:
        distances = queries.positions - keys.positions
        visible = jnp.ones(distances.shape, bool)
        if self.causal:
            visible &= distances >= 0
        if self.window:
            visible &= jnp.abs(distances) < self.window
        if queries.documents is not None and keys.documents is not None:
            visible &= (queries.documents == keys.documents) & (keys.documents != 0)
        if queries.ranks is not None and keys.ranks is not None:
            visible &= keys.ranks <= queries.ranks
        return visible

    def neighbour(
        self, values: Shaped[Array, "rows keys width"], distance: int
    ) -> Shaped[Array, "rows queries width"]:
        """For each query, the value of the key so far before it; or 0, if it may not see that."""
        if self.by_column:
            keys, found = jax.tree.map(lambda x: jnp.roll(x, distance, 1), (self.keys, values))
            seen = self._allows(self.queries, keys) & (
                self.queries.positions - keys.positions == distance
            )
        else:
            matches = self.mask() & (self.distances() == distance)
            found, seen = (
                jnp.take_along_axis(values, matches.argmax(-1)[..., None], 1),
                matches.any(-1),
            )
        return jnp.where(seen[..., None], found, 0)
