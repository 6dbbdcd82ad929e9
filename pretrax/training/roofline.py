"""A roofline estimate of the time that an optimized HLO module takes on an H100.

A kernel takes the larger of its memory time and its arithmetic time, plus a launch overhead. The
rates are assumptions, not measurements. Caches, the interconnect and the host are not modelled.
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from pretrax.training.hlo import ArrayType, Instruction, Module, parse_hlo

BYTES_PER_SECOND = 2.7e12
FLOPS_PER_SECOND = {"matmul bf16": 700e12, "matmul f32": 330e12, "attention": 300e12}
LAUNCH_SECONDS = 2e-6
ATTENTION_BACKWARD_FACTOR = 2.5
"""The backward pass has five products, one of which recomputes the scores, to the forward's two."""

NO_KERNEL_OPCODES = ("after-all", "bitcast", "constant", "get-tuple-element", "parameter", "tuple")
PARTIAL_READ_OPCODES = ("dynamic-slice", "gather", "slice")
UPDATE_OPERAND_INDEX = {"dynamic-update-slice": 1, "scatter": 2}
COLLECTIVE_PREFIXES = ("all-", "collective-", "reduce-scatter")
WORKSPACE_DTYPES = ("s8", "u8")


class Kernel(NamedTuple):
    category: str
    """A key of FLOPS_PER_SECOND, "collective" or "memory-bound"."""
    opcode: str
    op_name: str
    """JAX's name stack for the operation."""
    inputs: list[ArrayType]
    outputs: list[ArrayType]
    launch_count: int
    byte_count: int
    """The memory traffic of one launch."""
    flop_count: float
    """The FLOPs of one launch, for matrix products and attention."""

    @property
    def seconds(self) -> float:
        """Return the estimated time of all launches."""
        duration = self.byte_count / BYTES_PER_SECOND
        if self.flop_count:
            duration = max(duration, self.flop_count / FLOPS_PER_SECOND[self.category])
        return self.launch_count * (duration + LAUNCH_SECONDS)

    @property
    def description(self) -> str:
        """Return a label that the same kernel has in every layer."""
        words = [self.op_name.rpartition("/")[2] or self.opcode]
        if "transpose(" in self.op_name:
            words.append("(backward)")
        arrays = [array for array in self.outputs if array.dtype not in WORKSPACE_DTYPES]
        return " ".join([*words, *map(str, arrays[:2])])


def list_kernels(hlo_text: str) -> list[Kernel]:
    """List the kernels that one execution of the module launches."""
    module = parse_hlo(hlo_text)
    return list(_iterate_kernels(module, module.entry_name, launch_count=1))


def _iterate_kernels(module: Module, name: str, launch_count: int) -> Iterator[Kernel]:
    for instruction in module.computations[name]:
        opcode = instruction.opcode
        if opcode in NO_KERNEL_OPCODES or opcode.endswith("-done"):
            continue
        callee = instruction.find_attribute(r"\b(?:body|calls|to_apply)=%([\w.-]+)")
        if opcode in ("call", "while"):
            trip_count = int(instruction.find_attribute(r"known_trip_count\W+n\W+(\d+)") or 1)
            yield from _iterate_kernels(module, callee, launch_count * trip_count)
        elif callee.startswith("dynamic-slice-fusion"):
            # The slices in this fusion are pointer offsets for its library call.
            for kernel in _iterate_kernels(module, callee, launch_count):
                if kernel.flop_count:
                    yield kernel
        elif opcode in ("fusion", "fusion-start"):
            byte_count = _count_fusion_traffic(module.computations[callee])
            yield _build_kernel(instruction, launch_count)._replace(byte_count=byte_count)
        else:
            yield _build_kernel(instruction, launch_count)


def _build_kernel(instruction: Instruction, launch_count: int) -> Kernel:
    inputs = [array for operand in instruction.operands for array in operand.outputs]
    op_name = instruction.find_attribute(r'op_name="(.*?)"')
    target = instruction.find_attribute(r'custom_call_target="(.*?)"')
    declared_flops = re.findall(r"flops=(\d+)", op_name)
    category = "memory-bound"
    flop_count = 0.0
    if target.startswith("__cublas"):
        category = "matmul bf16" if inputs[0].dtype == "bf16" else "matmul f32"
        flop_count = _count_product_flops(instruction, inputs[0])
    elif "mosaic" in target and declared_flops:
        category = "attention"
        flop_count = float(declared_flops[-1])
    elif "fmha" in target:
        category = "attention"
        flop_count = _count_cudnn_flops(instruction, inputs[0])
        if "Backward" in target:
            flop_count *= ATTENTION_BACKWARD_FACTOR
    elif instruction.opcode.startswith(COLLECTIVE_PREFIXES):
        category = "collective"
    return Kernel(
        category=category,
        opcode=instruction.opcode,
        op_name=op_name,
        inputs=inputs,
        outputs=instruction.outputs,
        launch_count=launch_count,
        byte_count=_count_bytes(inputs + instruction.outputs),
        flop_count=flop_count,
    )


def _count_bytes(arrays: list[ArrayType]) -> int:
    return sum(array.bit_count for array in arrays if array.dtype not in WORKSPACE_DTYPES) // 8


def _count_fusion_traffic(instructions: list[Instruction]) -> int:
    """Count the bytes of a fusion's results and parameters, less those that it does not touch."""
    byte_count = _count_bytes(instructions[-1].outputs)
    for instruction in instructions:
        if instruction.opcode == "parameter":
            byte_count += _count_parameter_traffic(instruction)
    return max(0, byte_count)


def _count_parameter_traffic(parameter: Instruction) -> int:
    """Count the bytes read from `parameter`, less the result's bytes if it is updated in place."""
    views = [parameter, *(user for user in parameter.users if user.opcode == "bitcast")]
    users = dict.fromkeys(user for view in views for user in view.users if user.opcode != "bitcast")
    indexing_users = [user for user in users if user.operands[0] in views]
    slices = [user for user in indexing_users if user.opcode in PARTIAL_READ_OPCODES]
    byte_count = _count_bytes(parameter.outputs)
    if slices and len(slices) == len(users):
        return min(byte_count, sum(_count_bytes(user.outputs) for user in slices))
    for user in indexing_users:
        if user.opcode in UPDATE_OPERAND_INDEX:
            update = user.operands[UPDATE_OPERAND_INDEX[user.opcode]]
            byte_count = min(byte_count, _count_bytes(update.outputs))
            byte_count -= _count_bytes(user.outputs)
    return byte_count


def _find_integers(instruction: Instruction, key_pattern: str) -> list[int]:
    """Return the list that follows `key_pattern` in the instruction's backend config."""
    entries = instruction.find_attribute(key_pattern + r"[^\[]*\[(.*?)\]")
    return list(map(int, re.findall(r"\d+", entries)))


def _count_product_flops(instruction: Instruction, left: ArrayType) -> float:
    axes = _find_integers(instruction, "lhs_contracting_dimensions")
    return 2.0 * instruction.outputs[0].size * math.prod(left.shape[axis] for axis in axes)


def _count_cudnn_flops(instruction: Instruction, queries: ArrayType) -> float:
    """Count the forward pass's two products, over the keys that causality and a window leave."""
    key_count = _find_integers(instruction, "intermediate_tensor_shape.*?dimensions")[-1]
    keys_per_query = float(key_count)
    if "CAUSAL" in instruction.attributes:
        window = int(instruction.find_attribute(r"sliding_window_length\W+(\d+)") or 0)
        window = min(window or key_count, key_count)
        keys_per_query = window - window**2 / (2 * key_count)
    return 4 * queries.size * keys_per_query
