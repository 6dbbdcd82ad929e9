"""A parser for the text of an optimized HLO module, as `Compiled.as_text()` prints it."""

import math
import re
from dataclasses import dataclass, field
from typing import NamedTuple

HEADER_PATTERN = re.compile(r"(?P<entry>ENTRY )?%(?P<name>[\w.-]+) \(")
INSTRUCTION_PATTERN = re.compile(
    r"""\s+(ROOT\ )?%(?P<name>[\w.-]+)\ =
    \ (?P<result>.+?)
    \ (?P<opcode>[a-z][a-z0-9-]*)\((?P<operands>[^)]*)\)
    (?P<attributes>.*)""",
    re.VERBOSE,
)


class ArrayType(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bit_count(self) -> int:
        """Return the storage size. A `pred`, whose name has no width, takes a byte."""
        width = re.search(r"\d+", self.dtype)
        return self.size * (int(width[0]) if width else 8)


@dataclass(eq=False)
class Instruction:
    opcode: str
    outputs: list[ArrayType]
    """One entry for each array of a tuple."""
    attributes: str
    operands: list[Instruction] = field(repr=False)
    users: list[Instruction] = field(default_factory=list, repr=False)

    def find_attribute(self, pattern: str) -> str:
        """Return the first group of `pattern` in the attributes, or "" if it does not match."""
        match = re.search(pattern, self.attributes)
        return match[1] if match else ""


class Module(NamedTuple):
    computations: dict[str, list[Instruction]]
    """The instructions of each computation in schedule order, which ends with its result."""
    entry_name: str


def parse_hlo(text: str) -> Module:
    """Parse `text`, and link each instruction to its operands and users."""
    computations: dict[str, list[Instruction]] = {}
    entry_name = ""
    instructions: list[Instruction] = []
    by_name: dict[str, Instruction] = {}
    for line in text.splitlines():
        if header := HEADER_PATTERN.match(line):
            instructions = computations.setdefault(header["name"], [])
            if header["entry"]:
                entry_name = header["name"]
        elif match := INSTRUCTION_PATTERN.match(line):
            operands = [by_name[name] for name in re.findall(r"%([\w.-]+)", match["operands"])]
            outputs = _parse_array_types(match["result"])
            instruction = Instruction(match["opcode"], outputs, match["attributes"], operands)
            for operand in dict.fromkeys(operands):
                operand.users.append(instruction)
            by_name[match["name"]] = instruction
            instructions.append(instruction)
    return Module(computations, entry_name)


def _parse_array_types(text: str) -> list[ArrayType]:
    return [
        ArrayType(dtype, tuple(map(int, re.findall(r"\d+", dimensions))))
        for dtype, dimensions in re.findall(r"([a-z]\w*)\[([0-9,]*)\]", text)
    ]
