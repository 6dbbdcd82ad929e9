"""The first device's fused attention kernels, against dense attention in float32."""

import pytest
from attention_cases import create_cases

from pretrax.models import kernels
from pretrax.models.devices import Device
from pretrax.models.kernel_check import create_problem, measure_error
from pretrax.models.settings import ModelSettings

CASES = create_cases(384) | {"unaligned": create_cases(331)["all rules"]}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("attention", kernels.FUSED_KERNELS)
def test_fused_kernel_matches_dense_attention(attention, name):
    problem = create_problem(CASES[name], "bfloat16")
    chosen = kernels.choose(problem, ModelSettings(attention=attention, precision="bfloat16"))
    if not Device.here().supports_kernel(attention):
        pytest.skip(f"This device has no {attention} kernel.")
    if attention != "mosaic" and chosen != attention:
        pytest.skip(f"The {attention} kernel does not take this case.")
    assert measure_error(kernels.FUSED_KERNELS[attention], problem) < 0.015
