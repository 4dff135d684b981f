"""Make each weighted op one plain product: its activation apart, and its output channels on the kernel's last axis."""

from dataclasses import replace

import numpy as np

from qat_plugin.ir import ops
from qat_plugin.ir.program import Instruction, Program
from qat_plugin.lowering.einsum import as_matmul
from qat_plugin.lowering.pieces import Pieces
from qat_plugin.numerics.formats import rearranged


def plain_kernels(program: Program, *, floats_too: bool = True, channel_biases: bool = False) -> Program:
    """A kernel then has the spatial axes, the input channels of one group, and the output channels.

    With `channel_biases`, an einsum's product adds its bias, which must have one value per output channel.
    """
    return program.rewritten(
        lambda node: _plain(node, channel_biases) if floats_too or getattr(node.op, "format", None) else None
    )


def _plain(node: Instruction, channel_biases: bool) -> list[Instruction] | None:
    op = node.op
    if not (isinstance(op, ops.Weighted) and op.exact and op.kernel is not None) or isinstance(op, ops.SelfContained):
        return None
    pieces = Pieces(node)
    bare = replace(op, activation=None, call=None)
    if isinstance(bare, ops.Einsum):
        as_matmul(pieces, bare, node.result.shape, channel_biases)
    else:
        kernel = rearranged(op.kernel, lambda x: _channels_last(op, x))
        pieces.add(replace(bare, kernel=kernel), node.result.shape)
    if op.activation is not None:
        pieces.add(op.activation, node.result.shape)
    return pieces.finish()


def _channels_last(op: ops.Weighted, kernel: np.ndarray) -> np.ndarray:
    if isinstance(op, ops.ConvTranspose):
        return kernel.swapaxes(-1, -2)
    return kernel.reshape(*kernel.shape[:-2], 1, -1) if isinstance(op, ops.Conv) and op.depthwise else kernel
