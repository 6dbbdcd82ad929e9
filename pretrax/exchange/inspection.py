"""Finds out whether a user's objective computes what the built-in layers do, for any weights.

Trained weights cannot show that: a gate that starts at zero hides behind them for a while. So the
objective's forward pass and the built-in one are lowered to StableHLO, which needs no weights and
no memory. Where the programs differ, they are compared on large random weights.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from pretrax.exchange.forward import (
    TRUNK_OUTPUTS,
    Inputs,
    Model,
    Outputs,
    create_inputs,
    create_stock_objective,
    find_mismatches,
    sample_positions,
)
from pretrax.exchange.tensors import Shapes
from pretrax.models import Context, Visibility
from pretrax.objectives import Row
from pretrax.objectives.encoder_decoder import EncoderDecoder
from pretrax.training import losses
from pretrax.training.blueprint import Weights

TOLERANCE = 1e-4
"""Relative to an output's greatest magnitude. Only the order of float32 operations may differ."""

Forward = Callable[[Weights, Inputs], Outputs]


class Differences(NamedTuple):
    """Which parts of a model are not the built-in ones."""

    backbone: bool = False
    head: bool = False
    training_mask: bool = False


def find_differences(model: Model, max_cost: float = math.inf) -> Differences:
    """Compare `model` with the built-in model that has its settings and its task.

    If its parameter count times its length exceeds `max_cost`, no numerical comparison is made,
    and another program counts as another function.
    """
    objective = model.objective
    stock = Model.from_objective(create_stock_objective(objective, objective.model))

    def compute_stock_outputs(weights: Weights, inputs: Inputs) -> Outputs:
        return stock.compute_outputs(model.get_downstream_weights(weights), inputs)

    forwards = (jax.jit(model.compute_outputs), jax.jit(compute_stock_outputs))
    inputs = create_inputs(objective, objective.length)
    arguments = (model.create_abstract_weights(), inputs)
    actual, expected = (forward.eval_shape(*arguments) for forward in forwards)
    actual_shapes = {name: output.shape for name, output in actual.items()}
    different = {name for name in expected if actual_shapes.get(name) != expected[name].shape}
    undecided = set()
    for name in expected.keys() - different:
        programs = {_lower_output(forward, name, arguments) for forward in forwards}
        if len(programs) > 1:
            undecided.add(name)

    cost = objective.length * sum(map(math.prod, model.shapes.values()))
    if undecided and cost <= max_cost:
        weights = _draw_weights(model.shapes)
        actual, expected = (forward(weights, inputs) for forward in forwards)
        compared = {name: actual[name] for name in undecided}
        undecided = set(find_mismatches(compared, expected, TOLERANCE))
    different |= undecided
    if different.intersection(TRUNK_OUTPUTS):
        return Differences(backbone=True)
    return Differences(head=bool(different), training_mask=trains_with_another_mask(model))


def _lower_output(forward: Forward, name: str, arguments: tuple[Any, ...]) -> str:
    """Return the StableHLO of one output, without the operations that it does not depend on."""
    return jax.jit(lambda *values: forward(*values)[name]).lower(*arguments).as_text()


def _draw_weights(shapes: Shapes) -> Weights:
    """Return seeded weights under which every sublayer, bias and scale changes the output."""
    rng = np.random.default_rng(0)
    weights = {}
    for name, shape in shapes.items():
        values = rng.standard_normal(shape, np.float32)
        if name.endswith(".kernel") and len(shape) > 1:
            values *= shape[-2] ** -0.5
        else:
            values *= 0.3
        if name.endswith(".scale"):
            values += 1
        weights[name] = jnp.asarray(values)
    return weights


def trains_with_another_mask(model: Model) -> bool:
    """Return whether `loss` never calls a stack with the attention mask that inference uses.

    One call that has it is enough, in training or in validation: the others are then noise.
    """
    objective = model.objective
    row = objective.blank()
    if objective.own_backbone or objective.reads_prompt_whole or not isinstance(row, Row):
        return False
    row = row._replace(
        tokens=jnp.resize(objective.vocabulary.ordinary(), row.tokens.shape),
        documents=jnp.ones_like(row.documents),
    )
    rows = jax.tree.map(lambda values: np.stack([values, values]), row)
    matches: dict[str, list[Any]] = {"encoder": [], "decoder": []}

    def call_loss(training: bool) -> None:
        # It returns nothing, so only the masks are computed.
        network = model.bind({})
        _record_masks(network.backbone.encoder, objective.causal, matches["encoder"])
        if isinstance(objective, EncoderDecoder):
            _record_masks(network.heads["decoder"], True, matches["decoder"])
        key = jax.random.key(0)
        carry = objective.initial_carry(2, training)
        batch = losses.prepare(objective, rows, jnp.arange(2), key, carry)
        context = Context.seeded(batch.keys, key, training)
        objective.loss(network, batch.examples, batch.carry, context)

    for training in (True, False):
        jax.jit(call_loss, static_argnums=0)(training)
        jax.effects_barrier()
        if all(any(calls) for calls in matches.values() if calls):
            return False
    return True


def _record_masks(stack: nnx.Module, causal: bool, matches: list[Any]) -> None:
    """Make each call of `stack` append to `matches` whether it has the standard mask."""

    class RecordingStack(type(stack)):  # type: ignore[misc]
        def __call__(self, x: Array, visibility: Visibility, *args: Any, **kwargs: Any) -> Any:
            jax.debug.callback(matches.append, _is_standard_mask(visibility, causal))
            return super().__call__(x, visibility, *args, **kwargs)

    object.__setattr__(stack, "__class__", RecordingStack)


def _is_standard_mask(visibility: Visibility, causal: bool) -> Array:
    """Return whether only documents, and causality if `causal`, hide a key from a query."""
    if visibility.queries.ranks is not None and not causal:
        return jnp.array(True)  # an order of prediction, as in permutation language modelling
    if visibility.max_distance is not None:
        return jnp.array(False)
    positions = sample_positions(visibility.queries.positions.shape[1])
    sampled = visibility.of(jnp.asarray(positions)[None])
    if visibility.allowed is not None:
        sampled = dataclasses.replace(sampled, allowed=visibility.allowed[:, positions])
    standard = Visibility(
        sampled.queries._replace(ranks=None), sampled.keys._replace(ranks=None), causal
    )
    return jnp.all(sampled.mask() == standard.mask())
