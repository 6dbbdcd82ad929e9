"""Runs XLA's GPU compiler for a GPU that this machine does not have."""

import importlib.metadata
import os
from collections.abc import Callable
from typing import Any

import jax
import loky
from jax.experimental import topologies

from pretrax.errors import PretraxError
from pretrax.models.devices import Device

REQUIRED_PACKAGES = ("jax-cuda13-plugin", "jax-cuda13-pjrt", "nvidia-cuda-nvcc")
TARGETS = {
    # The driver's name for each device, and its memory in bytes. Both have the same chip.
    "h100": ("NVIDIA H100 80GB HBM3", 84_942_979_072),
    "h200": ("NVIDIA H200", 150_109_880_320),
}
HOPPER_PROPERTIES = {
    "cuda_compute_capability": "{major: 9, feature_extension: ACCELERATED_FEATURES}",
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "thread_dim_limit_x": 1024,
    "thread_dim_limit_y": 1024,
    "thread_dim_limit_z": 64,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "compile_time_toolkit_version": '"13.0.0"',
    "driver_version": '"13.0.0"',
    "runtime_version": '"13.0.0"',
}
"""Fields of XLA's GpuDeviceInfoProto, in protobuf's text format."""
CUDNN_MAJOR = 9
CUDNN_MINOR = 19
XLA_FLAGS = (
    # Autotuning, and the choice between Triton and cuBLAS, need a device to time kernels on.
    "--xla_gpu_autotune_level=0",
    "--xla_gpu_enable_triton_gemm=false",
    # Accept the cuDNN calls that `create_devices` renames.
    "--xla_gpu_mock_custom_calls=true",
)


def run_in_compiler_process[Result](
    device: Device, function: Callable[..., Result], *arguments: Any
) -> Result:
    """Return `function(*arguments)` from a new process, in which it may call `create_devices`.

    That process holds no accelerator, and its XLA flags and patches to JAX end with it.
    """
    _check_support(device)
    # JAX gives this directory to XLA, but Mosaic searches PATH and CUDA_HOME.
    toolkit = importlib.metadata.distribution("nvidia-cuda-nvcc").locate_file("nvidia/cu13")
    environment = {
        "JAX_PLATFORMS": "cpu",
        "JAX_ENABLE_COMPILATION_CACHE": "false",  # only a device could load an entry
        "XLA_FLAGS": " ".join([os.environ.get("XLA_FLAGS", ""), *XLA_FLAGS]),
        "CUDA_HOME": str(toolkit),
        "PATH": os.pathsep.join([f"{toolkit}/bin", *os.get_exec_path()]),
    }
    with loky.ProcessPoolExecutor(1, env=environment) as executor:
        return executor.submit(function, *arguments).result()


def _check_support(device: Device) -> None:
    if device.name not in TARGETS:
        options = " or ".join(f"--device {name}" for name in TARGETS)
        raise PretraxError(
            f"--compile has no compiler target for the device {device.name}. "
            f"Give {options}, or leave out --compile for an estimate of the memory."
        )
    for package in REQUIRED_PACKAGES:
        try:
            importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            raise PretraxError(
                f"--compile needs the package {package}, which is not installed. "
                "Install the extra, on Linux: pip install 'pretrax[compile]'."
            ) from None


def create_devices(device: Device, device_count: int) -> list[jax.Device]:
    """Create compile-only devices. Call this only under `run_in_compiler_process`."""
    _patch_jax()
    description, memory_bytes = TARGETS[device.name]
    properties = HOPPER_PROPERTIES | {"device_memory_size": memory_bytes}
    fields = ", ".join(f"{name}: {value}" for name, value in properties.items())
    target_config = (
        f'platform_name: "CUDA", device_description_str: "{description}", '
        f"dnn_version_info: {{major: {CUDNN_MAJOR}, minor: {CUDNN_MINOR}}}, "
        f"gpu_device_info: {{{fields}}}"
    )
    topology = topologies.get_topology_desc(
        device.name, "cuda", target_config=target_config, topology=f"1x1x{device_count}"
    )
    return topology.devices


def _patch_jax() -> None:
    """Answer JAX's queries about the local device as a Hopper GPU would."""
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    replacements = {
        "check_cudnn_version": lambda: 10_000 * CUDNN_MAJOR + 100 * CUDNN_MINOR,
        "check_compute_capability": lambda minimum: float(minimum) <= 9.0,
        "is_cuda_compute_capability_equal": lambda capability: float(capability) == 9.0,
    }
    vars(cudnn).update(replacements)
    # XLA needs a driver to compile a call that it recognizes as cuDNN's.
    for key, target in cudnn._custom_name_maps.items():
        cudnn._custom_name_maps[key] = target.replace("__cudnn$", "uncompiled_")
