import pytest

from pretrax.training.roofline import list_kernels

HLO_TEXT = """HloModule jit_step, is_scheduled=true

%update (stack: f32[10,1000], row: f32[1,1000], index: s32[]) -> f32[10,1000] {
  %stack = f32[10,1000]{1,0} parameter(0)
  %row = f32[1,1000]{1,0} parameter(1)
  %index = s32[] parameter(2)
  ROOT %updated = f32[10,1000]{1,0} dynamic-update-slice(%stack, %row, %index, %index)
}

%read (stack.1: f32[10,1000]) -> bf16[2000] {
  %stack.1 = f32[10,1000]{1,0} parameter(0)
  %flat = f32[10000]{0} bitcast(%stack.1)
  %rows = f32[2000]{0} slice(%flat), slice={[0:2000]}
  ROOT %rounded = bf16[2000]{0} convert(%rows)
}

%body (carry: f32[10,1000]) -> f32[10,1000] {
  %carry = f32[10,1000]{1,0} parameter(0)
  %ones = f32[1,1000]{1,0} constant({...})
  %zero = s32[] constant(0)
  ROOT %fusion.1 = f32[10,1000]{1,0} fusion(%carry, %ones, %zero), kind=kLoop, calls=%update
}

ENTRY %main (x: f32[10,1000], w: bf16[4096,2048], q: bf16[2,1024,4,64]) -> f32[10,1000] {
  %x = f32[10,1000]{1,0} parameter(0)
  %w = bf16[4096,2048]{1,0} parameter(1)
  %q = bf16[2,1024,4,64]{3,2,1,0} parameter(2)
  INSTRUCTION
}
"""


def parse_kernel(instruction):
    [kernel] = list_kernels(HLO_TEXT.replace("INSTRUCTION", f"ROOT %result = {instruction}"))
    return kernel


def test_an_update_in_a_loop_is_charged_its_slice_on_every_iteration():
    kernel = parse_kernel(
        "f32[10,1000]{1,0} while(%x), condition=%condition, body=%body, "
        'backend_config={"known_trip_count":{"n":"7"}}'
    )
    assert kernel.byte_count == 4000 + 4000 + 4
    assert kernel.seconds == pytest.approx(7 * (8004 / 2.7e12 + 2e-6))


def test_a_fusion_is_charged_only_the_slice_that_it_reads():
    kernel = parse_kernel("bf16[2000]{0} fusion(%x), kind=kLoop, calls=%read")
    assert kernel.byte_count == 2000 * (4 + 2)


def test_a_product_is_charged_its_flops_and_not_its_workspace():
    kernel = parse_kernel(
        '(bf16[2048,2048]{1,0}, s8[33554432]{0}) custom-call(%w, %w), custom_call_target="__cublas'
        '$lt$matmul", backend_config={"lhs_contracting_dimensions":["0"]}'
    )
    assert kernel.byte_count == 2 * (2 * 4096 + 2048) * 2048
    assert kernel.seconds == pytest.approx(2 * 2048 * 4096 * 2048 / 700e12 + 2e-6)


@pytest.mark.parametrize(
    ("mask", "window"), [("NO_MASK", 0), ("CAUSAL", 0), ("CAUSAL", 256), ("CAUSAL", 4096)]
)
def test_cudnn_attention_is_charged_its_visible_pairs(mask, window):
    kernel = parse_kernel(
        'bf16[2,1024,4,64]{3,2,1,0} custom-call(%q, %q, %q), custom_call_target="fmhaSoftmax", '
        'backend_config={"intermediate_tensor_shape": {"dimensions": ["2", "4", "1024", "1024"]}, '
        f'"mask_type": "{mask}", "sliding_window_length": {window}}}'
    )
    pair_count = 1024**2
    if mask == "CAUSAL":
        pair_count = sum(min(index + 1, window or 1024) for index in range(1024))
    assert kernel.flop_count == pytest.approx(2 * 4 * pair_count * 4 * 64, rel=0.002)


def test_declared_flops_are_charged_to_the_custom_kernel_and_not_to_its_neighbours():
    metadata = 'metadata={op_name="jit(step)/flops=3000000000/pallas_call"}'
    kernel = parse_kernel(
        f'bf16[8]{{0}} custom-call(%q), custom_call_target="mosaic_gpu_v2", {metadata}'
    )
    assert kernel.category == "attention"
    assert kernel.seconds == pytest.approx(3e9 / 300e12 + 2e-6)
    assert parse_kernel(f"bf16[2000]{{0}} fusion(%x), calls=%read, {metadata}").flop_count == 0
