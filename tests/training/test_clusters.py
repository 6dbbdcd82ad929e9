"""TPU pods and multi-host GPU runs, on mock devices."""

import itertools
import math
from dataclasses import dataclass

import jax
import pytest

from pretrax import PretraxError, get_config
from pretrax.api import checked
from pretrax.training import hosts, runtime, step
from pretrax.training.compiler_options import select_compiler_options
from pretrax.training.mesh import MeshShape
from pretrax.training.planning import plan_without_text


@dataclass(frozen=True)
class MockTpu:
    id: int
    device_kind: str
    coords: tuple[int, int, int]
    core_on_chip: int = 0
    platform: str = "tpu"


def create_tpus(device_kind, topology):
    coordinates = itertools.product(*map(range, topology))
    return [MockTpu(index, device_kind, coords) for index, coords in enumerate(coordinates)]


@pytest.mark.parametrize(
    ("device_kind", "topology"),
    [
        ("TPU v4", (2, 2, 4)),
        ("TPU v5p", (4, 4, 4)),
        ("TPU v5 lite", (4, 8, 1)),
        ("TPU v6 lite", (4, 4, 1)),
        ("TPU v6 lite", (16, 16, 1)),
    ],
)
def test_every_mesh_of_a_tpu_pod_uses_each_device_once(device_kind, topology):
    devices = create_tpus(device_kind, topology)
    for tensor in (1, 2, 8):
        for shape in MeshShape(math.prod(topology) // tensor, 1, tensor).with_more_fsdp():
            arranged = shape.arrange_devices(devices)
            assert arranged.shape == shape
            assert sorted(device.id for device in arranged.flat) == list(range(len(devices)))


def test_a_mesh_may_use_a_subset_of_a_tpu_host():
    devices = create_tpus("TPU v4", (2, 2, 1))
    assert MeshShape(data=3).arrange_devices(devices).ravel().tolist() == devices[:3]


def test_a_mesh_is_built_from_the_given_devices():
    devices = jax.devices()[4:]
    assert MeshShape(2, 2).build(devices).devices.ravel().tolist() == devices
    with pytest.raises(PretraxError, match="needs 8 devices, but JAX sees 4"):
        MeshShape(8).build(devices)


@pytest.fixture(
    params=[
        RuntimeError("jax.distributed.initialize() must be called before any JAX calls."),
        ValueError("coordinator_address should be defined."),
    ]
)
def unconnected_tpu_host(request, monkeypatch):
    def fail_to_initialize(**options):
        raise request.param

    monkeypatch.delenv("SLURM_STEP_NUM_TASKS", raising=False)
    monkeypatch.setattr(hosts, "has_tpu", lambda: True)
    monkeypatch.setattr(jax.distributed, "initialize", fail_to_initialize)


def test_a_single_tpu_host_needs_no_connection(unconnected_tpu_host):
    hosts.connect(None, None, None)
    assert hosts.is_leader()


def test_an_unconnected_tpu_pod_is_rejected(unconnected_tpu_host, monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 4)
    with pytest.raises(PretraxError, match="4 hosts, which are not connected"):
        hosts.connect(None, None, None)


@pytest.mark.parametrize(
    ("platform", "is_multiprocess", "expected"),
    [("gpu", True, False), ("gpu", False, True), ("tpu", True, True)],
)
def test_only_multiprocess_gpu_runs_disable_the_compilation_cache(
    monkeypatch, platform, is_multiprocess, expected
):
    monkeypatch.setattr(hosts, "are_several", lambda: is_multiprocess)
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    try:
        runtime.tune_runtime()
        assert jax.config.jax_enable_compilation_cache == expected
    finally:
        jax.config.update("jax_enable_compilation_cache", True)


@pytest.mark.parametrize("deterministic", [False, True])
def test_train_deterministic_reaches_the_training_and_validation_steps(
    monkeypatch, corpus, deterministic
):
    plan = plan_without_text(
        checked(get_config("modern", corpus | {"train.deterministic": deterministic}))
    )
    options = []
    jit = jax.jit

    def record_options(function, **arguments):
        if "compiler_options" in arguments:
            options.append(arguments["compiler_options"])
        return jit(function, **arguments)

    monkeypatch.setattr(jax, "jit", record_options)
    monkeypatch.setattr(
        step, "select_compiler_options", lambda _, value: select_compiler_options("gpu", value)
    )
    plan.with_microbatches(1).stepper()
    flags = [each.get("xla_gpu_exclude_nondeterministic_ops", False) for each in options]
    assert flags == [deterministic, deterministic]
