"""FlashAttention-2 (Dao, 2023) for Hopper GPUs, in Pallas Mosaic GPU.

It computes what cuDNN through JAX cannot: any mask with its invisible blocks skipped, and dropout
that is a function of the step. Each program owns one tile of queries or of keys, and streams the
visible blocks of the other side past it. No sum is atomic, so the results are deterministic.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jaxtyping import Array

from pretrax.models.block_mask import classify_blocks, compute_block_ranges
from pretrax.models.flash_program import (
    MATRIX_LAYOUT,
    SWIZZLE,
    TILE_SIZE,
    FlashInputs,
    FlashOptions,
    HeadArray,
    Program,
    Ref,
    accumulate_products,
    broadcast_vector,
    create_zeros,
    load_vector,
    multiply_transposed,
)

LOG2_E = math.log2(math.e)
MIN_SCORE = -1e30


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def flash_attention(inputs: FlashInputs, options: FlashOptions) -> HeadArray:
    """Return softmax(`options.scale` (q k + bias)) v. A query that sees no key gets zeros."""
    return _compute_forward(inputs, options)[0]


@jax.jit(static_argnums=1)  # so that the layers share one lowering of the kernel
def _run_forward_kernel(inputs: FlashInputs, options: FlashOptions) -> tuple[HeadArray, Array]:
    ranges = compute_block_ranges(*classify_blocks(inputs.bounds, TILE_SIZE))
    outputs = (inputs.q, _describe_statistics(inputs.q))
    kernel = _build_kernel(_forward_kernel, options, outputs, input_tile_count=1)
    with _label_flops(inputs, options, matmul_count=2):
        return kernel(inputs, ranges)


def _compute_forward(inputs: FlashInputs, options: FlashOptions) -> tuple[HeadArray, tuple]:
    output, log_sums = _run_forward_kernel(inputs, options)
    return output, (inputs, output, log_sums)


@jax.jit(static_argnums=0)
def _compute_backward(options: FlashOptions, residuals: tuple, d_output: HeadArray) -> tuple:
    inputs, output, log_sums = residuals
    any_visible, all_visible = classify_blocks(inputs.bounds, TILE_SIZE)

    d_bias = bias_tile = None
    if inputs.bias is not None:
        d_bias = jax.ShapeDtypeStruct((len(inputs.q), *inputs.bias.shape[1:]), inputs.bias.dtype)
        bias_tile = plgpu.SMEM((TILE_SIZE, TILE_SIZE), inputs.bias.dtype, transforms=SWIZZLE)
    ranges = compute_block_ranges(any_visible, all_visible)
    outputs = (inputs.q, _describe_statistics(inputs.q), d_bias)
    kernel = _build_kernel(_query_gradient_kernel, options, outputs, 3, scratch=(bias_tile,))
    with _label_flops(inputs, options, matmul_count=3):
        d_q, deltas, d_bias = kernel(inputs, ranges, d_output, log_sums, output)
    if d_bias is not None and len(inputs.bias) == 1:
        d_bias = d_bias.sum(0, keepdims=True)

    ranges = compute_block_ranges(any_visible.mT, all_visible.mT)
    kernel = _build_kernel(_key_gradient_kernel, options, (inputs.k, inputs.v), input_tile_count=2)
    with _label_flops(inputs, options, matmul_count=4):
        d_k, d_v = kernel(inputs, ranges, d_output, log_sums, deltas)
    return (FlashInputs(d_q, d_k, d_v, d_bias, None, None, None),)  # type: ignore[arg-type]


flash_attention.defvjp(_compute_forward, _compute_backward)


def _describe_statistics(q: HeadArray) -> jax.ShapeDtypeStruct:
    row_count, length, head_count, _ = q.shape
    return jax.ShapeDtypeStruct((row_count, head_count, length), jnp.float32)


def _label_flops(inputs: FlashInputs, options: FlashOptions, matmul_count: int) -> Any:
    """Return a name scope from which `pretrax plan --compile` reads a kernel's FLOPs."""
    flop_count = 2 * matmul_count * inputs.q.size * inputs.k.shape[1] * options.visible_fraction
    return jax.named_scope(f"flops={round(flop_count)}")


