"""Compute a program with FakeQuant ops, in forms that the TFLite converter takes.

The converter takes a step per channel only on the kernel of a 2D convolution, with no reshape in between. So each
product is written as such a convolution. The converter makes an op integer if it knows the ranges on both sides, and
a multiplication hides a range from it. We use one to keep in float what it would get wrong: activations of other than
8 bits, and ops whose grid it would pick itself.
"""

import math
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from qat_plugin.exporting.job import Job
from qat_plugin.ir import ops
from qat_plugin.ir.program import Instruction, Value
from qat_plugin.lowering.kernels import plain_kernels
from qat_plugin.lowering.transposed import without_transposed
from qat_plugin.numerics.formats import QuantizedArray, Weights
from qat_plugin.numerics.grid import BYTE_BITS, INT8, Grid

PER_CHANNEL, PER_TENSOR = "FakeQuantWithMinMaxVarsPerChannel", "FakeQuantWithMinMaxVars"
# A multiplication by exactly one would be optimized away.
_ALMOST_ONE = 1 + 2.0**-23
# In forms that the converter does not recognize, or it would round them to the grids that LiteRT prescribes.
_WITHOUT_THEIR_OP = {"sigmoid": lambda x: 1 - 1 / (1 + tf.exp(x)), "tanh": lambda x: 1 - 2 / (1 + tf.exp(2 * x))}


class FakeQuantGraph:
    """Quantizers and stock kernels are written here, and all else as Keras writes it."""

    def __init__(self, job: Job) -> None:
        einsums = [node.op for node in job.program.nodes if isinstance(node.op, ops.Einsum)]
        by_channel = all(op.has_bias_by_column and not op.stacked_axes for op in einsums)
        program = plain_kernels(job.program.rewritten(_left_to_keras), channel_biases=by_channel)
        self.program = without_transposed(program, weight_only_too=True)
        self._is_for_litert = job.target.integer_only

    def quantizers(self) -> Counter[str]:
        """How many FakeQuant ops of each type the graph must have at least."""
        formats = [node.op.format for node in self.program.nodes if _is_written_here(node.op) and node.op.format]
        found = Counter(PER_CHANNEL if each.block else PER_TENSOR for each in formats)
        grids = (node.op.grid for node in self.program.nodes if isinstance(node.op, ops.Quantize))
        return found + Counter(PER_TENSOR for grid in grids if not (grid.is_wide or grid.is_float))

    def compute(self, node: Instruction, inputs: list[Any]) -> list[Any]:
        op, is_apart = node.op, self._would_get_other_grids(node)
        if is_apart:
            pairs = zip(node.inputs, inputs, strict=True)
            inputs = [self._apart(value, x) if value in self.program.quantizer_of else x for value, x in pairs]
        if isinstance(op, ops.Quantize) and not op.grid.is_float:
            results = [_rounded(tf.cast(inputs[0], tf.float32), node.op.scale.step, node.op.scale.zero_point, op.grid)]
        elif _is_written_here(op):
            results = [_weighted(op, tf.cast(inputs[0], tf.float32))]
        elif isinstance(op, ops.Weighted) and op.format:
            results = node.op.call(*inputs, kernel=tf.constant(node.op.kernel.values()))
        elif isinstance(op, ops.Mean) and op.exact and not op.masked:
            # Not as a pool, whose result the converter puts on its input's grid.
            results = [tf.reduce_mean(inputs[0], op.axes, keepdims=node.result.rank == node.inputs[0].rank)]
        elif isinstance(op, ops.Pointwise) and is_apart and op.exact and op.function in _WITHOUT_THEIR_OP:
            results = [_WITHOUT_THEIR_OP[op.function](inputs[0])]
        elif op.call:
            results = op.call(*inputs)
        else:
            results = [_piece(node, *inputs)]
        shares_a_grid = isinstance(op, ops.AveragePool | ops.ResizeBilinear)
        return list(map(self._apart, node.outputs, results)) if is_apart and shares_a_grid else results

    def _would_get_other_grids(self, node: Instruction) -> bool:
        """Whether the converter's integer op would round where the model does not, or on another grid."""
        op = node.op
        readers = (reader.op for value in node.outputs for reader in self.program.consumers[value])
        if not isinstance(op, ops.Quantize) and any(isinstance(x, ops.Quantize) and x.grid.is_wide for x in readers):
            return True
        if isinstance(op, ops.Concatenate):
            wanted = {getattr(reader.op, "scale", None) for reader in self.program.consumers[node.result]}
            return len(wanted | set(map(self.program.scale_of, node.inputs))) > 1
        is_safe = isinstance(op, ops.Quantize | ops.Weighted | ops.Move | ops.Merge | ops.Clip)
        return not (is_safe or (op.exact and self._is_for_litert))

    def _apart(self, value: Value, x: Any) -> Any:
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


def _is_written_here(op: ops.Op) -> bool:
    return isinstance(op, ops.Weighted) and op.call is None


