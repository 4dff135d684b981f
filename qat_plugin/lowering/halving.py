"""For x86 CPUs without VNNI, which add two products of bytes in 16 bits, and saturate.

A kernel becomes the sum of two halves that cannot overflow, and reads its input twice: exact, but twice the work.
"""

from dataclasses import replace

import numpy as np

from qat_plugin.ir import ops
from qat_plugin.ir.program import Instruction, Program
from qat_plugin.lowering.pieces import Pieces
from qat_plugin.numerics.qtype import INT8, UINT8

_LARGEST_SAFE_QVALUE = (2**15 - 1) // (2 * 255)


def may_saturate(node: Instruction) -> bool:
    return bool(np.abs(node.op.kernel.qvalues.astype(int)).max() > _LARGEST_SAFE_QVALUE)


def can_be_halved(program: Program, node: Instruction) -> bool:
    """Depthwise kernels add single products, and so need not be. Grouped ones are left as they are."""
    qparams = program.qparams_of(node.inputs[0]) if program.is_integer_kernel(node) else None
    if qparams is None or qparams.is_wide:
        return False
    is_grouped = getattr(node.op, "groups", 1) != 1
    return node.op.exact and not is_grouped and may_saturate(node)


def halved_kernels(program: Program) -> Program:
    """Must run after `plain_kernels`."""

    def halved(node: Instruction) -> list[Instruction] | None:
        if not can_be_halved(program, node):
            return None
        op = node.op
        x = node.inputs[0]
        source = program.quantizer_of[x].op
        axis = 1 if op.channels_first else x.rank - 1
        pieces = Pieces(node)
        shape = (*x.shape[:axis], 2 * op.kernel.qvalues.shape[-2], *x.shape[axis + 1 :])
        pieces.add(ops.Concatenate(axis=axis), shape, x)
        # OpenVINO gets a concatenation of signed integers wrong, so they become unsigned.
        qparams = source.qparams if source.qtype.asymmetric else source.qparams._replace(zero_point=-INT8.low)
        pieces.add(ops.Quantize(qtype=UINT8, qparams=qparams, in_model=False), shape)
        half = op.kernel.qvalues // 2
        kernel = replace(op.kernel, qvalues=np.concatenate([half, op.kernel.qvalues - half], -2))
        pieces.add(replace(op, kernel=kernel), node.result.shape)
        return pieces.finish()

    return program.rewritten(halved)
