"""The one table from the axes of weights and activations to those of the mesh."""

import math
from collections.abc import Mapping, Sequence

import jax
from jax.sharding import PartitionSpec
from jaxtyping import Array

Axes = tuple[str | None, ...]

MESH_AXES_OF = {
    "rows": ("data", "fsdp"),
    "width": ("fsdp",),
    "heads": ("tensor",),
    "hidden": ("tensor",),
    "experts": ("tensor",),
    "vocabulary": ("tensor",),
}


def devices_along(axis: str | None, mesh: Mapping[str, int] | None = None) -> int:
    """By default, in the mesh that is being traced for. Without a mesh, it is 1."""
    mesh = jax.sharding.get_abstract_mesh().shape if mesh is None else mesh
    return math.prod(mesh.get(name, 1) for name in MESH_AXES_OF.get(axis or "", ()))


def partition(
    axes: Axes, shape: Sequence[int], mesh: Mapping[str, int] | None = None
) -> PartitionSpec:
    """An axis that its devices do not divide stays whole."""
    return PartitionSpec(
        *(
            MESH_AXES_OF[axis]
            if axis and (n := devices_along(axis, mesh)) > 1 and size % n == 0
            else None
            for axis, size in zip(axes, shape, strict=True)
        )
    )


def is_sharded() -> bool:
    return devices_along("rows") * devices_along("heads") > 1


def placed(x: Array, *axes: str | None) -> Array:
    """Tells the compiler where `x` lies. Axes past those given are whole."""
    if not is_sharded():
        return x
    axes += (None,) * (x.ndim - len(axes))
    return jax.lax.with_sharding_constraint(x, partition(axes, x.shape))


def shard_rows[Tree](arrays: Tree) -> Tree:
    """Split the first axis of each of `arrays` over the mesh's data and fsdp axes."""
    return jax.tree.map(lambda array: placed(array, "rows"), arrays)


def gathered(weight: Array, axes: Axes) -> Array:
    """FSDP moves a weight to the rows that use it. Untold, the compiler may move the rows."""
    return placed(weight, *(None if axis == "width" else axis for axis in axes))
