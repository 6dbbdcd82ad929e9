"""Between the network, which objectives call, and named arrays, which are trained and stored."""

import math
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from pretrax.errors import PretraxError
from pretrax.models import Weight
from pretrax.models.layers import Role
from pretrax.models.sharding import Axes, placed
from pretrax.objectives import Network, Objective

Weights = dict[str, Array]

# Flax's own layers carry no role, but they name their parameters by it.
ROLE_BY_NAME: dict[str, Role] = {
    "kernel": "matrix",
    "embedding": "embedding",
    "scale": "scale",
    "bias": "bias",
}


class WeightSpec(NamedTuple):
    shape: tuple[int, ...]
    role: Role
    axes: Axes
    """One for each axis of `shape`. In a stack of blocks, the first is "layers"."""


def _variables(network: Network) -> dict[str, nnx.Variable]:
    return {
        ".".join(map(str, path)): variable
        for path, variable in nnx.to_flat_state(nnx.state(network))
    }


def weights_of(network: Network) -> Weights:
    return {name: variable.get_value() for name, variable in _variables(network).items()}


def _describe(name: str, variable: nnx.Variable) -> WeightSpec:
    shape = variable.get_value().shape
    if isinstance(variable, Weight):
        stacked = ("layers",) * (len(shape) - len(variable.axes))
        return WeightSpec(shape, variable.role, stacked + variable.axes)
    role = ROLE_BY_NAME.get(name.rpartition(".")[2])
    if role is None or not isinstance(variable, nnx.Param):
        raise PretraxError(
            f"{name} has no role to choose its optimizer by. Make it a pretrax.models.Weight, "
            "or, if it is not trained, keep it in the objective's carry."
        )
    first = "width" if len(shape) > 1 else None  # so that FSDP shards a matrix
    return WeightSpec(shape, role, (first, *[None] * len(shape))[: len(shape)])


class Blueprint:
    """An objective's network without its numbers. Making one allocates nothing."""

    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        outline = jax.eval_shape(lambda: self._build(jax.random.key(0)))
        self.specs = {name: _describe(name, v) for name, v in _variables(outline).items()}
        self._graph, state = nnx.split(outline)
        self._structure = jax.tree.structure(state)

    @cached_property
    def parts(self) -> dict[str, Blueprint]:
        """Of each part of the objective. Its weights are some of these."""
        parts = self.objective.parts.items()
        return {label: self if part is self.objective else Blueprint(part) for label, part in parts}

    def own(self, weights: Weights) -> Weights:
        return {name: weight for name, weight in weights.items() if name in self.specs}

    def with_model(self, **changes: Any) -> Blueprint:
        return Blueprint(replace(self.objective, model=self.objective.model.replace(**changes)))

    def _build(self, key: Array) -> Network:
        # With a key of its own, the backbone starts the same under every objective.
        backbone_key, heads_key = jax.random.split(key)
        objective = self.objective
        backbone = objective.backbone(nnx.Rngs(backbone_key))
        return Network(backbone, objective.heads(nnx.Rngs(heads_key)))

    def initialize(self, key: Array) -> Weights:
        # astype also drops weak types, which would compile the step a second time.
        return {name: w.astype("float32") for name, w in weights_of(self._build(key)).items()}

    def abstract(self) -> dict[str, Any]:
        """Shapes that stand in for the weights."""
        return {name: jax.ShapeDtypeStruct(s.shape, "float32") for name, s in self.specs.items()}

    def bind(self, weights: Weights) -> Network:
        state = jax.tree.unflatten(self._structure, [weights[name] for name in self.specs])
        return nnx.merge(self._graph, state)

    def unstack(self, weights: Weights, always: bool = False) -> dict[str, Any]:
        """For unrolled layers, each stack as a tuple, which `bind` takes too."""
        unrolled = always or not self.objective.model.scans
        return {
            name: jnp.unstack(w) if unrolled and self.specs[name].axes[:1] == ("layers",) else w
            for name, w in weights.items()
        }

    def sharded(self, arrays: dict[str, Any]) -> dict[str, Any]:
        """Places each array, or each layer of it, as its weight is placed."""

        def place(axes: Axes, x: Array) -> Array:
            return placed(x, *axes[len(axes) - x.ndim :])

        return {n: jax.tree.map(partial(place, self.specs[n].axes), x) for n, x in arrays.items()}

    def parameters(self, prefix: str = "") -> int:
        return sum(math.prod(s.shape) for name, s in self.specs.items() if name.startswith(prefix))
