"""The properties of a bfloat16 step on an H100 that make it fast."""

import math

import pytest
from gpu_cases import CASES

OTHER_MASKS = {
    "t5": ("t5:small", {"train.batch_size": 16}),
    "prefix_lm": ("modern:small", {"objective.name": "prefix_lm", "model.key_value_heads": 2}),
    "plm": ("modern:small", {"objective.name": "plm", "objective.memory": 128}),
    "switch": ("switch", {"data.vocab_size": 4099, "data.length": 256}),
}
REDUNDANT_CASES = ("bert", "modern-small", "modernbert-8k")
STEPS = OTHER_MASKS | {
    name: (case.preset, case.get_overrides())
    for name, case in CASES.items()
    if name not in REDUNDANT_CASES
}


@pytest.fixture
def compile_step(compile_preset):
    def compile_by_name(name, **changes):
        preset, overrides = STEPS[name]
        return compile_preset(preset, **overrides | changes)

    return compile_by_name


def select_kernels(compilation, category):
    return [kernel for kernel in compilation.kernels if kernel.category.startswith(category)]


def count_flops(kernels):
    return sum(kernel.flop_count * kernel.launch_count for kernel in kernels)


@pytest.mark.parametrize("name", STEPS)
def test_every_product_is_bfloat16_and_aligned(compile_step, name):
    compilation = compile_step(name)
    expert_count = compilation.plan.objective.model.experts
    products = select_kernels(compilation, "matmul")
    assert products
    for kernel in products:
        if kernel.category == "matmul f32" and expert_count > 1:  # the router
            assert any(expert_count in array.shape for array in kernel.inputs + kernel.outputs)
            continue
        assert kernel.category == "matmul bf16", kernel.description
        for array in (*kernel.inputs[:2], kernel.outputs[0]):
            assert max(array.shape[-1] % 8, array.shape[-1] < 8) == 0, kernel.description


@pytest.mark.parametrize("name", STEPS)
def test_attention_is_fused(compile_step, name):
    compilation = compile_step(name)
    assert compilation.plan.footprint.total(1) and compilation.plan.footprint.kernels
    assert compilation.plan.footprint.kernels <= {"cudnn", "mosaic"}
    assert len(select_kernels(compilation, "attention")) >= 2 * 2


@pytest.mark.parametrize("name", ["gpt2", "modern"])
def test_logits_are_computed_once_and_stored_in_bfloat16(compile_step, name):
    compilation = compile_step(name)
    logit_count = compilation.plan.tokens_per_step * compilation.plan.vocabulary.size
    outputs = [
        (kernel.category, array.dtype, kernel.launch_count)
        for kernel in compilation.kernels
        for array in kernel.outputs
        if math.prod(array.shape) >= logit_count
    ]
    assert outputs == [("matmul bf16", "bf16", 1), ("memory-bound", "bf16", 1)]  # and the gradient


def test_windowed_attention_grows_linearly_with_the_length(compile_step):
    def count_attention_flops(length, batch_size):
        settings = {"model.windows": (65,), "data.length": length, "train.batch_size": batch_size}
        compilation = compile_step("modernbert", **settings, **{"model.layers": 1})
        return count_flops(select_kernels(compilation, "attention"))

    assert count_attention_flops(8192, 1) < 1.1 * count_attention_flops(1024, 8)


def test_grouped_keys_are_not_repeated(compile_step):
    for kernel in select_kernels(compile_step("prefix_lm"), "attention"):
        head_counts = [array.shape[2] for array in kernel.inputs if array.dtype == "bf16"]
        assert head_counts[:3] == [6, 2, 2]


def test_float32_products_are_not_tf32(compile_step):
    compilation = compile_step("switch", **{"model.precision": "float32"})
    lines = [line for line in compilation.hlo_text.splitlines() if '"__cublas' in line]
    assert lines
    assert all('"operand_precision":["HIGHEST","HIGHEST"]' in line for line in lines)


def test_router_product_is_not_tf32(compile_step):
    lines = [line for line in compile_step("switch").hlo_text.splitlines() if '"__cublas' in line]
    exact_lines = [line for line in lines if '"operand_precision":["HIGHEST","HIGHEST"]' in line]
    assert len(exact_lines) == len(select_kernels(compile_step("switch"), "matmul f32")) > 0


def test_mosaic_kernel_compiles_on_a_mesh(compile_preset):
    settings = {"objective__name": "mlm", "model__key_value_heads": 1, "model__dropout": 0.1}
    sharded = compile_preset("modern:small", 4, mesh__fsdp=2, mesh__tensor=2, **settings)
    for kernel in select_kernels(sharded, "attention"):
        assert kernel.inputs[0].shape[::2] == (64 // 2, 6 // 2)


def test_no_sum_accumulates_in_bfloat16(compile_step):
    assert "bf16[] add(" not in compile_step("gpt2").hlo_text
