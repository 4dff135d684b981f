"""For x86 CPUs without VNNI, which add two products of codes in 16 bits, and saturate.

A kernel becomes the sum of two halves that cannot overflow, and reads its input twice: exact, but twice the work.
"""

from dataclasses import replace

import numpy as np

from qat_plugin.ir import ops
from qat_plugin.ir.program import Instruction, Program
from qat_plugin.lowering.pieces import Pieces

_LARGEST_SAFE_CODE = (2**15 - 1) // (2 * 255)


def may_saturate(node: Instruction) -> bool:
    return bool(np.abs(node.op.kernel.codes.astype(int)).max() > _LARGEST_SAFE_CODE)


def halved_kernels(program: Program) -> Program:
    """The kernels must be plain. Depthwise ones add single products, and grouped ones are left as they are."""

    def halved(node: Instruction) -> list[Instruction] | None:
        op, x = node.op, node.inputs[0] if node.inputs else None
        is_plain = isinstance(op, ops.MatMul | ops.Conv | ops.ConvTranspose) and op.exact
        if not (x and is_plain and program.is_integer_kernel(node) and may_saturate(node)):
            return None
        scale = program.scale_of(x)
        if not scale or scale.is_wide or getattr(op, "groups", 1) > 1:
            return None
        axis, pieces = 1 if op.channels_first else x.rank - 1, Pieces(node)
        shape = (*x.shape[:axis], 2 * op.kernel.codes.shape[-2], *x.shape[axis + 1 :])
        pieces.add(ops.Concatenate(axis=axis), shape, x)
        pieces.add(ops.Quantize(grid=program.quantizer_of[x].op.grid, scale=scale, in_model=False), shape)
        half = op.kernel.codes // 2
        kernel = replace(op.kernel, codes=np.concatenate([half, op.kernel.codes - half], -2))
        pieces.add(replace(op, kernel=kernel), node.result.shape)
        return pieces.finish()

    return program.rewritten(halved)
