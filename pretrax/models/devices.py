"""What is known of a kind of device: the one here, or one that a run is planned for."""

import functools
import os
import re
import sys
import types
from typing import NamedTuple

import jax
from jax._src.hardware_utils import has_visible_nvidia_gpu

from pretrax.errors import PretraxError, suggest

GPU_SHARE = 0.75
"""Of a GPU's memory, JAX takes this much by default."""


def _disable_unusable_cuda_plugin() -> None:
    """Keep JAX from starting its CUDA plugin by default on a machine without an NVIDIA GPU.

    The extra `compile` installs it there. Its check of the CUDA libraries then prints a traceback
    or, if PyTorch has installed them, crashes in CUPTI for want of a driver.
    """
    if jax.config.jax_platforms or has_visible_nvidia_gpu():
        return
    plugin = types.ModuleType("jax_plugins.xla_cuda13")
    vars(plugin)["initialize"] = lambda: None
    sys.modules.setdefault(plugin.__name__, plugin)


_disable_unusable_cuda_plugin()


class Device(NamedTuple):
    name: str
    platform: str
    memory: float
    """The bytes that JAX may use."""
    peak: float | None = None
    """Dense bfloat16 FLOPs a second, from the maker's data sheet."""
    kernel: str = "xla"

    @property
    def precision(self) -> str:
        return "float32" if self.platform == "cpu" else "bfloat16"

    @property
    def most_logits(self) -> int:
        return 2**24 if self.platform == "cpu" else 2**28

    def choose_logit_limit(self, logits_per_sequence: int) -> int:
        """Return `model.logits_at_once` for training, where logits in chunks are computed twice.

        An accelerator takes smaller microbatches instead, unless one sequence has too many logits.
        """
        if self.platform != "cpu" and logits_per_sequence <= self.memory / 32:
            return 2**62
        return self.most_logits

    def supports_kernel(self, name: str) -> bool:
        """Return whether `model.attention` may be `name` on this device."""
        if name == "cudnn" and self.kernel == "mosaic":
            return True
        return name in ("auto", "xla", "dense", self.kernel)

    @staticmethod
    def named(name: str) -> Device:
        known = {device.name: device for device in KNOWN.values()}
        if name.lower() not in known:
            raise PretraxError(f"{name} is not a known device. {suggest(name, known)}")
        return known[name.lower()]

    @staticmethod
    @functools.cache
    def here() -> Device:
        device = jax.local_devices()[0]
        host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / jax.local_device_count()
        memory = (device.memory_stats() or {}).get("bytes_limit", host)
        peaks = (known.peak for kind, known in KNOWN.items() if re.search(kind, device.device_kind))
        peak = next(peaks, None)
        return Device(device.device_kind, device.platform, memory, peak, _choose_kernel(device))


def _choose_kernel(device: jax.Device) -> str:
    if device.platform == "tpu":
        return "splash"
    if "NVIDIA" not in device.device_kind or float(device.compute_capability) < 8:
        return "xla"
    # The Mosaic kernel uses the matrix instructions of Hopper, which no other generation has.
    return "mosaic" if float(device.compute_capability) == 9 else "cudnn"


def _gpu(name: str, gibibytes: int, teraflops: float, kernel: str = "cudnn") -> Device:
    return Device(name, "gpu", GPU_SHARE * gibibytes * 2**30, teraflops * 1e12, kernel)


def _tpu(name: str, gibibytes: int, teraflops: float) -> Device:
    return Device(name, "tpu", gibibytes * 2**30, teraflops * 1e12, "splash")


KNOWN = {
    # by a pattern for JAX's device_kind
    "L4$": _gpu("l4", 22, 121),
    "A100.*40GB": _gpu("a100-40gb", 40, 312),
    "A100.*80GB": _gpu("a100", 80, 312),
    "H100 PCIe": _gpu("h100-pcie", 80, 756, "mosaic"),
    "H100 80GB HBM3": _gpu("h100", 80, 989, "mosaic"),
    " H200$": _gpu("h200", 140, 989, "mosaic"),
    " B200": _gpu("b200", 179, 2250),
    "TPU v4$": _tpu("tpu-v4", 32, 275),
    "TPU v5( lite|e)": _tpu("tpu-v5e", 16, 197),
    "TPU v5p?$": _tpu("tpu-v5p", 95, 459),
    "TPU v6( lite|e)": _tpu("tpu-v6e", 32, 918),
}
