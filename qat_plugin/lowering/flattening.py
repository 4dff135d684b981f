"""For a runtime whose dense op flattens its own input: a reshape in front of it would cost memory for nothing."""

from dataclasses import replace

from qat_plugin.ir import ops
from qat_plugin.ir.program import Instruction, Program


def absorb_flattening(program: Program) -> Program:
    def absorbing(node: Instruction) -> list[Instruction] | None:
        if not (isinstance(node.op, ops.MatMul) and node.result.rank == 2):
            return None
        x = node.inputs[0]
        while (source := program.producer.get(x)) and isinstance(source.op, ops.Reshape) and source.inputs[0].rank <= 4:
            x = source.inputs[0]
        return [replace(node, inputs=[x])] if x in program.quantizer_of else None

    return program.rewritten(absorbing)
