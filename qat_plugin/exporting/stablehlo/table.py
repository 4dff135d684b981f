"""From ops to StableHLO's.

Kernels, and ops that only move values, work on quantized types. The others are written as StableHLO defines them on
such types: between a dequantize and a quantize.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from qat_plugin.exporting.stablehlo.builder import FLOAT, Builder, Tensor, channel_type, integers, margins
from qat_plugin.ir import ops
from qat_plugin.ir.program import Instruction
from qat_plugin.lowering.padding import padding_if_same
from qat_plugin.numerics.formats import QuantizedArray

Emitter = Callable[[Builder, Instruction, list[Tensor]], Tensor]


def _is_depthwise(node: Instruction) -> bool:
    return isinstance(node.op, ops.Conv) and node.op.groups == node.inputs[0].shape[-1] != 1


def _kernel(builder: Builder, node: Instruction, x: Tensor, name: str, **fields: Any) -> Tensor:
    op, shape = node.op, node.result.shape
    if not isinstance(op.kernel, QuantizedArray):
        kernel = builder.floats(op.kernel)
    else:
        kernel = builder.weights(op.kernel, f"i8<{op.kernel.qtype.low}:{op.kernel.qtype.high}>")
    # Sums of 16-bit integers may overflow int32.
    if not (isinstance(op.bias, QuantizedArray) and "<i8" in x.element):
        bias = op.bias.values() if isinstance(op.bias, QuantizedArray) else op.bias
        sums = builder.op(name, [builder.floats(x), builder.floats(kernel)], shape, FLOAT, **fields)
        return sums if bias is None else builder.each("add", sums, bias)
    if _is_depthwise(node):
        # IREE reads a depthwise kernel as if it had the type of the sums, and computes nonsense from int8.
        x, kernel = (builder.as_type(each, each.element.replace("<i8", "<i32")) for each in (x, kernel))
    element = channel_type("i32", op.bias.channel_scales(), len(shape) - 1)
    sums = builder.op(name, [x, kernel], shape, element, **fields)
    return builder.op("add", [sums, builder.spread(builder.weights(op.bias, "i32"), shape, element)], shape, element)


def _dense(builder: Builder, node: Instruction, inputs: list[Tensor]) -> Tensor:
    axes = f"lhs_contracting_dimensions = [{node.result.rank - 1}], rhs_contracting_dimensions = [0]"
    return _kernel(builder, node, inputs[0], "dot_general", dot_dimension_numbers=f"#stablehlo.dot<{axes}>")


def _convolution(builder: Builder, node: Instruction, inputs: list[Tensor]) -> Tensor:
    op, (x,) = node.op, inputs
    around = np.array(padding_if_same(node) if op.padding == "same" else op.padding)
    if _is_depthwise(node) and around.any():
        # The convolution itself pads only int8.
        x = _padded(builder, x, [(0, 0), *around.tolist(), (0, 0)])
        around = np.zeros_like(around)
    axes = ", ".join(map(str, range(len(op.strides))))
    fields = {
        "dimension_numbers": f"#stablehlo.conv<[b, {axes}, f]x[{axes}, i, o]->[b, {axes}, f]>",
        "window_strides": integers(op.strides),
        "padding": margins(around),
        "rhs_dilation": integers(op.dilations),
        "feature_group_count": f"{op.groups} : i64",
        "batch_group_count": "1 : i64",
    }
    return _kernel(builder, node, x, "convolution", **fields)


def _pool(builder: Builder, node: Instruction, inputs: list[Tensor]) -> Tensor:
    op, (x,), shape = node.op, inputs, node.result.shape
    around = padding_if_same(node) if op.padding == "same" else [(0, 0)] * len(op.window)
    fields = {
        "window_dimensions": integers([1, *op.window, 1]),
        "window_strides": integers([1, *op.strides, 1]),
        "padding": margins([(0, 0), *(around or ()), (0, 0)]),
    }
    if isinstance(op, ops.MaxPool):
        return builder.fold("reduce_window", "maximum", x, shape, **fields)
    ones = builder.spread(builder.floats(1), x.shape)
    return builder.each("divide", *(builder.fold("reduce_window", "add", each, shape, **fields) for each in (x, ones)))


def _reduced(builder: Builder, how: str, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """The axes stay, with a size of one."""
    kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
    result = builder.fold("reduce", how, x, kept, dimensions=integers(axes))
    return builder.reshape(result, [1 if axis in axes else size for axis, size in enumerate(x.shape)])


def _reduction(builder: Builder, node: Instruction, inputs: list[Tensor]) -> Tensor:
    op, (x,) = node.op, inputs
    result = _reduced(builder, "maximum" if isinstance(op, ops.Max) else "add", x, op.axes)
    if isinstance(op, ops.Mean):
        result = builder.each("divide", result, math.prod(x.shape[axis] for axis in op.axes))
    return builder.reshape(result, node.result.shape)


def _softmax(builder: Builder, node: Instruction, inputs: list[Tensor]) -> Tensor:
    op, each = node.op, builder.each
    x = each("multiply", inputs[0], op.factor)
    x = each("subtract", x, _reduced(builder, "maximum", x, op.axes))
    powers = each("exponential", x)
    total = _reduced(builder, "add", powers, op.axes)
    return each("divide", powers, total) if op.function == "softmax" else each("subtract", x, each("log", total))


def _merge(name: str) -> Emitter:
    """StableHLO's own add of quantized types rounds each operand, which the model does not."""
    return lambda builder, _, inputs: functools.reduce(functools.partial(builder.each, name), inputs)


