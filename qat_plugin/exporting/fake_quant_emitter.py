"""Compute a program with FakeQuant ops, in forms that the TFLite converter takes.

The converter takes a scale per channel only on the kernel of a 2D convolution, with no reshape in between. So each
product is written as such a convolution. The converter makes an op integer if it knows the ranges on both sides, and
a multiplication hides a range from it. We use one to keep in float what it would get wrong: activations of other than
8 bits, and ops whose output range it would pick itself.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from qat_plugin.exporting.job import Job
from qat_plugin.exporting.tf_emitter import Emitter, kernel_shape, reshape, sizes_of
from qat_plugin.ir import ops
from qat_plugin.ir.program import Instruction, Value
from qat_plugin.numerics.formats import QuantizedArray, Weights
from qat_plugin.numerics.qtype import BYTE_BITS, INT8, QType

PER_CHANNEL = "FakeQuantWithMinMaxVarsPerChannel"
PER_TENSOR = "FakeQuantWithMinMaxVars"
# A multiplication by exactly one would be optimized away.
_ALMOST_ONE = 1 + 2.0**-23
# In forms that the converter does not recognize, or it would give their results the ranges that LiteRT prescribes.
_WITHOUT_THEIR_OP = {"sigmoid": lambda x: 1 - 1 / (1 + tf.exp(x)), "tanh": lambda x: 1 - 2 / (1 + tf.exp(2 * x))}


class FakeQuantEmitter(Emitter):
    def __init__(self, job: Job) -> None:
        einsums = [node.op for node in job.program.nodes if isinstance(node.op, ops.Einsum)]
        by_channel = all(op.has_bias_by_column and not op.stacked_axes for op in einsums)
        super().__init__(job.program.rewritten(_left_to_keras), channel_biases=by_channel)
        self._is_for_litert = job.target.integer_only

    def quantizers(self) -> Counter[str]:
        """How many FakeQuant ops of each type the graph must have at least."""
        found = Counter[str]()
        for op in (node.op for node in self.program.nodes):
            if isinstance(op, ops.Weighted) and op.format and op.call is None:
                found[PER_CHANNEL if op.format.block else PER_TENSOR] += 1
            elif isinstance(op, ops.Quantize) and not (op.qtype.is_wide or op.qtype.is_float):
                found[PER_TENSOR] += 1
        return found

    def compute(self, node: Instruction, inputs: list[Any]) -> list[Any]:
        op = node.op
        stays_in_float = self._would_be_requantized(node)
        if stays_in_float:
            pairs = zip(node.inputs, inputs, strict=True)
            inputs = [_without_range(value, x) if value in self.program.quantizer_of else x for value, x in pairs]
        if isinstance(op, ops.Mean) and op.exact and not op.masked:
            # Not as a pool, whose result the converter gives its input's scale and zero point.
            return [tf.reduce_mean(inputs[0], op.axes, keepdims=node.result.rank == node.inputs[0].rank)]
        if stays_in_float and isinstance(op, ops.Pointwise) and op.exact and op.function in _WITHOUT_THEIR_OP:
            return [_WITHOUT_THEIR_OP[op.function](inputs[0])]
        results = super().compute(node, inputs)
        if stays_in_float and isinstance(op, ops.AveragePool | ops.ResizeBilinear):
            # The converter would hand the result's range back to the input.
            return list(map(_without_range, node.outputs, results))
        return results

    def quantize(self, node: Instruction, x: Any) -> Any:
        qtype = node.op.qtype
        scale = node.op.qparams.scale
        zero_point = node.op.qparams.zero_point
        if not (qtype.is_coarse or qtype.is_wide):
            return _fake_quant(x, scale, zero_point, qtype)
        qvalues = tf.clip_by_value(x / scale, qtype.low - zero_point, qtype.high - zero_point)
        # Of a FakeQuant op with 16 bits, the converter makes a file with wrong results.
        rounded = tf.floor(qvalues + 0.5) if qtype.is_wide else _fake_quant(qvalues, 1.0, 0, INT8)
        return rounded * scale

    def convolve(self, node: Instruction, x: Any) -> Any:
        op = node.op
        if op.padding != "same" and np.any(op.padding):
            x = tf.pad(x, [(0, 0), *op.padding, (0, 0)])
        # One dimension is written as two, with a height of 1.
        height = (1,) if len(op.strides) == 1 else ()
        if height:
            x = tf.expand_dims(x, 1)
        kernel = _kernel(op.kernel, (*height, *kernel_shape(op)))
        strides = [1, *height, *op.strides, 1]
        dilations = [1, *height, *op.dilations, 1]
        padding = "SAME" if op.padding == "same" else "VALID"
        # TensorFlow's depthwise op has one stride for both axes, and no dilation on a CPU.
        if op.depthwise and max(dilations) == 1 and len(set(op.strides)) == 1:
            kernel = tf.reshape(kernel, (*kernel.shape[:2], x.shape[-1], -1))
            y = tf.nn.depthwise_conv2d(x, kernel, [1, strides[2], strides[2], 1], padding)
        else:
            y = tf.nn.conv2d(x, kernel, strides, padding, dilations=dilations)
            if kernel.shape[2] != x.shape[-1]:
                # Keeps TensorFlow from fusing the bias, as its fused op has no groups. The converter drops this op.
                y = tf.ensure_shape(y, y.shape)
        y = _with_bias(y, op.bias)
        return tf.squeeze(y, 1) if height else y

    def matmul(self, node: Instruction, x: Any, index: Any) -> Any:
        features, units = kernel_shape(node.op)[-2:]
        kernel = _kernel(node.op.kernel, (1, 1, features, units), index)
        is_image = x.shape.rank == 4
        image = x if is_image else tf.reshape(x, (-1, 1, 1, features))
        y = _with_bias(tf.nn.conv2d(image, kernel, 1, "VALID"), node.op.bias)
        return y if is_image else reshape(y, [*sizes_of(x)[:-1], units])

    def depth_to_space(self, x: Any, factors: Sequence[int]) -> Any:
        is_square = len(factors) == 2 and factors[0] == factors[1]
        return tf.nn.depth_to_space(x, factors[0]) if is_square else super().depth_to_space(x, factors)

    def _would_be_requantized(self, node: Instruction) -> bool:
        """Whether the converter's integer op would round where the model does not, or with another range."""
        op = node.op
        readers = (reader.op for value in node.outputs for reader in self.program.consumers[value])
        if not isinstance(op, ops.Quantize) and any(isinstance(x, ops.Quantize) and x.qtype.is_wide for x in readers):
            return True
        if isinstance(op, ops.Concatenate):
            wanted = {getattr(reader.op, "qparams", None) for reader in self.program.consumers[node.result]}
            return len(wanted | set(map(self.program.qparams_of, node.inputs))) > 1
        is_safe = isinstance(op, ops.Quantize | ops.Weighted | ops.Move | ops.Merge | ops.Clip)
        return not (is_safe or (op.exact and self._is_for_litert))


