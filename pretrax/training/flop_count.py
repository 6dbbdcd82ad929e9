"""Count the FLOPs of the matrix products and convolutions in a jaxpr, at two a multiply-add."""

import math
from typing import Any, NamedTuple

from jax.extend import core

RECOMPUTATION_SCOPE = "rematted_computation"
"""The name scope of what the backward pass of `jax.checkpoint` computes a second time."""


class FlopCount(NamedTuple):
    flops: int
    is_static: bool = True
    """False if the data decides how often a product runs. A loop then counts once, and a
    conditional as its costliest branch."""


def count_flops(jaxpr: core.Jaxpr) -> FlopCount:
    """Count every product of `jaxpr` as often as it runs, except for recomputation."""
    counts = [
        _count_equation(equation)
        for equation in jaxpr.eqns
        if RECOMPUTATION_SCOPE not in str(equation.source_info.name_stack)
    ]
    return FlopCount(sum(count.flops for count in counts), all(count.is_static for count in counts))


def _count_equation(equation: core.JaxprEqn) -> FlopCount:
    name = equation.primitive.name
    params = equation.params
    if name == "dot_general":
        return FlopCount(_count_dot(equation, params["dimension_numbers"]))
    if name == "ragged_dot_general":
        numbers = params["ragged_dot_dimension_numbers"]
        group_axes = numbers.rhs_group_dimensions
        return FlopCount(_count_dot(equation, numbers.dot_dimension_numbers, group_axes))
    if name == "conv_general_dilated":
        return FlopCount(_count_convolution(equation))

    bodies = [count_flops(body) for body in core.jaxprs_in_params(params)]
    body_flops = [body.flops for body in bodies]
    is_static = all(body.is_static for body in bodies)
    if name == "scan":
        return FlopCount(params["length"] * sum(body_flops), is_static)
    if name == "cond":
        return FlopCount(max(body_flops), is_static and len(set(body_flops)) == 1)
    if name == "while":
        return FlopCount(sum(body_flops), not any(body_flops))
    return FlopCount(sum(body_flops), is_static)


def _get_shape(variable: Any) -> tuple[int, ...]:
    return variable.aval.shape


def _count_dot(equation: core.JaxprEqn, dimension_numbers: Any, group_axes: Any = ()) -> int:
    """Count one multiply-add for each left element and each free index of the right operand."""
    (_, contracted_axes), (_, batch_axes) = dimension_numbers
    bound_axes = {*contracted_axes, *batch_axes, *group_axes}
    right_shape = _get_shape(equation.invars[1])
    free_sizes = [size for axis, size in enumerate(right_shape) if axis not in bound_axes]
    return 2 * math.prod(_get_shape(equation.invars[0])) * math.prod(free_sizes)


def _count_convolution(equation: core.JaxprEqn) -> int:
    """Count a convolution, without the zeros that a stride inserts into its gradient."""
    kernel_shape = _get_shape(equation.invars[1])
    output_feature_count = kernel_shape[equation.params["dimension_numbers"].rhs_spec[0]]
    window_size = math.prod(kernel_shape) // output_feature_count
    output_size = math.prod(_get_shape(equation.outvars[0]))
    return 2 * output_size * window_size // math.prod(equation.params["lhs_dilation"])
