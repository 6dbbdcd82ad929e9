import pytest


@pytest.mark.parametrize(
    ("preset", "settings"),
    [
        ("modern:small", {}),
        ("transformer_xl:base", {}),
        ("gpt2:124m", {"train__batch_size": 4, "train__microbatches": 4}),
    ],
)
def test_the_estimate_is_within_a_fifth_of_the_compilers_figure(compile_preset, preset, settings):
    compilation = compile_preset(preset, **settings)
    plan = compilation.plan
    estimated_bytes = plan.footprint.total(plan.microbatches)
    assert estimated_bytes == pytest.approx(compilation.bytes_per_device, rel=0.2)


def test_fsdp_scatters_each_gradient_without_waiting_for_other_layers(compile_preset):
    compilation = compile_preset("modern:small", 8, mesh__fsdp=8, train__microbatches=2)
    assert not compilation.plan.objective.model.scans
    scatters = [kernel for kernel in compilation.kernels if "reduce-scatter" in kernel.opcode]
    assert len(scatters) >= 2 * 6
    assert {len(kernel.inputs) for kernel in scatters} == {1}


def test_a_batch_that_does_not_fit_is_split_no_more_than_needed(compile_preset):
    compilation = compile_preset("modern:small", train__batch_size=4096)
    assert compilation.plan.microbatches > 1
    usable_bytes = compilation.plan.usable_bytes
    assert usable_bytes / 2 < compilation.bytes_per_device <= usable_bytes
