"""For runtimes whose ops write integers: put a quantizer right behind each op that does arithmetic.

Rounding commutes with moves and concatenations, and a clip in front of it only narrows the range of the integers.
"""

from dataclasses import replace

import numpy as np

from qat_plugin.ir import ops
from qat_plugin.ir.program import Instruction, Program, Value, keeps_quantization


def fuse_quantizers(program: Program, *, repeat_shared: bool = False) -> Program:
    """With `repeat_shared`, an op whose float result has several readers is repeated for each quantizer among them."""

    def source_of(value: Value) -> Instruction | None:
        node = program.producer.get(value)
        # A reshape may read a value for its sizes alone.
        readers = [x for x in program.consumers[value] if x.inputs[0] is value or not isinstance(x.op, ops.Reshape)]
        is_private = repeat_shared or (len(readers) == 1 and not program.returns(value))
        return node if node and node.is_float and is_private else None

    def fused(node: Instruction) -> list[Instruction]:
        op = node.op
        value = node.inputs[0]
        while (source := source_of(value)) and isinstance(source.op, ops.Clip) and source.op.exact:
            bounds = np.clip(source.op.bounds, *op.bounds)
            op = replace(op, bounds=tuple(bounds.tolist()))
            value = source.inputs[0]
        is_quantized_already = value in program.quantizer_of
        if not source or is_quantized_already or not _only_moves(source.op):
            return [replace(node, op=op, inputs=[value])]
        early = ops.Quantize(qtype=op.qparams.storage, qparams=op.qparams, in_model=False)
        parts = source.inputs if isinstance(source.op, ops.Concatenate) else source.inputs[:1]
        inputs = list(source.inputs)
        pieces = []
        for index, part in enumerate(parts):
            if part not in program.quantizer_of:
                inputs[index] = replace(part)
                pieces += fused(Instruction(node.name, early, [part], [inputs[index]]))
        moved = replace(source, inputs=inputs, outputs=[replace(value)])
        return [*pieces, moved, replace(node, op=op, inputs=moved.outputs)]

    return program.rewritten(lambda node: fused(node) if isinstance(node.op, ops.Quantize) else None)


def _only_moves(op: ops.Op) -> bool:
    return keeps_quantization(op) or isinstance(op, ops.Concatenate)