def _line(builder: Builder, node: Instruction, inputs: list[Tensor]) -> Tensor:
    op, each = node.op, builder.each
    x = each("subtract", inputs[0], op.centre) if np.any(getattr(op, "centre", 0)) else inputs[0]
    return each("add", each("multiply", x, op.factor), op.offset)


def clamp(builder: Builder, x: Tensor, lowest: float, highest: float) -> Tensor:
    return builder.each("clamp", lowest, x, highest)


def _leaky(builder: Builder, x: Tensor, slopes: Any) -> Tensor:
    each = builder.each
    return each("add", each("maximum", x, 0), each("multiply", each("minimum", x, 0), slopes))


def _hard_sigmoid(builder: Builder, x: Tensor) -> Tensor:
    return builder.each("divide", clamp(builder, builder.each("add", x, 3), 0, 6), 6)


def _padded(builder: Builder, x: Tensor, widths: Any) -> Tensor:
    before, after = zip(*widths, strict=True)
    shape = np.sum([before, x.shape, after], 0).tolist()
    fields = {"edge_padding_low": before, "edge_padding_high": after, "interior_padding": [0] * len(before)}
    zero = builder.as_type(builder.floats(0), x.element)
    return builder.op("pad", [x, zero], shape, x.element, **{k: integers(v) for k, v in fields.items()})


def _slice(builder: Builder, node: Instruction, inputs: list[Tensor]) -> Tensor:
    (x,) = inputs
    parts = (part if isinstance(part, slice) else slice(part, part + 1 or None) for part in node.op.key)
    picked = [range(size)[part] for size, part in zip(x.shape, parts, strict=True)]
    fields = {
        "start_indices": integers([min(each) for each in picked]),
        "limit_indices": integers([max(each) + 1 for each in picked]),
        "strides": integers([abs(each.step) for each in picked]),
    }
    x = builder.op("slice", [x], list(map(len, picked)), x.element, **fields)
    if backwards := [axis for axis, each in enumerate(picked) if each.step < 0]:
        x = builder.op("reverse", [builder.floats(x)], x.shape, FLOAT, dimensions=integers(backwards))
    return builder.reshape(x, node.result.shape)


def _concatenate(builder: Builder, node: Instruction, inputs: list[Tensor]) -> Tensor:
    parts = inputs if len({x.element for x in inputs}) == 1 else list(map(builder.floats, inputs))
    return builder.op("concatenate", parts, node.result.shape, parts[0].element, dimension=f"{node.op.axis} : i64")


def _transpose(builder: Builder, node: Instruction, inputs: list[Tensor]) -> Tensor:
    return builder.op("transpose", inputs, node.result.shape, inputs[0].element, permutation=integers(node.op.order))


_ROWS: dict[type, Emitter] = {
    ops.MatMul: _dense,
    ops.Conv: _convolution,
    ops.Add: _merge("add"),
    ops.Subtract: _merge("subtract"),
    ops.Multiply: _merge("multiply"),
    ops.Maximum: _merge("maximum"),
    ops.Minimum: _merge("minimum"),
    ops.Affine: _line,
    ops.Line: _line,
    ops.Clip: lambda builder, node, inputs: clamp(builder, inputs[0], *node.op.bounds),
    ops.LeakyRelu: lambda builder, node, inputs: _leaky(builder, inputs[0], node.op.slope),
    ops.PRelu: lambda builder, node, inputs: _leaky(builder, inputs[0], node.op.slopes),
    ops.Softmax: _softmax,
    ops.AveragePool: _pool,
    ops.MaxPool: _pool,
    ops.Mean: _reduction,
    ops.Sum: _reduction,
    ops.Max: _reduction,
    ops.Concatenate: _concatenate,
    ops.Pad: lambda builder, node, inputs: _padded(builder, inputs[0], node.op.widths),
    ops.Reshape: lambda builder, node, inputs: builder.reshape(inputs[0], node.result.shape),
    ops.Slice: _slice,
    ops.Transpose: _transpose,
}
_FUNCTIONS: dict[str, Callable[[Builder, Tensor], Tensor]] = {
    "sigmoid": lambda builder, x: builder.each("logistic", x),
    "tanh": lambda builder, x: builder.each("tanh", x),
    "silu": lambda builder, x: builder.each("multiply", x, builder.each("logistic", x)),
    "hard_sigmoid": _hard_sigmoid,
    "hard_silu": lambda builder, x: builder.each("multiply", x, _hard_sigmoid(builder, x)),
}


def emitter_of(op: ops.Op) -> Emitter | None:
    if not op.exact or op.masked or (isinstance(op, ops.MatMul) and op.bare):
        return None
    if type(op) is ops.Pointwise and (function := _FUNCTIONS.get(op.function)):
        return lambda builder, _, inputs: function(builder, inputs[0])
    return _ROWS.get(type(op))
