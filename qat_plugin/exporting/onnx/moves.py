"""Emitters of the ops that move, pick or average values."""

import math

import numpy as np

from qat_plugin.exporting.onnx.arithmetic import Emitter
from qat_plugin.exporting.onnx.builder import Builder, Order, Tensor, channels_first_order, plain_order
from qat_plugin.exporting.onnx.fusion import hidden
from qat_plugin.exporting.onnx.quantized import padding_attributes
from qat_plugin.ir.program import Instruction

# Outside these ratios of the input's scale to the result's, the runtime's integer mean may refuse to run.
_MEAN_RATIOS = 2.0**-12, 2.0**8
_FAR = 2**31 - 1


def _without(order: Order, dropped: set[int]) -> Order:
    """The order of what is left of a tensor that loses some axes."""
    left = sorted(set(order) - dropped)
    return tuple(left.index(axis) for axis in order if axis in left)


def identity(builder: Builder, node: Instruction) -> Tensor:
    return Tensor(builder.read(node.inputs[0]), builder.order_of(node.inputs[0]))


def transpose(builder: Builder, node: Instruction) -> Tensor:
    name, order = identity(builder, node)
    return Tensor(name, tuple(map(node.op.order.index, order)))


def reshape(builder: Builder, node: Instruction) -> Tensor | None:
    value, like = node.inputs[0], node.inputs[-1]
    kept = node.op.kept
    shape = node.result.shape
    if shape[kept:].count(None) > 1:
        return None
    # Where only axes of size one are out of place, the values are in order already.
    order = builder.order_of(value)
    others = [axis for axis in order if value.shape[axis] != 1]
    is_in_order = others == sorted(others) and order[:kept] == tuple(range(kept))
    x = builder.read(value, None if is_in_order else plain_order(value))
    # A 1x1 image most likely goes to a convolution, so it gets its channels first.
    is_pixel = len(shape) > 2 and kept <= 1 and set(shape[1:-1]) == {1}
    order = channels_first_order(node.result, not is_pixel)
    sizes = [shape[axis] or (0 if axis < kept else -1) for axis in order]
    if like is value:
        return Tensor(builder.node("Reshape", x, builder.integers(sizes)), order)
    leading = builder.node("Shape", builder.read(like, plain_order(like)), end=kept)
    rest = [builder.integers(sizes[kept:])] if sizes[kept:] else []
    return Tensor(builder.node("Reshape", x, builder.node("Concat", leading, *rest, axis=0)), order)


def pad(builder: Builder, node: Instruction) -> Tensor:
    x, order = identity(builder, node)
    widths = np.transpose([node.op.widths[axis] for axis in order]).ravel().tolist()
    return Tensor(builder.node("Pad", x, builder.integers(widths)), order)


def strided_slice(builder: Builder, node: Instruction) -> Tensor | None:
    if node.op.new_axes:
        return None
    x, order = identity(builder, node)
    spans = []
    for axis, part in enumerate(node.op.key):
        part = part if isinstance(part, slice) else slice(part, part + 1 or None)
        if part != slice(None):
            step = part.step or 1
            open_start, open_stop = (0, _FAR) if step > 0 else (-1, -_FAR)
            start = open_start if part.start is None else part.start
            stop = open_stop if part.stop is None else part.stop
            spans.append((start, stop, order.index(axis), step))
    x = builder.node("Slice", x, *map(builder.integers, zip(*spans, strict=True))) if spans else x
    if dropped := {axis for axis, part in enumerate(node.op.key) if isinstance(part, int)}:
        x = builder.node("Squeeze", x, builder.integers(sorted(map(order.index, dropped))))
    return Tensor(x, _without(order, dropped))


def concatenate(builder: Builder, node: Instruction) -> Tensor:
    plain = plain_order(node.result)
    order = next((found for found in map(builder.order_of, node.inputs) if found != plain), plain)
    parts = [builder.read(value, order) for value in node.inputs]
    return Tensor(builder.node("Concat", *parts, axis=order.index(node.op.axis)), order)


def depth_to_space(builder: Builder, node: Instruction) -> Tensor:
    value = node.inputs[0]
    factors = node.op.factors
    rank = len(factors)
    shape = node.result.shape
    x = builder.read(value, plain_order(value))
    if None in shape[1:]:
        grown = builder.node("Mul", builder.node("Shape", x), builder.integers([1, *factors, 1]))
        sizes = builder.node("Div", grown, builder.integers([1] * (rank + 1) + [math.prod(factors)]))
    else:
        sizes = builder.integers([size or 0 for size in shape])
    order = [0, *(axis + start for axis in range(1, rank + 1) for start in (0, rank)), 2 * rank + 1]
    x = builder.node("Reshape", x, builder.integers([0] * (rank + 1) + [*factors, shape[-1] or 0]))
    x = builder.node("Transpose", builder.requantized(value, x), perm=order)
    return Tensor(builder.node("Reshape", builder.requantized(value, x), sizes), plain_order(value))


def pool(op_type: str) -> Emitter:
    def emit(builder: Builder, node: Instruction) -> Tensor | None:
        op = node.op
        padding = padding_attributes(node)
        # The runtime would work out negative padding.
        if "auto_pad" in padding and np.less(op.window, op.strides).any():
            return None
        order = channels_first_order(node.result, op.channels_first)
        x = builder.read(node.inputs[0], order)
        return Tensor(builder.node(op_type, x, kernel_shape=op.window, strides=op.strides, **padding), order)

    return emit


def resize(**attributes: str) -> Emitter:
    def emit(builder: Builder, node: Instruction) -> Tensor | None:
        if node.op.factors is None:
            return None
        order = channels_first_order(node.result, node.op.channels_first)
        inputs = builder.read(node.inputs[0], order), "", builder.constant([1, 1, *node.op.factors], np.float32)
        return Tensor(builder.node("Resize", *inputs, **attributes), order)

    return emit


def reduction(op_type: str, global_pool: str = "") -> Emitter:
    """Uses `global_pool` where it fits, since the runtimes have integer kernels only for that."""

    def emit(builder: Builder, node: Instruction) -> Tensor:
        value, axes = node.inputs[0], node.op.axes
        keeps_axes = node.result.rank == value.rank
        others = [axis for axis in range(value.rank) if axis not in axes]
        if global_pool and keeps_axes and axes and len(others) == 2 and others[0] == 0:
            order = (*others, *sorted(axes))
            x = builder.read(value, order)
            if not _has_safe_scale_ratio(builder, node):
                x = hidden(builder, x)
            return Tensor(builder.node(global_pool, x), order)
        x, order = identity(builder, node)
        places = sorted(map(order.index, axes))
        x = builder.reduction(op_type, x, places, keepdims=keeps_axes)
        return Tensor(x, order if keeps_axes else _without(order, set(axes)))

    return emit


def _has_safe_scale_ratio(builder: Builder, node: Instruction) -> bool:
    program = builder.program
    reader = program.sole_consumer(node.result)
    read = program.qparams_of(node.inputs[0])
    written = program.qparams_of(reader.result) if reader else None
    if not (builder.in_integers and read and written):
        return True
    return _MEAN_RATIOS[0] < read.scale / written.scale < _MEAN_RATIOS[1]
