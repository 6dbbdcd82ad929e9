"""Compares an attention kernel with the dense float32 reference, on random inputs."""

from dataclasses import replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from pretrax.models import kernels
from pretrax.models.attention_inputs import AttentionDropout, Problem
from pretrax.models.visibility import Places, Visibility, positions_within

BFLOAT16_TOLERANCE = 0.03
"""Rounding alone gives errors of about 0.005."""
MAX_LENGTH = 512
ROW_COUNT = 2


class AttentionCase(NamedTuple):
    """The properties of an attention call that select code paths in a kernel."""

    query_count: int
    key_count: int
    head_dim: int = 64
    group_size: int = 1
    """Query heads for each key head."""
    causal: bool = False
    window: int | None = None
    by_column: bool = False
    has_documents: bool = False
    has_ranks: bool = False
    has_bias: bool = False
    dropout_rate: float = 0.0

    @classmethod
    def from_problem(cls, problem: Problem) -> Self:
        """Describe `problem`, with shorter lengths and a shorter window of the same alignment."""

        def shorten(length: int, limit: int) -> int:
            return min(length, limit + length % 128)

        visibility = problem.visibility
        return cls(
            query_count=shorten(problem.q.shape[2], MAX_LENGTH),
            key_count=shorten(problem.k.shape[2], MAX_LENGTH),
            head_dim=problem.q.shape[3],
            group_size=problem.q.shape[1] // problem.k.shape[1],
            causal=visibility.causal,
            window=visibility.window and shorten(visibility.window, MAX_LENGTH // 4),
            by_column=visibility.by_column,
            has_documents=visibility.queries.documents is not None,
            has_ranks=visibility.queries.ranks is not None,
            has_bias=bool(problem.biases),
            dropout_rate=problem.dropout.rate if problem.dropout else 0.0,
        )


def create_visibility(case: AttentionCase, rng: np.random.Generator) -> Visibility:
    """Create a mask with the rules of `case`. The queries are the last tokens of the keys."""
    length = max(case.query_count, case.key_count)
    indices = np.arange(length, dtype=np.int32)
    tokens = Places(jnp.asarray(indices[None]))
    if case.has_documents:  # the first row has long documents, and the second ends in padding
        start_rates = np.linspace(2, 8, ROW_COUNT)[:, None] / length
        documents = 1 + np.cumsum(rng.random((ROW_COUNT, length)) < start_rates, axis=1)
        documents[-1, length * 3 // 4 :] = 0
        tokens = tokens._replace(documents=jnp.asarray(documents, jnp.int32))
        if case.by_column:
            tokens = tokens._replace(positions=positions_within(jnp.asarray(documents)))
    if case.has_ranks:
        tokens = tokens._replace(ranks=jnp.asarray(rng.integers(0, 9, (ROW_COUNT, length))))
    queries = jax.tree.map(lambda x: x[:, -case.query_count :], tokens)
    keys = jax.tree.map(lambda x: x[:, -case.key_count :], tokens)
    if queries.ranks is not None and not case.by_column:  # so that some queries see no key
        queries = queries._replace(ranks=queries.ranks - 1)
    return Visibility(queries, keys, case.causal, case.window, by_column=case.by_column)


def create_problem(case: AttentionCase, dtype: str, key_head_count: int = 2) -> Problem:
    """Create random inputs for `case`. Its bias, if it has one, is zero."""
    rng = np.random.default_rng(0)

    def draw_heads(head_count: int, length: int) -> Array:
        return jnp.asarray(rng.normal(size=(ROW_COUNT, head_count, length, case.head_dim)), dtype)

    dropout = None
    if case.dropout_rate:
        seeds = jnp.asarray(rng.integers(2**32, size=(ROW_COUNT, 2), dtype=np.uint32))
        query_indices = jnp.arange(case.query_count)[None]
        dropout = AttentionDropout(case.dropout_rate, seeds, query_indices, case.query_count)
    return Problem(
        q=draw_heads(key_head_count * case.group_size, case.query_count),
        k=draw_heads(key_head_count, case.key_count),
        v=draw_heads(key_head_count, case.key_count),
        visibility=create_visibility(case, rng),
        biases=(lambda q, _: jnp.zeros_like(q[..., :1]),) if case.has_bias else (),
        dropout=dropout,
    )


def measure_error(kernel: kernels.Kernel, problem: Problem) -> float:
    """Return the largest error of the output or a gradient, relative to that array's maximum.

    If `problem` has biases, one random bias replaces them, and its gradient is compared too.
    """
    rng = np.random.default_rng(1)
    arrays = [problem.q, problem.k, problem.v]
    if problem.biases:
        shape = (*problem.q.shape[:3], problem.k.shape[2])
        arrays.append(jnp.asarray(rng.normal(scale=1 / problem.scale, size=shape), problem.v.dtype))
    d_output = jnp.asarray(rng.normal(size=problem.q.shape), problem.v.dtype)
    visibility = problem.visibility

    @jax.jit(static_argnums=0, compiler_options={"xla_gpu_autotune_level": 0})
    def compute_results(
        kernel: kernels.Kernel, places: tuple, d_output: Array, *arrays: Array
    ) -> list:
        def attend(q: Array, k: Array, v: Array, *bias: Array) -> Array:
            mask = replace(visibility, queries=places[0], keys=places[1]).simplify_positions()
            biases = (lambda *_: bias[0],) if bias else ()
            return kernel(replace(problem, q=q, k=k, v=v, visibility=mask, biases=biases))

        output, compute_gradients = jax.vjp(attend, *arrays)
        return [output, *compute_gradients(d_output)]

    places = (visibility.queries, visibility.keys)  # arguments, or the compiler would fold the mask
    actual = compute_results(kernel, places, d_output, *arrays)
    exact_inputs = (x.astype(jnp.float32) for x in (d_output, *arrays))
    with jax.default_matmul_precision("highest"):
        expected = compute_results(kernels.dense, places, *exact_inputs)
    errors = []
    for actual_array, expected_array in zip(actual, jax.device_get(expected), strict=True):
        difference = np.abs(np.asarray(actual_array, np.float32) - expected_array).max()
        # The floor is for gradients that are exactly zero, as with a window of one token.
        errors.append(difference / max(np.abs(expected_array).max(), 1.0))
    return float(np.max(errors))
