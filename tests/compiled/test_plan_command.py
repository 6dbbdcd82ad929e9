import json
import os
import subprocess
import sys

import pytest
from jax._src.cudnn import fused_attention_stablehlo

import pretrax
from pretrax.cli.main import main
from pretrax.training.roofline import list_kernels

SMALL_MODEL = ["--config", "modern", "--config.model.layers=1"]


def run_without_platforms(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    command = [sys.executable, "-m", "pretrax", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True)


def test_the_extra_adds_no_output_to_a_command_that_does_not_compile():
    assert run_without_platforms("plan", *SMALL_MODEL, "--json").stderr == ""


def test_the_report_of_a_mixture_on_a_mesh_weights_the_hlo_of_each_part(tmp_path):
    process = run_without_platforms(
        *("plan", *SMALL_MODEL, "--json", "--compile", "--dump-hlo", tmp_path / "step.txt"),
        *("--device", "h200", "--devices", "4", "--config.mesh.fsdp=2"),
        *("--config.objective.name=mixture", "--config.objective.parts={'mlm': 3, 'clm': 1}"),
    )
    assert process.stderr == ""
    plan = json.loads(process.stdout)
    compiled = plan["compiled"]
    mlm_seconds, clm_seconds = (
        sum(kernel.seconds for kernel in list_kernels((tmp_path / name).read_text()))
        for name in ("step.txt", "step.clm.txt")
    )
    assert mlm_seconds != clm_seconds
    seconds = 0.75 * mlm_seconds + 0.25 * clm_seconds
    assert compiled["estimated_step_seconds"] == pytest.approx(seconds)
    assert compiled["estimated_mfu"] == pytest.approx(plan["flops_per_step"] / seconds / 4 / 989e12)
    assert compiled["estimated_seconds_by_category"]["collective"] > 0
    state = plan["bytes_per_device"]
    assert compiled["bytes_per_device"] > state["weights"] + state["optimizer"]


def test_the_text_labels_its_estimates_and_the_callers_jax_is_unchanged(capsys):
    assert main(["plan", *SMALL_MODEL, "--device", "h100", "--compile"]) == 0
    output = capsys.readouterr().out
    assert "Estimated step" in output
    assert "matmul bf16" in output
    assert fused_attention_stablehlo.get_custom_call_name(False, False, False).startswith("__cudnn")


def test_the_products_of_the_hlo_add_up_to_the_traced_flops(compile_preset):
    compilation = compile_preset("gpt2", model__attention="dense", optimizer__name="adamw")
    flop_count = sum(kernel.flop_count * kernel.launch_count for kernel in compilation.kernels)
    assert flop_count == pytest.approx(compilation.plan.flops_per_step, rel=0.02)


def test_an_objective_without_a_step_is_refused():
    with pytest.raises(pretrax.PretraxError, match="no training step to compile"):
        pretrax.plan(
            pretrax.get_config("modern", {"objective.name": "counts"}), device="h100", compile=True
        )
