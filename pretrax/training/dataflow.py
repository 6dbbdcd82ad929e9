"""A jaxpr as one flat list of operations, for the analysis of its memory."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from jax.extend import core

VIEW_PRIMITIVES = ("copy", "name", "reshape", "squeeze", "stop_gradient", "transpose")
"""These change no element, and layout assignment usually removes them."""
CALL_PRIMITIVES = ("closed_call", "custom_jvp_call", "custom_vjp_call", "jit", "remat2")
OPAQUE_PRIMITIVES = (
    *("conv_general_dilated", "dot_general", "pure_callback", "sort"),
    *("all_gather", "cond", "optimization_barrier", "scan", "while"),
)
"""XLA fuses nothing into these, so their operands and results are in memory."""
FUSION_ROOT_PRIMITIVES = ("argm", "cum", "dynamic_update_slice", "reduce", "scatter")
"""Prefixes of those that take fused operands, and write their results to memory."""


@dataclass(eq=False)
class Value:
    array: Any
    """Its shape and dtype."""
    is_weight: bool = False
    """Whether FSDP shards it as it does a weight: it is a copy of one, or part of a gradient."""
    users: list[Operation] = field(default_factory=list, repr=False)


@dataclass(eq=False)
class Operation:
    name: str
    inputs: list[Value]
    outputs: list[Value]
    body: Graph | None = None
    """That of a scan."""

    @property
    def is_opaque(self) -> bool:
        return self.name in OPAQUE_PRIMITIVES

    @property
    def is_fusible(self) -> bool:
        """Return whether the operation's users can compute it again in their own kernels."""
        return not (self.is_opaque or self.name.startswith(FUSION_ROOT_PRIMITIVES))


class Graph:
    """The operations of a jaxpr in their order, with calls inlined and views removed."""

    def __init__(self, jaxpr: Any, platform: str, is_weight: Sequence[bool]) -> None:
        """Build it for `platform`. `is_weight` has an entry for each input of `jaxpr`."""
        self.platform = platform
        self.operations: list[Operation] = []
        self.inputs = [Value(v.aval, flag) for v, flag in zip(jaxpr.invars, is_weight, strict=True)]
        self.outputs = self._inline_jaxpr(jaxpr, self.inputs)

    def schedule_independent_outputs_first(self) -> None:
        """Reorder the operations so that outputs which depend on fewer inputs finish first.

        XLA's scheduler thus ends a helper network's backward pass before the next network starts.
        """
        input_masks = {value: 1 << index for index, value in enumerate(self.inputs)}
        for operation in self.operations:
            masks = (input_masks.get(value, 0) for value in operation.inputs)
            input_masks.update(dict.fromkeys(operation.outputs, reduce(operator.or_, masks, 0)))

        # An operation runs in the earliest stage that needs it. A barrier follows its operands.
        last_stage = len(self.inputs)
        stages = {value: input_masks.get(value, 0).bit_count() for value in self.outputs}

        def get_stage(operation: Operation) -> int:
            if not operation.outputs:
                return max((stages.get(value, 0) for value in operation.inputs), default=0)
            return min(stages.get(value, last_stage) for value in operation.outputs)

        for operation in reversed(self.operations):
            if operation.outputs:
                stage = get_stage(operation)
                for value in operation.inputs:
                    stages[value] = min(stages.get(value, last_stage), stage)
        self.operations.sort(key=get_stage)

    def mark_gradients(self, gradients: Sequence[Value]) -> None:
        """Set `is_weight` on `gradients`, and on all values back to the kernels that make them."""
        marked = set(gradients)
        for operation in reversed(self.operations):
            if operation.is_fusible and marked.intersection(operation.outputs):
                marked.update(operation.inputs)
            if operation.body is not None:
                pairs = zip(operation.outputs, operation.body.outputs, strict=True)
                operation.body.mark_gradients([inner for outer, inner in pairs if outer in marked])
        for value in marked:
            value.is_weight = True

    def _inline_jaxpr(self, jaxpr: Any, inputs: Sequence[Value]) -> list[Value]:
        values = dict(zip(jaxpr.invars, inputs, strict=True))

        def get_value(atom: Any) -> Value:
            if isinstance(atom, core.Literal) or atom not in values:
                return Value(atom.aval)  # a constant
            return values[atom]

        for equation in jaxpr.eqns:
            outputs = self._add_equation(equation, list(map(get_value, equation.invars)))
            values.update(zip(equation.outvars, outputs, strict=True))
        return list(map(get_value, jaxpr.outvars))

    def _add_equation(self, equation: Any, inputs: list[Value]) -> list[Value]:
        name = equation.primitive.name
        parameters = equation.params
        bodies = list(core.jaxprs_in_params(parameters))
        if name == "sharding_constraint" and inputs[0].is_weight:
            return self._append(Operation("all_gather", inputs, [Value(inputs[0].array)]))
        if name in (*VIEW_PRIMITIVES, "reduce_precision", "sharding_constraint"):
            return inputs
        if branches := parameters.get("branches_platforms"):
            is_taken = [names is None or self.platform in names for names in branches]
            return self._inline_jaxpr(bodies[is_taken.index(True)], inputs[1:])
        if name in CALL_PRIMITIVES:
            if parameters.get("differentiated") and parameters["prevent_cse"]:
                self._append(Operation("optimization_barrier", inputs, []))
            return self._inline_jaxpr(bodies[0], inputs)

        operation = Operation(name, inputs, [Value(v.aval) for v in equation.outvars])
        if name == "scan":
            operation.body = Graph(bodies[0], self.platform, [v.is_weight for v in inputs])
            for outer, inner in zip(operation.outputs, operation.body.outputs, strict=True):
                outer.is_weight = inner.is_weight
        elif operation.is_fusible and name != "broadcast_in_dim":
            arrays = [value for value in inputs if value.array.shape]
            for output in operation.outputs:
                output.is_weight = bool(arrays) and all(value.is_weight for value in arrays)
        return self._append(operation)

    def _append(self, operation: Operation) -> list[Value]:
        self.operations.append(operation)
        for value in dict.fromkeys(operation.inputs):
            value.users.append(operation)
        return operation.outputs
