"""The named mesh, and where each weight lies on it. One device is the 1 x 1 x 1 case."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, PartitionSpec

from pretrax.errors import PretraxError
from pretrax.models.sharding import devices_along, partition
from pretrax.training.blueprint import WeightSpec
from pretrax.training.settings import MeshSettings

# Muon fails on sharded weights under Explicit axes, which are the default.
AXIS_TYPES = (AxisType.Auto,) * 3


class MeshShape(NamedTuple):
    data: int = 1
    fsdp: int = 1
    tensor: int = 1

    @classmethod
    def of(cls, settings: MeshSettings, devices: int | None = None) -> Self:
        """With as little FSDP as the settings allow, on so many `devices` or on all."""
        fsdp, tensor = settings.fsdp or 1, settings.tensor
        return cls(
            settings.data or max(1, (devices or jax.device_count()) // (fsdp * tensor)),
            fsdp,
            tensor,
        )

    def __str__(self) -> str:
        return f"{self.data} data x {self.fsdp} fsdp x {self.tensor} tensor"

    @property
    def size(self) -> int:
        return math.prod(self)

    def with_more_fsdp(self) -> list[Self]:
        """This shape, then those in which more and more of its data axis shards the weights too."""
        factors = (factor for factor in range(1, self.data + 1) if self.data % factor == 0)
        return [self._replace(data=self.data // f, fsdp=self.fsdp * f) for f in factors]

    def rows_per_device(self, batch_size: int) -> int:
        shards = self.data * self.fsdp
        if batch_size % shards:
            raise PretraxError(
                f"train.batch_size={batch_size} does not split evenly over {shards} devices "
                f"(mesh.data x mesh.fsdp). Make it a multiple of {shards}, or change the mesh."
            )
        return batch_size // shards

    def partition(self, spec: WeightSpec) -> PartitionSpec:
        return partition(spec.axes, spec.shape, self._asdict())

    def shards(self, spec: WeightSpec) -> int:
        split = zip(spec.axes, self.partition(spec), strict=True)
        return math.prod(devices_along(axis, self._asdict()) for axis, names in split if names)

    def abstract(self) -> AbstractMesh:
        """Enough to trace and lower a step, without the devices."""
        return AbstractMesh(tuple(self), self._fields, AXIS_TYPES)

    def build(self, devices: Sequence[jax.Device] | None = None) -> Mesh:
        """Return the mesh over the first `self.size` of `devices` (default: `jax.devices()`)."""
        if devices is None:
            devices = jax.devices()
        is_multiprocess = len({device.process_index for device in devices}) > 1
        if self.size > len(devices) or (is_multiprocess and self.size < len(devices)):
            raise PretraxError(
                f"The mesh ({self}) needs {self.size} devices, but JAX sees {len(devices)}. "
                "Change mesh.data, mesh.fsdp or mesh.tensor."
            )
        return Mesh(self.arrange_devices(devices), self._fields, AXIS_TYPES)

    def arrange_devices(self, devices: Sequence[jax.Device]) -> np.ndarray:
        """Return the first `self.size` of `devices` as an array of this shape."""
        slice_count = len({getattr(device, "slice_index", 0) for device in devices})
        if slice_count > 1 or self.size < len(devices):
            # Several slices or GPU hosts, or a subset of one host, do not form one torus.
            # In index order, the devices along the tensor axis share a host.
            return np.reshape(np.array(devices[: self.size]), self)
        # A mesh axis of a TPU pod is often smaller than every axis of its physical torus.
        return mesh_utils.create_device_mesh(self, devices, allow_split_physical_axes=True)
