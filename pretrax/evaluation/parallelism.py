"""Inference on several devices: the choice of a mesh, and the split of batches over it."""

import contextlib
import math
from typing import NamedTuple

import jax
from jax.sharding import Mesh
from jaxtyping import Array

from pretrax.data.examples import bucket
from pretrax.errors import PretraxError
from pretrax.models.devices import Device
from pretrax.models.sharding import devices_along
from pretrax.training.blueprint import Blueprint, Weights
from pretrax.training.mesh import MeshShape

WEIGHT_MEMORY_FRACTION = 1 / 3
"""The rest is for activations, KV caches and the per-layer copy of the weights in decoding."""


def build_inference_mesh(blueprint: Blueprint, device_count: int | None = None) -> Mesh:
    """Return a mesh over the first `device_count` local devices, or over all of them."""
    devices = jax.local_devices()
    if device_count is None:
        device_count = len(devices)
    if type(device_count) is not int or not 1 <= device_count <= len(devices):
        raise PretraxError(
            f"devices={device_count!r} is not an integer from 1 to {len(devices)}, the number of "
            "local devices. Omit it to use all of them."
        )
    shape = choose_mesh_shape(blueprint, device_count, Device.here().memory)
    return shape.build(devices)


def choose_mesh_shape(blueprint: Blueprint, device_count: int, device_bytes: float) -> MeshShape:
    """Return the least sharded shape whose weights fit WEIGHT_MEMORY_FRACTION of `device_bytes`.

    If no shape does, return the one with the fewest bytes per device. Tensor parallelism is
    preferred, because FSDP all-gathers every weight for each decoded token.
    """
    candidates = [
        MeshShape(device_count // (fsdp * tensor), fsdp, tensor)
        for fsdp in range(1, device_count + 1)
        for tensor in range(1, device_count // fsdp + 1)
        if device_count % (fsdp * tensor) == 0
    ]
    for shape in candidates:
        if count_weight_bytes(blueprint, shape) <= WEIGHT_MEMORY_FRACTION * device_bytes:
            return shape
    return min(candidates, key=lambda shape: count_weight_bytes(blueprint, shape))


def count_weight_bytes(blueprint: Blueprint, shape: MeshShape) -> int:
    """Return the bytes of float32 weights that each device of a mesh of `shape` holds."""
    return sum(4 * math.prod(spec.shape) // shape.shards(spec) for spec in blueprint.specs.values())


class BatchLayout(NamedTuple):
    """The devices that compute a batch. `mesh` is None for a single device."""

    weights: Weights
    mesh: Mesh | None
    row_count: int
    """The rows of a batch, padding included."""

    def use_mesh(self) -> contextlib.AbstractContextManager:
        """Return the context in which to call a jitted function on `self.weights`."""
        if self.mesh is None:
            return contextlib.nullcontext()
        return jax.set_mesh(self.mesh)


def choose_batch_layout(weights: Weights, row_count: int, max_rows_per_device: int) -> BatchLayout:
    """Return the layout of a batch for `row_count` pending rows, on the devices of `weights`.

    Rows that fit one device's batch run on the first device if it holds all the weights.
    The rows per device are rounded up to a power of two, which limits recompilation.
    """
    mesh = get_mesh(weights)
    shard_count = 1
    if mesh is not None:
        needs_one_device = row_count <= max_rows_per_device or mesh.size == 1
        if needs_one_device and all(x.is_fully_replicated for x in jax.tree.leaves(weights)):
            weights = jax.tree.map(_get_first_replica, weights)
            mesh = None
        else:
            shard_count = devices_along("rows", mesh.shape)
    rows_per_device = min(bucket(math.ceil(row_count / shard_count)), max_rows_per_device)
    return BatchLayout(weights, mesh, shard_count * rows_per_device)


def count_cacheable_rows(blueprint: Blueprint, weights: Weights, capacity: int) -> int:
    """Return how many rows of KV cache with `capacity` tokens fit a device, as a power of two.

    The cache may take half of the memory that two copies of `weights` leave. The minimum is 1.
    """
    model = blueprint.objective.model
    shape = MeshShape()
    if (mesh := get_mesh(weights)) is not None:
        shape = MeshShape(**mesh.shape)
    row_bytes = 2 * 4 * model.layers * capacity * model.value_width
    if (model.key_value_heads or model.heads) % shape.tensor == 0:
        row_bytes //= shape.tensor
    free_bytes = Device.here().memory - 2 * count_weight_bytes(blueprint, shape)
    return 2 ** int(math.log2(max(1, free_bytes / 2 / row_bytes)))


def get_mesh(weights: Weights) -> Mesh | None:
    """Return the mesh that holds `weights`, or None if they have a single-device sharding."""
    return getattr(jax.tree.leaves(weights)[0].sharding, "mesh", None)


def _get_first_replica(array: Array) -> Array:
    """Return the buffer of a replicated `array` on the device with the lowest id, uncopied."""
    return min(array.addressable_shards, key=lambda shard: shard.device.id).data
