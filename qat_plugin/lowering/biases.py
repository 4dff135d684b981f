"""The int32 bias of an integer kernel, whose step is the input's step times the kernel's."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from qat_plugin.ir.ops import Weighted
from qat_plugin.ir.program import Instruction, Program
from qat_plugin.numerics.formats import QuantizedArray
from qat_plugin.numerics.qtype import INT32

# Half of int32, which leaves the other half to the sum of products.
LARGEST_BIAS_CODE = 2.0**30
_SMALLEST_STEP = 1e-30


def integer_bias(bias: np.ndarray, kernel_steps: np.ndarray, input_step: float) -> QuantizedArray:
    steps = np.broadcast_to(kernel_steps.astype(np.float32) * np.float32(input_step), bias.shape)
    return QuantizedArray.along_last_axis(np.round(bias.astype(np.float64) / steps).astype(np.int32), steps, INT32)


def steps_that_hold(bias: np.ndarray, steps: np.ndarray, input_step: float, all_zero: np.ndarray) -> np.ndarray:
    """Kernel steps on which no bias overflows. A channel whose weights are `all_zero` gets a step to suit its bias.

    Only a channel whose weights are negligible beside its bias needs a larger step than it has.
    """
    least = np.maximum(np.abs(bias) / LARGEST_BIAS_CODE, _SMALLEST_STEP) / input_step
    steps = np.where(all_zero & (bias != 0), np.minimum(steps, least * 2**10), steps)
    return np.maximum(steps, least).astype(np.float32)


def with_room_for(
    bias: np.ndarray, kernel: QuantizedArray, input_step: float, channel_axes: Sequence[int]
) -> QuantizedArray:
    """The kernel with steps so large that its bias fits in int32: see `steps_that_hold`."""
    others = tuple({*range(kernel.codes.ndim)} - {axis % kernel.codes.ndim for axis in channel_axes})
    all_zero = ~np.any(kernel.codes, axis=others).ravel()
    if not kernel.format.block:
        bias, all_zero = np.abs(bias).max(), all_zero.all()
    steps = steps_that_hold(bias, kernel.steps.ravel() if kernel.format.block else kernel.steps, input_step, all_zero)
    return kernel.with_steps(np.reshape(steps, kernel.steps.shape))


def integer_biases(program: Program) -> Program:
    """Round each integer kernel's bias to int32, or give it zeros. `freeze` has rounded stock layers' already."""

    def rounded(node: Instruction) -> list[Instruction] | None:
        op = node.op
        scale = program.scale_of(node.inputs[0]) if isinstance(op, Weighted) else None
        if not (scale and isinstance(op.kernel, QuantizedArray) and op.adds_bias):
            return None
        kernel = op.kernel
        bias = op.bias if isinstance(op.bias, np.ndarray) else np.zeros(kernel.codes.shape[-1])
        if op.bias is not None and not op.has_channel_bias:
            kernel = with_room_for(bias, kernel, scale.step, [-1])
        return [
            replace(node, op=replace(op, kernel=kernel, bias=integer_bias(bias, kernel.channel_steps(), scale.step)))
        ]

    return program.rewritten(rounded)
