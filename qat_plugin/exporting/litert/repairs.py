"""Write round the faults of LiteRT's GPU accelerator, in the finished ops of a file for a phone.

It lacks two kinds of reshape, and takes some ops that it then gets wrong or crashes on. And it opens no file with a
tensor whose shape the interpreter finds only as it runs.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from qat_plugin.exporting.litert.flatbuffer import Builder, Tensor
from qat_plugin.ir.program import Shape

_ARITHMETIC = "ADD", "DIV", "MAXIMUM", "MINIMUM", "MUL", "POW", "SQUARED_DIFFERENCE", "SUB"


def repair_for_gpu(builder: Builder, outputs: Iterable[Tensor]) -> None:
    graph = builder.graph
    written = list(zip(graph.operators, builder.ops(), strict=False))
    read = {index for op in graph.operators for index in op.inputs} | {x.index for x in outputs}
    graph.operators = []
    for op, own in written:
        builder.layer = own.layer
        # It crashes on a quantized result that nothing reads.
        unread = [x for x in map(builder.tensor_at, op.outputs) if x.index not in read and x.qparams.scale]
        _write(builder, own.name, op)
        for x in unread:
            builder.each("DEQUANTIZE", x, kind="float32")


def _write(builder: Builder, name: str, op: Any) -> None:
    x, result = builder.tensor_at(op.inputs[0]), builder.tensor_at(op.outputs[0])
    rank = len(result.shape)
    options = op.builtinOptions
    if name in ("PAD", "RESHAPE") and x.qparams.is_wide:
        _on_floats(builder, name, op)
    elif name == "CONV_2D" and _only_skips_pixels(builder, op):
        _after_skipping(builder, op)
    elif name == "TRANSPOSE_CONV" and options.padding == schema.Padding.SAME:
        _cropped_afterwards(builder, op)
    elif name == "PACK" and x.kind == "int32" and not x.shape:
        _as_concatenation(builder, op)
    elif name == "UNPACK" and x.kind == "int32" and len(x.shape) == 1:
        # As the concatenation, these are worked out before the file runs.
        for place, index in enumerate(op.outputs):
            builder.op_into("GATHER", [x, builder.integers(place)], [builder.tensor_at(index)])
    elif name in ("EXPAND_DIMS", "SQUEEZE") and result.shape.count(None) < 2:
        builder.copy(x, result)
    elif name == "REVERSE_V2":
        _reverse(builder, op)
    elif name in ("SLICE", "TOPK_V2"):
        op.inputs = [_without_free_sizes(builder, x).index, *op.inputs[1:]]
        builder.graph.operators.append(op)
    elif name in ("MIRROR_PAD", "PAD", "PADV2") and rank < 4 and not (rank == 3 and result.shape[0] == 1):
        # It pads only one example of a batch of sequences.
        _on_more_axes(builder, op, 4, lambda widths: np.pad(widths, [(4 - rank, 0), (0, 0)]))
    elif name == "CUMSUM" and (options.exclusive or options.reverse) and rank < 5:
        # It ignores both options, and leaves an op with five axes to the CPU.
        _on_more_axes(builder, op, 5, lambda axis: axis % rank - rank)
    elif name in _ARITHMETIC and rank in (2, 3) and any(_varies_by_example(builder, each, rank) for each in op.inputs):
        _on_more_axes(builder, op, 4)
    else:
        builder.graph.operators.append(op)


def _on_floats(builder: Builder, name: str, op: Any) -> None:
    """It takes the moves around a kernel of 16 bits, and garbles int16 values."""
    x, result = builder.tensor_at(op.inputs[0]), builder.tensor_at(op.outputs[0])
    moved = builder.tensor(result.shape, "float32")
    op.inputs, op.outputs = [builder.each("DEQUANTIZE", x, kind="float32").index, *op.inputs[1:]], [moved.index]
    builder.set_opcode(builder.graph, op, name)
    _write(builder, name, op)
    builder.op_into("QUANTIZE", [moved], [result])


def _only_skips_pixels(builder: Builder, op: Any) -> bool:
    """Whether it is an int8 convolution of one tap with strides, which the accelerator ignores."""
    x, kernel = map(builder.tensor_at, op.inputs[:2])
    is_int8 = bool(x.qparams.scale) and not x.qparams.is_wide and kernel.kind != "int4"
    options = op.builtinOptions
    return is_int8 and kernel.shape[1:3] == (1, 1) and options.strideH * options.strideW > 1


def _after_skipping(builder: Builder, op: Any) -> None:
    """A depthwise convolution picks the pixels. XNNPACK has that, and neither a pool nor a slice that would."""
    x, result = builder.tensor_at(op.inputs[0]), builder.tensor_at(op.outputs[0])
    options, channels = op.builtinOptions, x.shape[-1] or 0
    ones = builder.weights(np.ones((1, 1, 1, channels), "int8"), np.ones(1), 3)
    zeros = builder.weights(np.zeros(channels, "int32"), np.array([x.qparams.scale]), 0)
    shape = (*result.shape[:-1], channels)
    strides = {"strideH": options.strideH, "strideW": options.strideW}
    picked = builder.op("DEPTHWISE_CONV_2D", [x, ones, zeros], shape, x.kind, depthMultiplier=1, **strides)
    options.strideH = options.strideW = 1
    op.inputs = [picked.index, *op.inputs[1:]]
    builder.graph.operators.append(op)


def _cropped_afterwards(builder: Builder, op: Any) -> None:
    """It pads wrongly where a stride does not divide the input's size."""
    kernel, x = map(builder.tensor_at, op.inputs[1:3])
    result, options = builder.tensor_at(op.outputs[0]), op.builtinOptions
    strides = np.array([options.strideH, options.strideW])
    if None in result.shape or x.qparams.is_wide or not np.any(x.shape[1:3] % strides):
        builder.graph.operators.append(op)
        return
    surplus = np.array([0, *np.maximum(kernel.shape[1:3] - strides, 0), 0])
    whole = builder.tensor(tuple((result.shape + surplus).tolist()), result.kind)
    options.padding = schema.Padding.VALID
    op.inputs, op.outputs = [builder.integers(whole.shape).index, *op.inputs[1:]], [whole.index]
    builder.graph.operators.append(op)
    builder.op_into("SLICE", [whole, builder.integers(surplus // 2), builder.integers(result.shape)], [result])


def _varies_by_example(builder: Builder, index: int, rank: int) -> bool:
    """Whether it is a constant whose first axis is the batch's, which the accelerator takes for another."""
    x = builder.tensor_at(index)
    return builder.is_constant(x) and len(x.shape) == rank and x.shape[0] != 1


def _on_more_axes(builder: Builder, op: Any, rank: int, setting: Callable[[np.ndarray], Any] | None = None) -> None:
    """Put the op between reshapes that add axes in front. `setting` adapts a second input that names axes."""

    def longer(x: Tensor) -> Shape:
        return (*[1] * (rank - len(x.shape)), *x.shape)

    inputs = list(map(builder.tensor_at, op.inputs))
    result = builder.tensor_at(op.outputs[0])
    if setting:
        values = builder.values_of(inputs[1])
        if values is None:
            builder.graph.operators.append(op)
            return
        inputs[1] = builder.integers(setting(values))
    for place, x in enumerate(inputs[:1] if setting else inputs):
        inputs[place] = builder.reshape(x, longer(x))
    own = builder.tensor(longer(result), result.kind)
    op.inputs, op.outputs = [x.index for x in inputs], [own.index]
    builder.graph.operators.append(op)
    builder.copy(own, result)


def _as_concatenation(builder: Builder, op: Any) -> None:
    """The interpreter works that out before it runs, and so knows the shape that these sizes make."""
    parts = [builder.reshape(builder.tensor_at(index), (1,)) for index in op.inputs]
    builder.op_into("CONCATENATION", parts, [builder.tensor_at(op.outputs[0])], axis=0)


def _reverse(builder: Builder, op: Any) -> None:
    """It mixes up the channels of a reversed last axis, so that is gathered."""
    x, axes = map(builder.tensor_at, op.inputs)
    last = len(x.shape) - 1
    reversed_axes = builder.values_of(axes)
    if reversed_axes is None or list(reversed_axes.ravel() % len(x.shape)) != [last]:
        builder.graph.operators.append(op)
        return
    results = [builder.tensor_at(op.outputs[0])]
    if size := x.shape[last]:
        builder.op_into("GATHER", [x, builder.integers(np.arange(size)[::-1])], results, axis=last)
        return
    zeros, every_axis = builder.integers([0] * len(x.shape)), 2 ** len(x.shape) - 1
    inputs = [x, zeros, zeros, builder.integers([1] * last + [-1])]
    builder.op_into("STRIDED_SLICE", inputs, results, beginMask=every_axis, endMask=every_axis)


def _without_free_sizes(builder: Builder, x: Tensor) -> Tensor:
    """A copy that declares none, for the ops that would put off their result's shape. It is resized all the same."""
    if None not in x.shape:
        return x
    same = builder.tensor(x.shape, x.kind)
    builder.copy(x, same)
    builder.graph.tensors[same.index].shapeSignature = None
    return same
