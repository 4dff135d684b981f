"""Which calls ask for a quantizer, and so which of them a rule must name to change it.

The answer comes from the quantized program and the target's table, as the quantizer itself did. So it also holds for a
model that was loaded, cut or nested, whose calls may have other names than when it was planned.
"""

from collections.abc import Iterator
from typing import NamedTuple

from qat_plugin.ir import ops
from qat_plugin.ir.program import Instruction, Program, Value, keeps_quantization
from qat_plugin.planning.support import Operands, Target


class Askers(NamedTuple):
    # The calls that want its integer values. The widest `activation_bits` among them is its width.
    readers: list[Instruction]
    # The call that wants its own result rounded, whoever reads it: an integer op, or one with `quantize_output`.
    writer: Instruction | None


def askers_of(program: Program, quantizer: Instruction, reason: str, target: Target) -> Askers:
    """`reason` is the one that the planner gave this quantizer."""
    readers = _readers(program, quantizer.result, target)
    return Askers(list(dict.fromkeys(readers)), _writer(program, quantizer, reason, target))


def _readers(program: Program, value: Value, target: Target) -> Iterator[Instruction]:
    for node in program.consumers[value]:
        row = target.support(node)
        if keeps_quantization(node.op):
            for moved in node.outputs if node.inputs[0] is value else ():
                yield from _readers(program, moved, target)
        elif row and row.operands is not Operands.NONE:
            is_skipped_kernel = isinstance(node.op, ops.Weighted) and node.op.format is None
            if not is_skipped_kernel:
                yield node


def _writer(program: Program, quantizer: Instruction, reason: str, target: Target) -> Instruction | None:
    source = program.producer.get(quantizer.inputs[0])
    is_for_readers = any(reason == row.reason for row in target.rows.values())
    if source is None or is_for_readers:
        return None
    return _kernel_before(program, source) or source


def _kernel_before(program: Program, last: Instruction) -> Instruction | None:
    """The kernel that `last` is, or follows with nothing but a batch norm and activations."""
    node: Instruction | None = last
    while node and (node.op.is_activation or isinstance(node.op, ops.BatchNorm)):
        node = program.producer.get(node.inputs[0])
    return node if node and isinstance(node.op, ops.Weighted) else None
