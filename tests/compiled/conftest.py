"""These tests run XLA's compiler for an H100. They need the extra `compile`, and no GPU."""

import functools
from typing import NamedTuple

import pytest

import pretrax
from pretrax.api import checked
from pretrax.models.devices import Device
from pretrax.training.compiled_plan import compile_plan
from pretrax.training.planning import Plan, plan_without_text
from pretrax.training.roofline import Kernel, list_kernels


class Compilation(NamedTuple):
    plan: Plan
    kernels: list[Kernel]
    """Those of every part's step."""
    bytes_per_device: int
    hlo_text: str

    @property
    def seconds(self):
        return sum(kernel.seconds for kernel in self.kernels)


@pytest.fixture(scope="session")
def compile_preset():
    """Return a function that compiles a preset with two layers, once for each set of arguments.

    Write `model__layers=4` for the setting `model.layers`.
    """

    @functools.cache
    def compile_once(preset, device_count=1, **settings):
        overrides = {name.replace("__", "."): value for name, value in settings.items()}
        config = checked(pretrax.get_config(preset, {"model.layers": 2} | overrides))
        plan = plan_without_text(config, Device.named("h100"), device_count)
        compiled = compile_plan(plan, validates=False)
        plan = compiled.apply_choices(plan)
        texts = [step.hlo_text for step in compiled.steps.values()]
        kernels = [kernel for text in texts for kernel in list_kernels(text)]
        return Compilation(plan, kernels, compiled.bytes_per_device, "\n".join(texts))

    return compile_once
