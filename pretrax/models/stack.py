"""The one stack of blocks.

Every weight of a block is stored with a leading axis: an entry for each layer, or a single entry
that all layers share. Scanning and unrolling are two ways to read that one layout, and a layer's
window is not part of it.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from pretrax.models.block import Block, Source
from pretrax.models.cache import Cache
from pretrax.models.context import Context
from pretrax.models.kernels import LONG_ROW
from pretrax.models.layers import Weight
from pretrax.models.settings import ModelSettings
from pretrax.models.visibility import Visibility

KEPT: dict[str, Any] = {
    "cheap": jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
    "all": jax.checkpoint_policies.nothing_saveable,
}
"""What a layer keeps for the backward pass, by `model.rematerialize`."""


def stack_blocks(settings: ModelSettings, rngs: nnx.Rngs, decodes: bool = False) -> Block:
    """One Block whose weights hold every layer."""
    keys = jax.random.split(rngs.params(), 1 if settings.share_layers else settings.layers)
    return jax.tree.map(
        lambda weight: weight.replace(weight[:1]) if weight.shared else weight,
        jax.vmap(lambda key: Block(settings, nnx.Rngs(key), decodes))(keys),
        is_leaf=lambda node: isinstance(node, Weight),
    )


def trims_last_layer(settings: ModelSettings, length: int) -> bool:
    """Whether it computes only the columns that are read.

    Experts' tokens compete for room, and the kernels for long rows need every column.
    """
    return settings.experts == 1 and length < LONG_ROW // 2


def run_blocks(
    blocks: Block,
    x: Float[Array, "rows q width"],
    memory: Float[Array, "layers rows m width"] | tuple[Cache, ...] | None,
    visibility: Visibility,
    context: Context,
    embedded: Float[Array, "rows n value_width"] | None = None,
    source: Source | None = None,
    at: Int[Array, "rows picked"] | None = None,
) -> tuple[Float[Array, "rows picked width"], Float[Array, "layers rows q width"]]:
    """The last layer's output, at all columns or only `at` some; and every layer's input.

    A weight may also be a tuple of its layers, which saves slicing it on each call.
    """
    settings, stack_context = blocks.settings, context.fork()
    layers, period = settings.layers, len(settings.windows)
    weights, structure = jax.tree.flatten(blocks, is_leaf=lambda node: isinstance(node, tuple))
    own = {i: weight for i, weight in enumerate(weights) if len(weight) == layers}
    per_layer: dict[str, Any] = {
        "index": jnp.arange(layers),
        **({} if memory is None else {"memory": memory}),
    }
    per_layer |= {str(i): weight for i, weight in own.items()}

    def run_layer(
        window: int, x: Array, layer: dict, at: Array | None
    ) -> tuple[Array, tuple[dict, dict]]:
        block = jax.tree.unflatten(
            structure, [layer[str(i)] if i in own else w[0] for i, w in enumerate(weights)]
        )
        forked, is_first = stack_context.fork(layer["index"]), layer["index"] == 0
        earlier, seen, length = layer.get("memory"), visibility, x.shape[1]
        if at is not None:  # the whole row is still the keys, as a memory would be
            assert source is None
            earlier = x if earlier is None else jnp.concatenate([earlier, x], 1)
            x, seen = jnp.take_along_axis(x, at[..., None], 1), visibility.of(at)
        with forked.at(at, length):
            x = block(x, earlier, seen, forked, window, is_first, embedded, source)
        return x, (forked.losses, forked.figures)

    if context.training and settings.rematerialize in KEPT:
        run_layer = jax.checkpoint(
            run_layer, policy=KEPT[settings.rematerialize], static_argnums=(0,)
        )

    def unrolled(x: Array, some_layers: list[dict], at: Array | None = None) -> tuple[Array, tuple]:
        """Runs layers that start where the pattern of windows does."""
        outputs = []
        for place, layer in enumerate(some_layers):
            window, only = (
                settings.windows[place % period],
                at if layer is some_layers[-1] else None,
            )
            layer_input, (x, added) = x, run_layer(window, x, layer, only)
            outputs.append((layer_input, added))
        return x, jax.tree.map(lambda *each: jnp.stack(each), *outputs)

    # A scan repeats whole periods, which keeps each window static. Any remainder is unrolled.
    # So are a trimmed last layer, and layers with caches, which they write to in place.
    trimmed = at is not None and trims_last_layer(settings, x.shape[1])
    repeats = 0
    if settings.scans and not isinstance(memory, tuple):
        repeats = (layers - trimmed) // period
    scanned, parts = repeats * period, []
    if repeats:
        # Sliced out here: what the loop sliced, it would keep a copy of for the backward pass.
        periods = [
            {name: jnp.asarray(a[place:scanned:period]) for name, a in per_layer.items()}
            for place in range(period)
        ]
        x, outputs = jax.lax.scan(unrolled, x, periods)
        parts.append(jax.tree.map(lambda a: a.reshape(scanned, *a.shape[2:]), outputs))
    if scanned < layers:
        rest = _unstack({name: a[scanned:] for name, a in per_layer.items()})
        x, outputs = unrolled(x, rest, at if trimmed else None)
        parts.append(outputs)
    if at is not None and not trimmed:
        x = jnp.take_along_axis(x, at[..., None], 1)

    layer_inputs, (losses, figures) = jax.tree.map(lambda *each: jnp.concatenate(each), *parts)
    for name, loss in losses.items():
        context.add_loss(name, loss.sum(0))
    for name, sums in figures.items():
        context.add_figure(name, sums.sum(0))
    return x, layer_inputs


def _unstack(stacks: dict) -> list[dict]:
    """The gradient of an unstack is one concatenation; that of indexing, a padded copy a layer."""
    entries = (a if isinstance(a, tuple) else jnp.unstack(a) for a in stacks.values())
    return [dict(zip(stacks, entry, strict=True)) for entry in zip(*entries, strict=True)]
