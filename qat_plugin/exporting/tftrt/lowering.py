"""Compute a program with the ops that TF-TRT converts correctly."""

import math
import re
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from qat_plugin.exporting.job import Job
from qat_plugin.exporting.tftrt.convolutions import convolve, dense
from qat_plugin.exporting.tftrt.kernels import IntegerKernel
from qat_plugin.exporting.tftrt.quantizers import quantize_activation, reshaped
from qat_plugin.ir import ops
from qat_plugin.ir.program import Instruction
from qat_plugin.lowering.kernels import plain_kernels
from qat_plugin.lowering.transposed import without_transposed


class Lowering:
    """Quantizers and their kernels are written here, and all else as Keras writes it."""

    def __init__(self, job: Job) -> None:
        self.program = without_transposed(plain_kernels(job.program, floats_too=False), weight_only_too=True)
        # The name of the tensor that each activation quantizer gives.
        self.rounded: dict[Instruction, str] = {}
        # What the names of a lowered instruction's ops begin with.
        self.scopes: dict[Instruction, str] = {}

    def compute(self, node: Instruction, inputs: list[Any]) -> list[Any]:
        op = node.op
        if getattr(op, "format", None) and op.call:
            return op.call(*inputs, kernel=tf.constant(op.kernel.values()))
        if op.call and not isinstance(op, ops.Quantize):
            return op.call(*inputs)
        with tf.name_scope(re.sub(r"[^A-Za-z0-9.]+", "_", node.name).strip("_")) as self.scopes[node]:
            return [self._lowered(node, tf.cast(inputs[0], tf.float32))]

    def _lowered(self, node: Instruction, x: Any) -> Any:
        op = node.op
        if isinstance(op, ops.Quantize):
            y = quantize_activation(x, node.op.scale.step, op.grid)
            self.rounded[node] = y.name
            return y
        if not isinstance(op, ops.Weighted):
            return _PIECES[type(op)](node, x)
        scale = self.program.scale_of(node.inputs[0])
        kernel = IntegerKernel(node.op.kernel.codes, node.op.kernel.channel_steps(), node.op.bias, scale and scale.step)
        return _convolution(op, x, kernel) if isinstance(op, ops.Conv) else _product(x, kernel)


def _product(x: Any, kernel: IntegerKernel) -> Any:
    if kernel.codes.ndim == 2:
        return dense(x, kernel)
    return tf.stack([dense(x[index], kernel.on(matrix)) for index, matrix in enumerate(kernel.codes)])


def _convolution(op: ops.Conv, x: Any, kernel: IntegerKernel) -> Any:
    if not op.channels_first:
        return convolve(x, kernel, op.strides, op.dilations, op.padding)
    # A CPU has no channels-first kernels. In 2D these transposes cancel against those of the engine's layout.
    last = x.shape.rank - 1
    x = tf.transpose(kernel.requantized(x) if last == 3 else x, [0, *range(2, last + 1), 1])
    return tf.transpose(convolve(x, kernel, op.strides, op.dilations, op.padding), [0, last, *range(1, last)])


def _depth_to_space(node: Instruction, x: Any) -> Any:
    sizes, factors = x.shape[1:-1], node.op.factors
    rank, channels = len(sizes), x.shape[-1] // math.prod(factors)
    order = [0, *(axis + start for axis in range(1, rank + 1) for start in (0, rank)), 2 * rank + 1]
    x = tf.transpose(reshaped(x, *sizes, *factors, channels), order)
    return reshaped(x, *(size * factor for size, factor in zip(sizes, factors, strict=True)), channels)


# The ops that lowering makes, for which Keras has no call.
_PIECES: dict[type, Callable[[Instruction, Any], Any]] = {
    ops.Reshape: lambda node, x: tf.reshape(x, [size or -1 for size in node.result.shape]),
    ops.Transpose: lambda node, x: tf.transpose(x, node.op.order),
    ops.Slice: lambda node, x: x[node.op.key],
    ops.Sum: lambda node, x: tf.reduce_sum(x, node.op.axes),
    ops.Affine: lambda node, x: x + node.op.offset,
    ops.DepthToSpace: _depth_to_space,
}
