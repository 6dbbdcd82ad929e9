import functools
import math
import re

import jax
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo
from support import (
    OBJECTIVES,
    RELATIVES,
    logged,
    losses_of,
    random_batches,
    slow,
    small_config,
    toy_vocabulary,
    train,
)

import pretrax
from pretrax.api import checked
from pretrax.models.devices import Device
from pretrax.training.optimizers import Schedule
from pretrax.training.planning import Plan, plan_without_text
from pretrax.training.step import Stepper

pytestmark = pytest.mark.integration

ROWS, LENGTH, WIDTH, VOCABULARY = 24, 20, 32, 112
# An expert takes 5 of a source's 20 tokens, so that its activations cannot pass for weights.
SWITCH = {
    "preset": "switch",
    "optimizer__name": "muon",
    "model__experts": 4,
    "model__expert_capacity": 1.0,
    "model__hidden_width": 256,
}
QUICK = [("memory_lm", (1, 8, 1)), ("plm", (2, 2, 2)), ("switch", (2, 2, 2))]


@functools.cache
def ten_steps(objective, mesh):
    """With Muon, dropout, microbatches, and logits that are made in parts."""
    sizes = {f"mesh__{axis}": n for axis, n in zip(("data", "fsdp", "tensor"), mesh, strict=True)}
    config = small_config(
        **(SWITCH if objective == "switch" else {"objective__name": objective}),
        model__layers=1,
        model__width=WIDTH,
        model__heads=8,
        model__dropout=0.1,
        model__residual_init="same",
        model__logits_at_once=1500,
        data__length=LENGTH,
        train__batch_size=ROWS,
        train__microbatches=3,
        **sizes,
    )
    stepper = Plan(config, toy_vocabulary(VOCABULARY)).stepper()
    step, batches = stepper.traced().lower().compile(), random_batches(stepper.objective, ROWS)
    state, losses = stepper.initialize(np.uint32(0)), []
    for index in range(10):
        state, result = step(
            state, batches.at(index), np.uint32(0), Schedule.of(config.optimizer, 10, 2, 0.01)
        )
        losses.append(jax.device_get(result.totals).report(stepper.objective)["loss"])
    held = sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(state))
    return losses, held, step.as_text()


@pytest.mark.parametrize(
    ("objective", "mesh"),
    [
        (name, mesh) if (name, mesh) in QUICK else slow(name, mesh)
        for name in (*OBJECTIVES, *RELATIVES, "switch")
        for mesh in ((8, 1, 1), (1, 8, 1), (2, 2, 2))
    ],
    ids=str,
)
def test_every_mesh_gives_the_losses_of_one_device_and_gathers_no_activations(objective, mesh):
    (losses, held, program), (expected, whole, _) = (
        ten_steps(objective, m) for m in (mesh, (1, 1, 1))
    )
    np.testing.assert_allclose(losses, expected, atol=1e-4, rtol=0)
    if mesh == (1, 8, 1):
        assert 7.5 < whole / held <= 8
    # No side of a weight is a multiple of 3 or 5. Any array with rows or tokens has one that is.
    for shape in re.findall(r"f32\[([\d,]+)\]\S* all-gather", program):
        sides = [int(side) for side in shape.split(",")]
        assert len(sides) < 2 or math.prod(sides) < WIDTH * 3 or is_weight(sides), shape


def is_weight(sides):
    *layers, a, b = sides
    return math.prod(layers) <= 4 and all(n & (n - 1) == 0 or VOCABULARY % n == 0 for n in (a, b))


@pytest.mark.parametrize("devices", [1, 2])
def test_a_checkpoint_from_eight_devices_goes_on_with_fewer(tmp_path, corpus, monkeypatch, devices):
    settings = {
        "objective__name": "memory_lm",
        "train__batch_size": 8,
        "train__checkpoint_every": 3,
    }
    train(tmp_path, corpus, mesh__fsdp=8, **settings)
    expected = losses_of(tmp_path)
    (tmp_path / "result.json").unlink()
    (tmp_path / "checkpoints" / "6").rename(tmp_path / "six")
    train(tmp_path, corpus, mesh__data=devices, **settings)
    np.testing.assert_allclose(losses_of(tmp_path), expected, atol=1e-5)


