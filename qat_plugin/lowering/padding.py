"""Zeros in front of a convolution become that convolution's own padding, which spares a copy of the tensor."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from qat_plugin.ir import ops
from qat_plugin.ir.program import Instruction, Program
from qat_plugin.numerics.formats import QuantizedArray
from qat_plugin.numerics.padding import same_padding


def absorb_padding(program: Program) -> Program:
    def absorbing(node: Instruction) -> list[Instruction] | None:
        op = node.op
        if not (isinstance(op, ops.Conv) and op.exact and op.padding != "same"):
            return None
        pad = program.producer.get(node.inputs[0])
        if pad is None or not isinstance(pad.op, ops.Pad):
            return None
        widths = list(pad.op.widths)
        batch = widths.pop(0)
        channels = widths.pop(0 if op.channels_first else -1)
        if any((*batch, *channels)) or np.min(widths) < 0 or not (pad.op.exact and pad.is_float):
            return None
        padding = tuple(map(tuple, np.add(widths, op.padding).tolist()))
        return [replace(node, op=replace(op, padding=padding), inputs=pad.inputs)]

    return program.rewritten(absorbing)


def spatial_sizes(node: Instruction) -> Sequence[int | None]:
    shape = node.inputs[0].shape
    return shape[2:] if node.op.channels_first else shape[1:-1]


def padding_if_same(node: Instruction) -> ops.Margins | None:
    """What `padding="same"` adds for this convolution or pool. None where that depends on a free size."""
    op = node.op
    if isinstance(op, ops.Pool):
        window = op.window
        dilations = (1,) * len(window)
    else:
        kernel = op.kernel.qvalues if isinstance(op.kernel, QuantizedArray) else op.kernel
        window = kernel.shape[:-2]
        dilations = op.dilations
    # With a stride of one, or a window of one, any size gives the same.
    sizes = [
        size or int(1 in (stride, taps))
        for size, stride, taps in zip(spatial_sizes(node), op.strides, window, strict=True)
    ]
    return same_padding(sizes, window, op.strides, dilations) if all(sizes) else None
