"""The passes of the writers whose every op goes from integers to integers, with the channels last."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from qat_plugin.ir import ops
from qat_plugin.ir.program import Instruction, Program, Value
from qat_plugin.lowering.biases import integer_biases
from qat_plugin.lowering.einsum import plain_products
from qat_plugin.lowering.kernels import plain_kernels
from qat_plugin.lowering.layout import (
    channels_last,
    plain_broadcasts,
    softmax_on_the_last_axis,
    stacks_as_concatenations,
)
from qat_plugin.lowering.padding import absorb_padding
from qat_plugin.lowering.quantizers import fuse_quantizers
from qat_plugin.lowering.transposed import without_transposed

_PASSES = (
    absorb_padding,
    channels_last,
    plain_broadcasts,
    stacks_as_concatenations,
    softmax_on_the_last_axis,
    plain_products,
    integer_biases,
)


def lowered(program: Program, floats: Collection[Instruction] = (), *, keeps_transposed: bool = True) -> Program:
    """The instructions in `floats` become `InFloat`, which no pass touches."""

    def set_aside(node: Instruction) -> list[Instruction] | None:
        if node not in floats:
            return None
        # Values that the op only moves are still quantized. A quantizer tells that to the kernels that follow.
        results = list(node.outputs)
        quantizers = []
        for index, output in enumerate(node.outputs):
            if qparams := program.qparams_of(output):
                results[index] = replace(output)
                quantize = ops.Quantize(qtype=qparams.storage, qparams=qparams, in_model=False)
                quantizers.append(Instruction(node.name, quantize, [results[index]], [output]))
        return [replace(node, op=ops.InFloat(op=node.op), outputs=results), *quantizers]

    program = plain_kernels(program.rewritten(set_aside), channel_biases=True)
    if not keeps_transposed:
        program = without_transposed(program)
    for lower in _PASSES:
        program = lower(program)
    return fuse_quantizers(program, repeat_shared=True)


def pointwise_chain(program: Program, value: Value) -> tuple[Value, list[Instruction]]:
    """Where the chain that computes `value` starts, and its instructions in order."""
    chain: list[Instruction] = []
    while (node := program.producer.get(value)) and isinstance(node.op, ops.Pointwise):
        chain.insert(0, node)
        value = node.inputs[0]
    return value, chain


def results_of(chain: list[Instruction], values: np.ndarray, quantizer: Instruction) -> np.ndarray:
    """What the chain, and the clip in its quantizer, make of each value."""
    values = values.reshape(-1, *[1] * (quantizer.result.rank - 1))
    for node in chain:
        values = np.asarray(node.op.call(values.astype(np.float32))[0], float)
    # Integer values that the op before never writes may lie outside the function's domain.
    return np.clip(np.nan_to_num(values.ravel()), *quantizer.op.bounds)