def _fake_quant(x: Any, steps: Any, zero_point: int, grid: Grid) -> Any:
    lowest, highest = (np.float32(steps) * np.float32(code - zero_point) for code in (grid.low, grid.high))
    function = getattr(tf.raw_ops, PER_CHANNEL if np.ndim(steps) else PER_TENSOR)
    return function(inputs=x, min=lowest, max=highest, num_bits=grid.bits, narrow_range=grid.narrow)


def _rounded(x: Any, step: float, zero_point: int, grid: Grid) -> Any:
    if not (grid.is_coarse or grid.is_wide):
        return _fake_quant(x, step, zero_point, grid)
    codes = tf.clip_by_value(x / step, grid.low - zero_point, grid.high - zero_point)
    # Of a FakeQuant op with 16 bits, the converter makes a file with wrong results.
    return (tf.floor(codes + 0.5) if grid.is_wide else _fake_quant(codes, 1.0, 0, INT8)) * step


def _kernel(kernel: Weights, shape: tuple[int, ...], index: Any = ...) -> Any:
    """`index` picks one of a stack of matrices."""
    if not isinstance(kernel, QuantizedArray):
        return tf.constant(kernel[index].reshape(shape), tf.float32)
    steps = kernel.channel_steps() if kernel.format.block else kernel.steps
    values = _fake_quant(kernel.values()[index].reshape(shape), steps, 0, kernel.grid)
    # The converter would spread a narrow kernel's range over 8 bits, and so round it again.
    return _fake_quant(values, steps, 0, replace(kernel.grid, bits=BYTE_BITS)) if kernel.grid.is_coarse else values


def _weighted(op: Any, x: Any) -> Any:
    shape = getattr(op.kernel, "codes", op.kernel).shape
    if isinstance(op, ops.Conv):
        return _convolution(op, x, shape)
    if len(shape) == 2:
        return _product(x, _kernel(op.kernel, (1, 1, *shape)), op.bias)
    return tf.stack([_product(x[i], _kernel(op.kernel, (1, 1, *shape[1:]), i), op.bias) for i in range(shape[0])])


def _product(x: Any, kernel: Any, bias: Any) -> Any:
    y = tf.nn.conv2d(x if x.shape.rank == 4 else tf.reshape(x, (-1, 1, 1, kernel.shape[2])), kernel, 1, "VALID")
    y = y if bias is None else tf.nn.bias_add(y, np.float32(bias))
    return y if x.shape.rank == 4 else _reshaped(y, [*_sizes(x)[:-1], kernel.shape[3]])


def _convolution(op: Any, x: Any, shape: tuple[int, ...]) -> Any:
    rank = x.shape.rank
    if op.channels_first:  # A CPU has no such kernels.
        x = tf.transpose(x, [0, *range(2, rank), 1])
    if op.padding != "same" and np.any(op.padding):
        x = tf.pad(x, [(0, 0), *op.padding, (0, 0)])
    ones = (1,) * (4 - rank)
    x, kernel = tf.expand_dims(x, 1) if ones else x, _kernel(op.kernel, (*ones, *shape))
    strides, dilations = [1, *ones, *op.strides, 1], [1, *ones, *op.dilations, 1]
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
    y = y if op.bias is None else tf.nn.bias_add(y, np.float32(op.bias))
    y = tf.squeeze(y, 1) if ones else y
    return tf.transpose(y, [0, rank - 1, *range(1, rank - 1)]) if op.channels_first else y


def _sizes(x: Any) -> list[Any]:
    return [tf.shape(x)[axis] if size is None else size for axis, size in enumerate(x.shape)]


def _reshaped(x: Any, sizes: list[Any]) -> Any:
    fixed = list(map(_fixed, sizes))
    return tf.reshape(x, sizes if fixed.count(-1) > 1 else fixed)


def _fixed(size: Any) -> int:
    return size if isinstance(size, int) else -1


def _piece(node: Instruction, x: Any, like: Any = None) -> Any:
    """An op that lowering makes, for which Keras has no call."""
    match op := node.op:
        case ops.Reshape():
            kept = _sizes(like)[: op.kept] if op.kept else []
            return _reshaped(x, [*kept, *map(_fixed, node.result.shape[op.kept :])])
        case ops.Transpose():
            return tf.transpose(x, op.order)
        case ops.Slice():
            return x[op.key]
        case ops.Sum():
            return tf.reduce_sum(x, op.axes)
        case ops.Affine():
            return x + op.offset
    (batch, *sizes, channels), rank = _sizes(x), len(op.factors)
    channels //= math.prod(op.factors)
    order = [0, *(axis + start for axis in range(1, rank + 1) for start in (0, rank)), 2 * rank + 1]
    if rank == 2 and len(set(op.factors)) == 1:
        return tf.nn.depth_to_space(x, op.factors[0])
    x = tf.transpose(_reshaped(x, [batch, *sizes, *op.factors, channels]), order)
    return _reshaped(x, [batch, *(size * factor for size, factor in zip(sizes, op.factors, strict=True)), channels])
