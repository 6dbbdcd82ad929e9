"""The feed-forward: dense, or Switch's mixture of experts (Fedus et al., 2021)."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from pretrax.models.context import Context
from pretrax.models.layers import ACTIVATIONS, Dense, apply_with_remat
from pretrax.models.settings import ModelSettings
from pretrax.models.sharding import placed
from pretrax.models.visibility import Places

LEAST_CAPACITY = 4


class FeedForward(nnx.Module):
    def __init__(self, settings: ModelSettings, rngs: nnx.Rngs, experts: int | None = None) -> None:
        self.settings = settings
        width, hidden = settings.width, settings.inner_width
        dense = partial(Dense, settings, rngs=rngs, experts=experts)
        self.up = dense(width, hidden, axes=("width", "hidden"))
        self.gate = dense(width, hidden, axes=("width", "hidden")) if settings.gated else None
        self.down = dense(hidden, width, axes=("hidden", "width"), ends_sublayer=True)

    def hidden(self, x: Float[Array, "... width"]) -> Float[Array, "... hidden"]:
        activate = ACTIVATIONS[self.settings.activation]
        if self.gate is None:
            return apply_with_remat(activate, self.up(x))
        return apply_with_remat(lambda gate, up: activate(gate) * up, self.gate(x), self.up(x))

    def __call__(self, x: Float[Array, "rows n width"], places: Places, context: Context) -> Array:
        hidden = placed(self.hidden(x), "rows", None, "hidden")
        return self.down(context.dropout(hidden, self.settings.dropout_at("hidden")))


class Experts(FeedForward):
    """Each token goes to one expert. Rows are routed and balanced apart from one another."""

    def __init__(self, settings: ModelSettings, rngs: nnx.Rngs) -> None:
        super().__init__(settings, rngs, settings.experts)
        exact = settings.replace(precision="float32")
        self.router = Dense(exact, settings.width, settings.experts, rngs, bias=False, role="head")

    def capacity(self, tokens: int) -> int:
        even = tokens / self.settings.experts
        return min(tokens, max(LEAST_CAPACITY, int(self.settings.expert_capacity * even)))

    def __call__(self, x: Float[Array, "rows n width"], places: Places, context: Context) -> Array:
        experts, capacity = self.settings.experts, self.capacity(x.shape[1])
        real = jnp.ones(x.shape[:2], bool) if places.documents is None else places.documents != 0
        probabilities = jax.nn.softmax(self.router(x))
        choices = probabilities.argmax(-1)
        chosen = (choices[..., None] == jnp.arange(experts)) & real[..., None]
        queue = _place_in_queue(chosen, places.ranks)

        def serve(turn: Array | int, output: Array) -> Array:
            """Each expert takes the next tokens of its queue."""
            taken = real & (queue // capacity == turn)
            slots = jnp.where(taken, choices * capacity + queue % capacity, experts * capacity)
            return output + self._compute(x, slots, capacity, context)

        if context.training:  # the rest are dropped
            output = serve(0, jnp.zeros_like(x))
        else:
            output = jax.lax.fori_loop(0, queue.max() // capacity + 1, serve, jnp.zeros_like(x))

        tokens, load = real.sum(1, dtype=jnp.float32), chosen.sum(1)
        mass = probabilities.sum(1, where=real[..., None])
        imbalance = experts * jnp.sum(load * mass, 1) / jnp.maximum(tokens, 1) ** 2
        context.add_loss("balance", self.settings.balance_weight * imbalance)
        dropped = jnp.sum(queue >= capacity, 1) * context.training
        context.add_figure("expert_drops", jnp.stack([dropped, tokens], 1))
        context.add_figure("expert_load", jnp.stack([experts * load.max(1), tokens], 1))
        return output * jnp.sum(probabilities * chosen, -1, keepdims=True)

    def _compute(
        self,
        x: Float[Array, "rows n width"],
        slots: Int[Array, "rows n"],
        capacity: int,
        context: Context,
    ) -> Float[Array, "rows n width"]:
        """A token whose slot is past the last gets zeros."""
        (rows, length, width), experts = x.shape, self.settings.experts

        def inverse(slots: Array) -> Array:
            return (
                jnp.full(experts * capacity, length).at[slots].set(jnp.arange(length), mode="drop")
            )

        columns = jax.vmap(inverse)(slots)
        dealt = placed(_moved(x, columns, slots), "rows", "experts").reshape(
            rows, experts, capacity, width
        )
        hidden = self.hidden(placed(dealt.swapaxes(0, 1), "experts", "rows"))
        hidden = context.dropout(hidden.swapaxes(0, 1), self.settings.dropout_at("hidden"))
        outputs = placed(self.down(hidden.swapaxes(0, 1)), "experts", "rows").swapaxes(0, 1)
        return _moved(placed(outputs.reshape(rows, -1, width), "rows", "experts"), slots, columns)


def _place_in_queue(
    chosen: Bool[Array, "rows n experts"], ranks: Int[Array, "rows n"] | None
) -> Int[Array, "rows n"]:
    """By rank, or else from the left: a token that may not be seen must not push another out."""
    if ranks is None:
        return jnp.sum(jnp.cumsum(chosen, 1) - 1, -1, where=chosen)
    order = jnp.argsort(ranks, axis=1, stable=True)
    queue = _place_in_queue(jnp.take_along_axis(chosen, order[..., None], 1), None)
    return jnp.take_along_axis(queue, jnp.argsort(order, axis=1), 1)


@jax.custom_vjp
def _moved(
    x: Float[Array, "rows a width"],
    origins: Int[Array, "rows b"],
    destinations: Int[Array, "rows a"],
) -> Float[Array, "rows b width"]:
    """The two indices are inverses, so the gradient is another gather, and no scatter."""
    return jax.vmap(lambda row, at: row.at[at].get(mode="fill", fill_value=0))(x, origins)


_moved.defvjp(
    lambda x, origins, destinations: (_moved(x, origins, destinations), (destinations, origins)),
    lambda indices, gradient: (_moved(gradient, *indices), None, None),
)
