"""Compute a program's instructions in TensorFlow.

An op that still has its Keras call is computed by that call. Quantizers and plain kernels are written in the form that
the file's reader wants, so each reader has a subclass.
"""

import abc
import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from qat_plugin.ir import ops
from qat_plugin.ir.program import Instruction, Program
from qat_plugin.lowering.kernels import plain_kernels
from qat_plugin.lowering.transposed import without_transposed


class Emitter(abc.ABC):
    """`options` are those of `plain_kernels`."""

    def __init__(self, program: Program, **options: bool) -> None:
        self.program = without_transposed(plain_kernels(program, **options), weight_only_too=True)

    def compute(self, node: Instruction, inputs: list[Any]) -> list[Any]:
        op = node.op
        is_integer_quantizer = isinstance(op, ops.Quantize) and not op.qtype.is_float
        if is_integer_quantizer or op.call is None:
            return [self.emit(node, *inputs)]
        if isinstance(op, ops.Weighted) and op.format:
            return node.op.call(*inputs, kernel=tf.constant(node.op.kernel.values()))
        return op.call(*inputs)

    def emit(self, node: Instruction, x: Any, like: Any = None) -> Any:
        """A quantizer, or an op that lowering made. A reshape reads `like` for its sizes."""
        x = tf.cast(x, tf.float32)
        match op := node.op:
            case ops.Quantize():
                return self.quantize(node, x)
            case ops.Conv(channels_first=True):
                # A CPU has no channels-first kernels.
                last = x.shape.rank - 1
                y = self.convolve(node, tf.transpose(x, [0, *range(2, last + 1), 1]))
                return tf.transpose(y, [0, last, *range(1, last)])
            case ops.Conv():
                return self.convolve(node, x)
            case ops.Weighted():
                *stack, _, _ = kernel_shape(op)
                if not stack:
                    return self.matmul(node, x, ...)
                return tf.stack([self.matmul(node, x[index], index) for index in range(stack[0])])
            case ops.Reshape():
                kept = sizes_of(like)[: op.kept] if op.kept else []
                return reshape(x, [*kept, *map(_static, node.result.shape[op.kept :])])
            case ops.Transpose():
                return tf.transpose(x, op.order)
            case ops.Slice():
                return x[op.key]
            case ops.Sum():
                return tf.reduce_sum(x, op.axes)
            case ops.Affine():
                return x + op.offset
            case ops.DepthToSpace():
                return self.depth_to_space(x, op.factors)
        raise NotImplementedError(f"{type(op).__name__} has neither a Keras call nor a form in TensorFlow.")

    @abc.abstractmethod
    def quantize(self, node: Instruction, x: Any) -> Any:
        """Round `x` to the quantizer's levels."""

    @abc.abstractmethod
    def convolve(self, node: Instruction, x: Any) -> Any:
        """With its padding and its bias. `x` and the result are channels last, whatever the op says."""

    @abc.abstractmethod
    def matmul(self, node: Instruction, x: Any, index: Any) -> Any:
        """With its bias. `index` picks one of a stack of matrices, and is `...` for a kernel that is one matrix."""

    def depth_to_space(self, x: Any, factors: Sequence[int]) -> Any:
        batch, *sizes, channels = sizes_of(x)
        rank = len(factors)
        channels //= math.prod(factors)
        x = self.reshape_examples(x, batch, [*sizes, *factors, channels])
        # Each spatial axis is followed by its factor.
        interleaved = [axis + start for axis in range(1, rank + 1) for start in (0, rank)]
        x = tf.transpose(x, [0, *interleaved, 2 * rank + 1])
        larger = [size * factor for size, factor in zip(sizes, factors, strict=True)]
        return self.reshape_examples(x, batch, [*larger, channels])

    def reshape_examples(self, x: Any, batch: Any, sizes: list[Any]) -> Any:
        """`sizes` are those after the batch axis."""
        return reshape(x, [batch, *sizes])


def kernel_shape(op: Any) -> tuple[int, ...]:
    """Of a kernel in float or in integers."""
    return getattr(op.kernel, "qvalues", op.kernel).shape


def sizes_of(x: Any) -> list[Any]:
    """Numbers, and a tensor for each free size."""
    return [tf.shape(x)[axis] if size is None else size for axis, size in enumerate(x.shape)]


def reshape(x: Any, sizes: list[Any]) -> Any:
    """With a constant shape, unless more than one size is free."""
    static = list(map(_static, sizes))
    return tf.reshape(x, sizes if static.count(-1) > 1 else static)


def _static(size: Any) -> int:
    return size if isinstance(size, int) else -1