def _without_range(value: Value, x: Any) -> Any:
    return x * _ALMOST_ONE if value.is_float else x


def _left_to_keras(node: Instruction) -> list[Instruction] | None:
    """Convolutions in 3D, which have no int8 op in LiteRT, formats that FakeQuant lacks, and float layers."""
    op = node.op
    if isinstance(op, ops.Weighted):
        is_3d = isinstance(op, ops.Conv | ops.ConvTranspose) and len(op.strides) > 2
        has_no_op = op.format and (op.format.block_size or op.format.type.is_float)
        if is_3d or has_no_op or not (op.format or isinstance(op, ops.Conv)):
            return [replace(node, op=replace(op, exact=False))]
    return None


def _fake_quant(x: Any, scales: Any, zero_point: int, qtype: QType) -> Any:
    lowest, highest = (np.float32(scales) * np.float32(qvalue - zero_point) for qvalue in (qtype.low, qtype.high))
    function = getattr(tf.raw_ops, PER_CHANNEL if np.ndim(scales) else PER_TENSOR)
    return function(inputs=x, min=lowest, max=highest, num_bits=qtype.bits, narrow_range=qtype.narrow)


def _kernel(kernel: Weights, shape: tuple[int, ...], index: Any = ...) -> Any:
    """`index` picks one of a stack of matrices."""
    if not isinstance(kernel, QuantizedArray):
        return tf.constant(kernel[index].reshape(shape), tf.float32)
    scales = kernel.channel_scales() if kernel.format.block else kernel.scales
    values = _fake_quant(kernel.values()[index].reshape(shape), scales, 0, kernel.qtype)
    if not (kernel.qtype.is_coarse or kernel.qtype.reduced):
        return values
    # The converter would spread a narrow kernel's range over 8 bits, and so round it again.
    return _fake_quant(values, scales, 0, replace(kernel.qtype, bits=BYTE_BITS))


def _with_bias(y: Any, bias: Any) -> Any:
    return y if bias is None else tf.nn.bias_add(y, np.float32(bias))
