"""The int32 bias of an integer kernel, whose scale is the input's scale times the kernel's."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from qat_plugin.ir.ops import Weighted
from qat_plugin.ir.program import Instruction, Program
from qat_plugin.numerics.formats import QuantizedArray
from qat_plugin.numerics.qtype import INT32

# Half of int32, which leaves the other half to the sum of products.
LARGEST_BIAS_QVALUE = 2.0**30
_SMALLEST_SCALE = 1e-30


def integer_bias(bias: np.ndarray, kernel_scales: np.ndarray, input_scale: float) -> QuantizedArray:
    scales = np.broadcast_to(kernel_scales.astype(np.float32) * np.float32(input_scale), bias.shape)
    qvalues = np.round(bias.astype(np.float64) / scales).astype(np.int32)
    return QuantizedArray.along_last_axis(qvalues, scales, INT32)


def scales_that_hold(bias: np.ndarray, scales: np.ndarray, input_scale: float, all_zero: np.ndarray) -> np.ndarray:
    """Kernel scales with which no bias overflows. A channel whose weights are `all_zero` gets a scale to suit its bias.

    Only a channel whose weights are negligible beside its bias needs a larger scale than it has.
    """
    least = np.maximum(np.abs(bias) / LARGEST_BIAS_QVALUE, _SMALLEST_SCALE) / input_scale
    scales = np.where(all_zero & (bias != 0), np.minimum(scales, least * 2**10), scales)
    return np.maximum(scales, least).astype(np.float32)


def with_room_for(
    bias: np.ndarray, kernel: QuantizedArray, input_scale: float, channel_axes: Sequence[int]
) -> QuantizedArray:
    """The kernel with scales so large that its bias fits in int32: see `scales_that_hold`."""
    others = tuple({*range(kernel.qvalues.ndim)} - {axis % kernel.qvalues.ndim for axis in channel_axes})
    all_zero = ~np.any(kernel.qvalues, axis=others).ravel()
    if kernel.format.block:
        scales = scales_that_hold(bias, kernel.scales.ravel(), input_scale, all_zero)
    else:
        scales = scales_that_hold(np.abs(bias).max(), kernel.scales, input_scale, all_zero.all())
    return kernel.with_scales(np.reshape(scales, kernel.scales.shape))


def integer_biases(program: Program) -> Program:
    """Round each integer kernel's bias to int32, or give it zeros. `freeze` has rounded stock layers' already."""

    def rounded(node: Instruction) -> list[Instruction] | None:
        op = node.op
        qparams = program.qparams_of(node.inputs[0]) if isinstance(op, Weighted) else None
        if not (qparams and isinstance(op.kernel, QuantizedArray) and op.adds_bias):
            return None
        kernel = op.kernel
        bias = op.bias if isinstance(op.bias, np.ndarray) else np.zeros(kernel.qvalues.shape[-1])
        if op.bias is not None and not op.has_channel_bias:
            kernel = with_room_for(bias, kernel, qparams.scale, [-1])
        rounded_bias = integer_bias(bias, kernel.channel_scales(), qparams.scale)
        return [replace(node, op=replace(op, kernel=kernel, bias=rounded_bias))]

    return program.rewritten(rounded)
