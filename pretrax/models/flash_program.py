"""The parts that the forward and backward kernels of flash_attention.py share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, UInt32

from pretrax.models.block_mask import MaskBounds
from pretrax.models.context import is_kept

TILE_SIZE = 64
"""Lengths and the head dimension are multiples of this."""
STAGE_COUNT = 2
MATRIX_LAYOUT = plgpu.Layout.WGMMA
SWIZZLE = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))  # type: ignore[abstract]

type Ref = Any
type HeadArray = Float[Array, "rows n heads head_dim"]


class FlashOptions(NamedTuple):
    scale: float
    dropout_rate: float
    visible_fraction: float
    """An upper bound on the fraction of blocks that are computed. It only labels the kernels."""


class FlashInputs(NamedTuple):
    """The arrays of one call. Inside a kernel, the same fields are references to global memory."""

    q: HeadArray
    k: HeadArray
    v: HeadArray
    bias: Float[Array, "#rows heads q k"] | None
    """Added to the scores before they are scaled."""
    bounds: MaskBounds
    dropout_seeds: UInt32[Array, "rows 2"] | None
    dropout_offsets: UInt32[Array, "rows heads q"] | None
    """The dropout counter of a query's first key."""


class Program:
    """One program's tile, and the steps that all three kernels take for each streamed block.

    Scores have the tile's tokens along axis 0. These are the keys if `query_axis` is 1.
    """

    def __init__(
        self, options: FlashOptions, inputs: FlashInputs, ranges: Ref, query_axis: int
    ) -> None:
        self.options = options
        self.inputs = inputs
        self.query_axis = query_axis
        self.row = lax.axis_index("row")
        self.head = lax.axis_index("head")
        self.tile = lax.axis_index("tile")
        self.tokens = pl.ds(self.tile * TILE_SIZE, TILE_SIZE)
        self.start, self.stop, self.unmasked_start, self.unmasked_stop = (
            ranges[self.row, self.tile, index] for index in range(4)
        )
        self.group_size = inputs.q.shape[2] // inputs.k.shape[2]
        bounds = inputs.bounds[query_axis]
        self.bounds = [
            load_vector(bounds.at[self.row, index, self.tokens], axis=0)
            for index in range(bounds.shape[1])
        ]
        if inputs.dropout_seeds is not None:
            self.seeds = (inputs.dropout_seeds[self.row, 0], inputs.dropout_seeds[self.row, 1])

    def load_tiles(self, sources: tuple[Ref, ...], tiles: tuple[Ref, ...], barrier: Ref) -> None:
        """Start copying this tile of each of `sources` to shared memory."""
        for source, tile in zip(sources, tiles, strict=True):
            plgpu.copy_gmem_to_smem(source.at[self.row, self.tokens, self.head], tile, barrier)

    def store_tile(self, values: Array, tile: Ref, destination: Ref) -> None:
        tile[...] = values.astype(tile.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(tile, destination.at[self.row, self.tokens, self.head])

    def stream_blocks(
        self, step: Callable[..., Any], carry: Any, matrices: list[Ref], vectors: list[Ref]
    ) -> Any:
        """Call `step(block, matrices, vectors, bias, bounds, carry)` for each visible block.

        The arguments are that block of each array, in shared memory. A tile of keys visits the
        blocks of every query head in its group.
        """
        streams_queries = self.query_axis == 1
        head_count = self.group_size if streams_queries else 1

        def get_head(member: Array) -> Array:
            if streams_queries:
                return self.head * self.group_size + member
            return lax.div(self.head, jnp.int32(self.group_size))

        def get_bias_index(member: Array, index: Array) -> tuple:
            row = self.row if self.inputs.bias.shape[0] > 1 else 0  # type: ignore[union-attr]
            if streams_queries:
                return row, get_head(member), self.start + index, self.tile
            return row, self.head, self.tile, self.start + index

        matrix_spec = plgpu.BlockSpec(
            (None, TILE_SIZE, None, self.inputs.q.shape[3]),
            lambda member, index: (self.row, self.start + index, get_head(member), 0),
            transforms=SWIZZLE,
        )
        vector_spec = plgpu.BlockSpec(
            (None, None, TILE_SIZE),
            lambda member, index: (self.row, get_head(member), self.start + index),
        )
        bounds = self.inputs.bounds[1 - self.query_axis]
        bounds_spec = plgpu.BlockSpec(
            (None, bounds.shape[1], TILE_SIZE),
            lambda member, index: (self.row, 0, self.start + index),
        )
        bias_spec = plgpu.BlockSpec(
            (None, None, TILE_SIZE, TILE_SIZE), get_bias_index, transforms=SWIZZLE
        )
        biases = [] if self.inputs.bias is None else [self.inputs.bias]
        specs = [matrix_spec] * len(matrices) + [vector_spec] * len(vectors)
        specs += [bounds_spec] + [bias_spec] * len(biases)

        def run_step(indices: tuple[Array, Array], *arguments: Any) -> Any:
            blocks = iter(arguments)
            block_matrices = [next(blocks) for _ in matrices]
            block_vectors = [next(blocks) for _ in vectors]
            block_bounds = next(blocks)
            block_bias = next(blocks) if biases else None
            block = self.start + indices[1]
            carry = next(blocks)
            carry = step(block, block_matrices, block_vectors, block_bias, block_bounds, carry)
            plgpu.commit_smem()  # orders this step's reads before the copy that reuses their slot
            return carry

        pipeline = plgpu.emit_pipeline(
            run_step,
            grid=(head_count, self.stop - self.start),
            in_specs=specs,
            max_concurrent_steps=STAGE_COUNT,
            init_carry=carry,
        )
        return pipeline(*matrices, *vectors, bounds, *biases)

    def finish_scores(self, products: Array, block: Array, bias: Ref, bounds: Ref) -> Array:
        """Add `bias` to `products`, and set masked pairs to minus infinity."""
        if bias is not None and self.query_axis == 0:
            products += plgpu.load(bias, layout=MATRIX_LAYOUT).astype(jnp.float32)
        elif bias is not None:
            transposed = plgpu.load(bias.transpose((1, 0)), layout=plgpu.Layout.WGMMA_TRANSPOSED)
            products += plgpu.layout_cast(transposed.astype(jnp.float32), MATRIX_LAYOUT)

        def mask_scores() -> Array:
            compare = jnp.greater_equal if self.query_axis == 0 else jnp.less_equal
            scores = products
            for index, own in enumerate(self.bounds):
                other = broadcast_vector(load_vector(bounds.at[index], axis=1), axis=1)
                scores = jnp.where(compare(broadcast_vector(own, axis=0), other), scores, -jnp.inf)
            return scores

        is_unmasked = (block >= self.unmasked_start) & (block < self.unmasked_stop)
        return lax.cond(is_unmasked, lambda: products, mask_scores)

    def apply_dropout(self, offsets: Array | None, key_block: Array, *arrays: Array) -> list[Array]:
        """Zero the dropped pairs of each of `arrays`, without rescaling the others."""
        if offsets is None:
            return list(arrays)
        shape = (TILE_SIZE, TILE_SIZE)
        indices = plgpu.broadcasted_iota(
            jnp.uint32, shape, 1 - self.query_axis, layout=MATRIX_LAYOUT
        )
        first_counters = offsets + (key_block * TILE_SIZE).astype(jnp.uint32)
        counters = broadcast_vector(first_counters, self.query_axis) + indices
        kept = is_kept(*self.seeds, counters, self.options.dropout_rate)
        return [jnp.where(kept, array, 0.0) for array in arrays]

    def load_dropout_offsets(self) -> Array | None:
        """Return those of a tile of queries, or None without dropout."""
        if (offsets := self.inputs.dropout_offsets) is None:
            return None
        return load_vector(offsets.at[self.row, self.head, self.tokens], axis=0)


def load_vector(ref: Ref, axis: int) -> Array:
    """Load a vector that lies along `axis` of the scores."""
    return plgpu.load(ref, layout=MATRIX_LAYOUT.reduce(1 - axis), optimized=False)


def broadcast_vector(vector: Array, axis: int, width: int = TILE_SIZE) -> Array:
    return lax.broadcast_in_dim(vector, (TILE_SIZE, width), [axis])


def create_zeros(width: int) -> Array:
    return plgpu.layout_cast(jnp.zeros((TILE_SIZE, width), jnp.float32), MATRIX_LAYOUT)


def multiply_transposed(*pairs: tuple[Ref, Ref]) -> list[Array]:
    """Return `left @ right.T` for each pair. All products are issued before any is awaited."""

    def multiply(*accumulators: Ref) -> list[Array]:
        for accumulator, (left, right) in zip(accumulators, pairs, strict=True):
            plgpu.wgmma(accumulator, left, right.transpose((1, 0)))
        return [accumulator[...] for accumulator in accumulators]

    return pl.run_scoped(multiply, *[plgpu.ACC((TILE_SIZE, TILE_SIZE), jnp.float32)] * len(pairs))


def accumulate_products(*terms: tuple[Array, Array, Ref]) -> tuple[Array, ...]:
    """Return `total + left @ right` for each term."""
    operands = [(left.astype(right.dtype), right) for _, left, right in terms]

    def accumulate(accumulators: tuple[Ref, ...]) -> None:
        for accumulator, (left, right) in zip(accumulators, operands, strict=True):
            plgpu.wgmma(accumulator, left, right)

    return pl.run_state(accumulate)(tuple(plgpu.ACC.init(total) for total, _, _ in terms))
