"""Ops joined by the values that they read and write."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from qat_plugin.ir.dataflow import Dataflow
from qat_plugin.ir.ops import Mask, Move, Op, Quantize, SelfContained, Weighted
from qat_plugin.numerics.qtype import QParams

# None is a size that is only known at run time.
Shape = tuple[int | None, ...]


@dataclass(frozen=True, eq=False)
class Value:
    shape: Shape
    # Every floating type counts as float32.
    dtype: str = "float32"
    # Only an input of the program has one.
    name: str = ""

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype == "float32"


@dataclass(frozen=True, eq=False)
class Instruction:
    # The name of the layer. Its calls share it, and so do the pieces that lowering makes of one.
    name: str
    op: Any
    inputs: list[Value]
    outputs: list[Value]

    @property
    def result(self) -> Value:
        return self.outputs[0]

    @property
    def operands(self) -> list[Value]:
        """The inputs, less a mask."""
        return self.inputs[:-1] if self.op.masked else self.inputs

    @property
    def sources(self) -> list[Value]:
        """The inputs, less those that are read only for their shapes."""
        return [value for place, value in enumerate(self.inputs) if place not in self.op.read_for_sizes]

    @property
    def is_float(self) -> bool:
        """Whether it makes one float tensor from others."""
        return len(self.outputs) == 1 and all(value.is_float for value in (*self.operands, self.result))

    @property
    def touches_floats(self) -> bool:
        return not isinstance(self.op, Mask) and any(value.is_float for value in (*self.inputs, *self.outputs))


def keeps_quantization(op: Op) -> bool:
    """Whether the result keeps the scale and zero point of the first input. Dropout in training mode does not."""
    return isinstance(op, Move) and not op.training


def multiplies_input(op: Op) -> bool:
    """Whether it multiplies its first input by a kernel. A lookup and a recurrent loop have a kernel but do not."""
    return isinstance(op, Weighted) and not isinstance(op, SelfContained)


class Program(Dataflow[Instruction, Value]):
    def rewritten(self, pieces_of: Callable[[Instruction], Sequence[Instruction] | None]) -> "Program":
        """`pieces_of` gives the instructions that take one's place and compute its outputs, or None to keep it."""
        return Program(self.inputs, self.outputs, [new for node in self.nodes for new in pieces_of(node) or [node]])

    @cached_property
    def quantizer_of(self) -> dict[Value, Instruction]:
        """For each quantized value, the instruction that rounded it."""
        found = {}
        for node in self.nodes:
            if isinstance(node.op, Quantize):
                found[node.result] = node
            elif keeps_quantization(node.op) and node.inputs[0] in found:
                found.update(dict.fromkeys(node.outputs, found[node.inputs[0]]))
        return found

    def qparams_of(self, value: Value) -> QParams | None:
        return self.quantizer_of[value].op.qparams if value in self.quantizer_of else None

    def is_integer_kernel(self, node: Instruction) -> bool:
        """Whether both its kernel and its input are quantized, so that a runtime can do it in integers."""
        return multiplies_input(node.op) and node.op.format is not None and node.inputs[0] in self.quantizer_of

    def is_quantized_product(self, node: Instruction) -> bool:
        """Whether a runtime has a quantized kernel for it. Weights in blocks have one even for float inputs."""
        has_blocks = multiplies_input(node.op) and node.op.format and node.op.format.block_size
        return self.is_integer_kernel(node) or bool(has_blocks)

    def self_contained_kernels(self) -> list[Instruction]:
        """The lookups and recurrent loops that are exported with quantized weights."""
        found = [node for node in self.nodes if isinstance(node.op, SelfContained)]
        return [node for node in found if node.op.format and node.op.exact]

    def integer_kernels(self) -> list[Instruction]:
        return list(filter(self.is_integer_kernel, self.nodes))

    def run(self, inputs: Sequence[Any], compute: Callable[[Instruction, list[Any]], Sequence[Any]]) -> list[Any]:
        values = dict(zip(self.inputs, inputs, strict=True))
        for node in self.nodes:
            results = compute(node, [values[value] for value in node.inputs])
            values.update(zip(node.outputs, results, strict=True))
        return [values[value] for value in self.outputs]
