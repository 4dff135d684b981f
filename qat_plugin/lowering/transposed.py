"""A transposed convolution as an ordinary one with the same weights, for runtimes with no integer kernel for it.

The new kernel has a set of output channels for each position within a stride, and these are then interleaved.
"""

import math

import numpy as np

from qat_plugin.ir import ops
from qat_plugin.ir.program import Instruction, Program
from qat_plugin.lowering.pieces import Pieces
from qat_plugin.numerics.formats import rearranged


def without_transposed(program: Program, *, weight_only_too: bool = False) -> Program:
    def is_wanted(node: Instruction) -> bool:
        is_quantized = isinstance(node.op, ops.ConvTranspose) and node.op.exact and node.op.format is not None
        return is_quantized and (weight_only_too or program.is_integer_kernel(node))

    return program.rewritten(lambda node: _as_convolution(node) if is_wanted(node) else None)


def _as_convolution(node: Instruction) -> list[Instruction]:
    op = node.op
    pieces = Pieces(node)
    *window, filters, _ = op.layout.shape
    phases = math.prod(op.strides)
    taps = [math.ceil(size / stride) for size, stride in zip(window, op.strides, strict=True)]
    padding, key = [], []
    for size, count, stride, gap, (start, end) in zip(window, taps, op.strides, op.dilations, op.crops, strict=True):
        reach = (count - 1) * gap
        original_span = (size - 1) * gap + 1
        surplus = (reach + 1) * stride - original_span + end
        # More zeros at the end, where the result reaches past the last tap.
        extra = math.ceil(max(-surplus, 0) / stride)
        padding.append((reach, reach + extra))
        key.append(slice(start or None, -(surplus + extra * stride) or None))
    if op.channels_first:
        pieces.to_channels_last()
    batch, *sizes, _ = pieces.value.shape
    sizes = [size and size + after for size, (_, after) in zip(sizes, padding, strict=True)]
    convolution = ops.Conv(
        layout=op.layout,
        format=op.format,
        kernel=rearranged(op.kernel, lambda kernel: _by_phase(kernel, taps, op.strides)),
        bias=None if op.bias is None else np.tile(op.bias, phases),
        has_channel_bias=op.has_channel_bias,
        strides=(1,) * len(taps),
        dilations=op.dilations,
        padding=tuple(padding),
    )
    pieces.add(convolution, (batch, *sizes, phases * filters))
    if phases > 1:
        sizes = [size and size * stride for size, stride in zip(sizes, op.strides, strict=True)]
        pieces.add(ops.DepthToSpace(factors=op.strides), (batch, *sizes, filters))
    if any(part != slice(None) for part in key):
        sizes = [size and len(range(size)[part]) for size, part in zip(sizes, key, strict=True)]
        pieces.add(ops.Slice(key=(slice(None), *key, slice(None))), (batch, *sizes, filters))
    if op.channels_first:
        pieces.to_channels_first()
    return pieces.finish()


def _by_phase(kernel: np.ndarray, taps: list[int], strides: tuple[int, ...]) -> np.ndarray:
    rank = len(taps)
    channels = kernel.shape[-2:]
    missing = [(0, count * stride - size) for count, stride, size in zip(taps, strides, kernel.shape, strict=False)]
    split = [size for both in zip(taps, strides, strict=True) for size in both]
    kernel = np.pad(kernel, [*missing, (0, 0), (0, 0)]).reshape(*split, *channels)
    kernel = kernel.transpose(*range(0, 2 * rank + 1, 2), *range(1, 2 * rank + 2, 2))
    return np.flip(kernel, tuple(range(rank))).reshape(*taps, channels[0], -1)
