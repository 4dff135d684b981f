"""Write round the faults of LiteRT's GPU accelerator, in the finished ops of a file for a phone.

It takes some ops that it then gets wrong, or crashes on. And it opens no file with a tensor whose shape the interpreter
finds only as it runs.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from qat_plugin.exporting.litert.flatbuffer import Builder, Tensor


def repair_for_gpu(builder: Builder, outputs: Iterable[Tensor]) -> None:
    graph = builder.graph
    written = list(zip(graph.operators, builder.ops(), strict=False))
    read = {index for op in graph.operators for index in op.inputs} | {x.index for x in outputs}
    graph.operators = []
    for op, (name, _, builder.layer, _) in written:
        if name == "PACK" and _packs_sizes(builder, op):
            _as_concatenation(builder, op)
        elif name == "REVERSE_V2":
            _reverse(builder, op)
        else:
            if name in ("SLICE", "TOPK_V2"):
                op.inputs = [_without_free_sizes(builder, builder.tensor_at(op.inputs[0])).index, *op.inputs[1:]]
            graph.operators.append(op)
        # It crashes on a quantized result that nothing reads.
        for x in map(builder.tensor_at, set(op.outputs) - read):
            if x.qparams.scale:
                builder.each("DEQUANTIZE", x, kind="float32")


def _packs_sizes(builder: Builder, op: Any) -> bool:
    first = builder.tensor_at(op.inputs[0])
    return first.kind == "int32" and not first.shape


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
    builder.copy(x.index, same)
    builder.graph.tensors[same.index].shapeSignature = None
    return same