def _build_kernel(
    body: Callable[..., None],
    options: FlashOptions,
    outputs: tuple[Any, ...],
    input_tile_count: int,
    scratch: tuple[Any, ...] = (),
) -> Callable[..., Any]:
    """Return a kernel that runs `body` once for each tile of `outputs[0]`.

    After its inputs and outputs, `body` gets `input_tile_count` tiles of shared memory, then
    `scratch`, then a barrier that completes when those tiles have been loaded.
    """
    row_count, length, head_count, head_dim = outputs[0].shape
    tile = plgpu.SMEM((TILE_SIZE, head_dim), outputs[0].dtype, transforms=SWIZZLE)
    barrier = plgpu.Barrier(num_arrivals=input_tile_count)
    return plgpu.kernel(
        partial(body, options),
        out_type=jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), outputs),
        scratch_types=[*[tile] * input_tile_count, *scratch, barrier],
        grid=(row_count, head_count, length // TILE_SIZE),
        grid_names=("row", "head", "tile"),
        kernel_name=body.__name__.strip("_"),
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )


def _forward_kernel(
    options: FlashOptions,
    inputs: FlashInputs,
    ranges: Ref,
    output: Ref,
    log_sums: Ref,
    q: Ref,
    barrier: Ref,
) -> None:
    """Write the output, and the base-2 logarithm of each softmax denominator."""
    program = Program(options, inputs, ranges, query_axis=0)
    program.load_tiles((inputs.q,), (q,), barrier)
    offsets = program.load_dropout_offsets()
    head_dim = q.shape[1]
    scale = options.scale * LOG2_E

    def step(block: Array, matrices: list, _: list, bias: Ref, bounds: Ref, carry: tuple) -> tuple:
        k, v = matrices
        total, maximum, denominator = carry
        pl.when(block == program.start)(lambda: plgpu.barrier_wait(barrier))
        (products,) = multiply_transposed((q, k))
        scores = program.finish_scores(products, block, bias, bounds)
        new_maximum = jnp.maximum(maximum, scores.max(axis=1) * scale)
        correction = jnp.exp2(maximum - new_maximum)
        weights = jnp.exp2(scores * scale - broadcast_vector(new_maximum, 0))
        denominator = denominator * correction + weights.sum(axis=1)
        (weights,) = program.apply_dropout(offsets, block, weights)
        (total,) = accumulate_products(
            (total * broadcast_vector(correction, 0, head_dim), weights, v)
        )
        return total, new_maximum, denominator

    zeros = plgpu.layout_cast(jnp.zeros(TILE_SIZE, jnp.float32), MATRIX_LAYOUT.reduce(1))
    carry = (create_zeros(head_dim), zeros + MIN_SCORE, zeros)
    total, maximum, denominator = program.stream_blocks(step, carry, [inputs.k, inputs.v], [])
    denominator = jnp.maximum(denominator, 0.5)  # it is about 1 or more, unless no key is visible
    normalizer = 1 / (denominator * (1 - options.dropout_rate))
    program.store_tile(total * broadcast_vector(normalizer, 0, head_dim), q, output)
    log_sums[program.row, program.head, program.tokens] = maximum + jnp.log(denominator) * LOG2_E
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _query_gradient_kernel(
    options: FlashOptions,
    inputs: FlashInputs,
    ranges: Ref,
    d_outputs: Ref,
    log_sums: Ref,
    outputs: Ref,
    d_q: Ref,
    deltas: Ref,
    d_bias: Ref,
    q: Ref,
    d_output: Ref,
    output: Ref,
    bias_tile: Ref,
    barrier: Ref,
) -> None:
    """Write the gradients of the queries and the bias, and each query's `output . d_output`."""
    program = Program(options, inputs, ranges, query_axis=0)
    program.load_tiles((inputs.q, d_outputs, outputs), (q, d_output, output), barrier)
    offsets = program.load_dropout_offsets()
    log_sum = load_vector(log_sums.at[program.row, program.head, program.tokens], axis=0)
    keep_rate = 1 - options.dropout_rate
    plgpu.barrier_wait(barrier)
    factors = [plgpu.load(x, layout=MATRIX_LAYOUT).astype(jnp.float32) for x in (output, d_output)]
    delta = (factors[0] * factors[1]).sum(axis=1) * keep_rate
    deltas[program.row, program.head, program.tokens] = delta
    gradient_scale = options.scale / keep_rate

    def store_bias_gradient(block: Array, values: Array) -> None:
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        bias_tile[...] = values.astype(bias_tile.dtype)
        plgpu.commit_smem()
        keys = pl.ds(block * TILE_SIZE, TILE_SIZE)
        plgpu.copy_smem_to_gmem(
            bias_tile, d_bias.at[program.row, program.head, program.tokens, keys]
        )

    def step(block: Array, matrices: list, _: list, bias: Ref, bounds: Ref, total: Array) -> Array:
        k, v = matrices
        products, d_weights = multiply_transposed((q, k), (d_output, v))
        scores = program.finish_scores(products, block, bias, bounds)
        weights = jnp.exp2(scores * (options.scale * LOG2_E) - broadcast_vector(log_sum, 0))
        (d_weights,) = program.apply_dropout(offsets, block, d_weights)
        d_scores = weights * (d_weights - broadcast_vector(delta, 0))
        if bias is not None:
            store_bias_gradient(block, d_scores * gradient_scale)
        return accumulate_products((total, d_scores, k))[0]

    total = program.stream_blocks(step, create_zeros(q.shape[1]), [inputs.k, inputs.v], [])
    program.store_tile(total * gradient_scale, q, d_q)
    if d_bias is not None:
        for start, stop in ((0, program.start), (program.stop, d_bias.shape[3] // TILE_SIZE)):
            pl.loop(start, stop)(lambda block: store_bias_gradient(block, create_zeros(TILE_SIZE)))
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _key_gradient_kernel(
    options: FlashOptions,
    inputs: FlashInputs,
    ranges: Ref,
    d_outputs: Ref,
    log_sums: Ref,
    deltas: Ref,
    d_k: Ref,
    d_v: Ref,
    k: Ref,
    v: Ref,
    barrier: Ref,
) -> None:
    """Write the gradients of the keys and the values."""
    program = Program(options, inputs, ranges, query_axis=1)
    program.load_tiles((inputs.k, inputs.v), (k, v), barrier)
    vectors = [log_sums, deltas]
    if inputs.dropout_offsets is not None:
        vectors.append(inputs.dropout_offsets)

    def step(
        block: Array, matrices: list, vectors: list, bias: Ref, bounds: Ref, carry: tuple
    ) -> tuple:
        q, d_output = matrices
        key_total, value_total = carry
        products, d_weights = multiply_transposed((k, q), (v, d_output))
        log_sum, delta, *offsets = (load_vector(vector, axis=1) for vector in vectors)
        scores = program.finish_scores(products, block, bias, bounds)
        weights = jnp.exp2(scores * (options.scale * LOG2_E) - broadcast_vector(log_sum, 1))
        kept_weights, d_weights = program.apply_dropout(
            offsets[0] if offsets else None, program.tile, weights, d_weights
        )
        d_scores = weights * (d_weights - broadcast_vector(delta, 1))
        return accumulate_products((key_total, d_scores, q), (value_total, kept_weights, d_output))

    plgpu.barrier_wait(barrier)
    carry = (create_zeros(k.shape[1]), create_zeros(k.shape[1]))
    key_total, value_total = program.stream_blocks(step, carry, [inputs.q, d_outputs], vectors)
    keep_rate = 1 - options.dropout_rate
    program.store_tile(key_total * (options.scale / keep_rate), k, d_k)
    program.store_tile(value_total * (1 / keep_rate), v, d_v)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
