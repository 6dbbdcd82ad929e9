import jax
import jax.numpy as jnp
import numpy as np

from pretrax.training.dataflow import Graph
from pretrax.training.liveness import estimate_peak_bytes

MATRIX = np.zeros((8, 8), np.float32)


def count_peak_matrices(function, platform="gpu"):
    """Return the peak of `function(MATRIX)` in matrices, not counting the argument."""
    graph = Graph(jax.make_jaxpr(function)(MATRIX).jaxpr, platform, is_weight=[False])
    return estimate_peak_bytes(graph, lambda value: value.array.size) / MATRIX.size


def test_an_elementwise_chain_stores_only_its_result():
    assert count_peak_matrices(lambda x: jax.jit(jnp.tanh)(2 * x + 1).T * x) == 1


def test_a_product_is_freed_after_its_last_use():
    def multiply_in_sequence(x):
        return x @ x @ x @ x @ x

    def multiply_and_keep(x):
        first = x @ x
        return first @ x @ x @ first

    assert count_peak_matrices(multiply_in_sequence) == 2
    assert count_peak_matrices(multiply_and_keep) == 3


def test_a_fused_value_keeps_its_sources_alive():
    def use_fused_value_late(x):
        fused = jnp.negative(x @ x)
        return x @ x @ x + fused

    assert count_peak_matrices(use_fused_value_late) == 3


def test_a_scan_holds_its_stack_and_one_iteration():
    def stack_squares(x):
        return jax.lax.scan(lambda carry, _: (carry, x @ x @ x), None, length=10)[1]

    assert count_peak_matrices(stack_squares) == 10 + 2


def test_only_the_branch_of_the_platform_counts():
    def branch(x):
        return jax.lax.platform_dependent(x, cpu=lambda x: x @ x @ x, default=jnp.negative)

    assert count_peak_matrices(branch, "cpu") == 2
    assert count_peak_matrices(branch, "gpu") == 1


def test_an_independent_output_is_finished_before_the_rest_starts():
    def interleave(x, y):
        first = x @ x
        second = y @ (x + y)
        return (first @ x).sum(), second.sum()

    graph = Graph(jax.make_jaxpr(interleave)(MATRIX, MATRIX).jaxpr, "gpu", [False, False])
    assert estimate_peak_bytes(graph, lambda value: value.array.size) // MATRIX.size == 3
    graph.schedule_independent_outputs_first()
    assert estimate_peak_bytes(graph, lambda value: value.array.size) // MATRIX.size == 2
