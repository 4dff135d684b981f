"""For x86 CPUs without VNNI, which add two products of bytes in 16 bits, and saturate.

A kernel becomes the sum of two halves that cannot overflow, and reads its input twice: exact, but twice the work.
"""

from dataclasses import replace

import numpy as np

from qat_plugin.ir import ops
from qat_plugin.ir.program import Instruction, Program
from qat_plugin.lowering.pieces import Pieces
from qat_plugin.numerics.formats import QuantizedArray
from qat_plugin.numerics.qtype import INT8, UINT8

_LARGEST_SAFE_QVALUE = (2**15 - 1) // (2 * 255)


def has_large_qvalues(kernel: QuantizedArray) -> bool:
    """Whether two of them, times the largest byte, exceed 16 bits."""
    return bool(max(int(kernel.qvalues.max()), -int(kernel.qvalues.min())) > _LARGEST_SAFE_QVALUE)


def may_saturate(program: Program, node: Instruction) -> bool:
    qparams = program.qparams_of(node.inputs[0]) if program.is_integer_kernel(node) else None
    if qparams is None or qparams.is_wide:
        return False
    return not node.op.is_one_to_one and has_large_qvalues(node.op.kernel)


def halved_kernels(program: Program) -> Program:
    """Must run after `plain_kernels`."""

    def halved(node: Instruction) -> list[Instruction] | None:
        if not (node.op.exact and may_saturate(program, node)):
            return None
        op = node.op
        source = program.quantizer_of[node.inputs[0]].op
        # OpenVINO gets a concatenation of signed integers wrong, so they become unsigned.
        qparams = source.qparams if source.qtype.asymmetric else source.qparams._replace(zero_point=-INT8.low)
        rounding = ops.Quantize(qtype=UINT8, qparams=qparams, in_model=False)
        pieces = Pieces(node)
        if getattr(op, "groups", 1) == 1:
            _double(pieces, 1 if op.channels_first else pieces.value.rank - 1, rounding)
        else:
            _double_each_group(pieces, op, rounding)
            op = replace(op, depthwise=False)
        half = op.kernel.qvalues // 2
        kernel = replace(op.kernel, qvalues=np.concatenate([half, op.kernel.qvalues - half], -2))
        pieces.add(replace(op, kernel=kernel), node.result.shape)
        return pieces.finish()

    return program.rewritten(halved)


def _double(pieces: Pieces, axis: int, rounding: ops.Quantize) -> None:
    shape = list(pieces.value.shape)
    shape[axis] = 2 * (shape[axis] or 0)
    pieces.add(ops.Concatenate(axis=axis), tuple(shape), pieces.value)
    pieces.add(rounding, tuple(shape))


def _double_each_group(pieces: Pieces, op: ops.Conv, rounding: ops.Quantize) -> None:
    """While the channels are doubled, the groups lie along the last spatial axis."""
    if op.channels_first:
        pieces.to_channels_last()
    *leading, length, channels = pieces.value.shape
    assert channels
    reshape = ops.Reshape(kept=len(leading))
    pieces.add(reshape, (*leading, length and length * op.groups, channels // op.groups))
    _double(pieces, len(leading) + 1, rounding)
    pieces.add(reshape, (*leading, length, 2 * channels))
    if op.channels_first:
        pieces.to_channels_first()