def test_a_sharded_run_evaluates_and_exports(tmp_path, corpus):
    train(tmp_path / "run", corpus, mesh__fsdp=2, mesh__tensor=2, train__profile_steps=1)
    assert pretrax.evaluate(tmp_path / "run", "likelihood")[0]["value"] < 300
    pretrax.export(tmp_path / "run", tmp_path / "out")
    assert (tmp_path / "out" / "model.safetensors").exists()
    assert list((tmp_path / "run").glob("tensorboard/plugins/profile/*/*.xplane.pb"))


def test_utilization_is_logged_where_the_peak_is_known(tmp_path, corpus, monkeypatch):
    known = Device.here()._replace(peak=1e9)
    monkeypatch.setattr(Device, "here", lambda: known)
    result, last = train(tmp_path, corpus, model__precision="bfloat16"), logged(tmp_path)[-1]
    rate = last["tokens_per_second"] * result["flops"] / result["tokens"]
    assert last["utilization"] == pytest.approx(rate / 1e9)


def test_running_out_of_memory_says_what_to_change(tmp_path, corpus, monkeypatch):
    def exhausted(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes.")

    monkeypatch.setattr(Stepper, "_step", exhausted)
    with pytest.raises(pretrax.PretraxError, match=r"Out of memory.*Set train.microbatches=2"):
        train(tmp_path, corpus)


def lowered(name, device, monkeypatch, **overrides):
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91200)
    config = checked(pretrax.get_config(name, overrides))
    stepper = plan_without_text(config, Device.named(device), 8).stepper(
        abstract="mesh.data" in overrides
    )
    platform = "tpu" if device.startswith("tpu") else "cuda"
    return stepper.traced().lower(lowering_platforms=(platform,)).as_text(), stepper.kernels


KERNEL_CALLS = {"cudnn": "__cudnn$fmha", "mosaic": "mosaic_gpu", "splash": "tpu_custom_call"}
EXPECTED_KERNELS = {
    "modern:base": {"h100": "cudnn", "tpu-v5p": "splash"},
    "gpt2:124m": {"a100": "cudnn", "tpu-v5p": "splash"},
    "modernbert:base": {"h100": "mosaic", "tpu-v5p": "splash"},
    "bert:base": {"a100": "cudnn", "tpu-v5p": "splash"},
    "electra:base": {"h100": "mosaic", "tpu-v5p": "dense"},
    "xlnet:base": {"h100": "mosaic", "tpu-v5p": "dense"},
    "transformer_xl:base": {"a100": "cudnn", "tpu-v5p": "dense"},
}


@pytest.mark.parametrize(
    ("name", "device"),
    [(name, device) for name in EXPECTED_KERNELS for device in EXPECTED_KERNELS[name]],
)
def test_base_presets_lower_for_accelerators(monkeypatch, name, device):
    overrides = {
        "train.batch_size": 32,
        "mesh.fsdp": 2,
        "mesh.tensor": 2,
        "model.scan_layers": True,
    }
    overrides |= {"model.dropout_sites": "residual"} if name == "bert:base" else {}
    program, kernels = lowered(name, device, monkeypatch, **overrides)
    expected = EXPECTED_KERNELS[name][device]
    # BERT's last layer has queries at its targets only, which Splash does not take.
    last_layer = {"dense"} if (name, expected) == ("bert:base", "splash") else set()
    assert kernels == {expected} | last_layer
    for kernel, call in KERNEL_CALLS.items():
        assert (call in program) == (kernel == expected)


@pytest.mark.parametrize("device", ["h100", "tpu-v5p"])
def test_gpt3_lowers_for_1024_devices(monkeypatch, device):
    mesh = {"mesh.data": 1, "mesh.fsdp": 128, "mesh.tensor": 8}
    mesh |= {"model.attention": "xla"} if device == "h100" else {}  # cuDNN's call needs devices
    program, _ = lowered("gpt3:175b", device, monkeypatch, **mesh)
    assert "mhlo.num_partitions = 1024" in program
