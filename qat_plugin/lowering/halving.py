"""For x86 CPUs without VNNI, which add two products of codes in 16 bits, and saturate.

A kernel becomes the sum of two halves that cannot overflow, and reads its input twice: exact, but twice the work.
"""

from dataclasses import replace

import numpy as np

from qat_plugin.ir import ops
from qat_plugin.ir.program import Instruction, Program
from qat_plugin.lowering.pieces import Pieces
from qat_plugin.numerics.qtype import INT8, UINT8

_LARGEST_SAFE_CODE = (2**15 - 1) // (2 * 255)


def may_saturate(node: Instruction) -> bool:
    return bool(np.abs(node.op.kernel.codes.astype(int)).max() > _LARGEST_SAFE_CODE)


def can_be_halved(program: Program, node: Instruction) -> bool:
    """Depthwise kernels add single products, and so need not be. Grouped ones are left as they are."""
    scale = program.scale_of(node.inputs[0]) if program.is_integer_kernel(node) else None
    return bool(scale and not scale.is_wide and node.op.exact and getattr(node.op, "groups", 1) == 1) and may_saturate(
        node
    )


def halved_kernels(program: Program) -> Program:
    """Must run after `plain_kernels`."""

    def halved(node: Instruction) -> list[Instruction] | None:
        if not can_be_halved(program, node):
            return None
        op, x, pieces = node.op, node.inputs[0], Pieces(node)
        axis, source = 1 if op.channels_first else x.rank - 1, program.quantizer_of[x].op
        shape = (*x.shape[:axis], 2 * op.kernel.codes.shape[-2], *x.shape[axis + 1 :])
        pieces.add(ops.Concatenate(axis=axis), shape, x)
        # OpenVINO gets a concatenation of signed codes wrong, so they become unsigned.
        scale = source.scale if source.grid.asymmetric else source.scale._replace(zero_point=-INT8.low)
        pieces.add(ops.Quantize(grid=UINT8, scale=scale, in_model=False), shape)
        half = op.kernel.codes // 2
        kernel = replace(op.kernel, codes=np.concatenate([half, op.kernel.codes - half], -2))
        pieces.add(replace(op, kernel=kernel), node.result.shape)
        return pieces.finish()

    return program.rewritten(halved)
