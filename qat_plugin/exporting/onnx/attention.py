"""Emitters of products and softmaxes, in the form that TensorRT fuses into one kernel of attention."""

import numpy as np
from onnx import TensorProto

from qat_plugin.exporting.onnx.builder import Builder, Tensor, plain_order
from qat_plugin.ir import ops
from qat_plugin.ir.attention import passes_on
from qat_plugin.ir.program import Instruction, Value

# In float32, the value that Keras's softmax uses. In float16, one that leaves room to add a score.
_MASKED_SCORE: dict[type, float] = {np.float32: -1e9, np.float16: -3e4}


def product(builder: Builder, node: Instruction) -> Tensor | None:
    """As one MatMul, if each side has one axis of its own and they sum over one."""
    if not _is_one_matmul(node.op):
        return None
    attention = next((each for each in builder.attentions if node in (each.scores, each.result)), None)
    operands = list(zip(node.inputs, node.op.axes[:2], strict=True))
    result = node.op.axes[2]
    if attention and node is attention.scores and _has_the_keys_first(builder, node):
        operands.reverse()
    (left, first), (right, second) = operands
    stack = [x for x in first if x in second and x in result]
    summed = [x for x in first if x not in result]
    rows = [x for x in first if x not in second]
    columns = [x for x in second if x not in first]
    if attention and node is attention.scores:
        stack.sort(key=result.index)

    def read(value: Value, axes: str, last: list[str]) -> str:
        order = tuple(map(axes.index, stack + last))
        return builder.read(value, order, as_qvalues=True if attention else None)

    name = ""
    if attention:
        # TensorRT's log is read by these names.
        tag = builder.name("scores" if node is attention.scores else "attended")
        name = f"{tag}/{attention.result.name}"
    x = builder.node("MatMul", read(left, first, rows + summed), read(right, second, summed + columns), name=name)
    if node in builder.empty_rows:
        x = builder.node("Where", builder.empty_rows[node], x, builder.constant(0))
    return Tensor(x, tuple(map(result.index, stack + rows + columns)))


def _is_one_matmul(op: ops.Product) -> bool:
    first, second, result = map(set, op.axes)
    return op.exact and len(first - second) == len(second - first) == len(first - result) == 1


def _has_the_keys_first(builder: Builder, scores: Instruction) -> bool:
    reader = builder.program.sole_consumer(scores.result)
    first, _, result = scores.op.axes
    key_axis = reader.op.order[-1] if reader and isinstance(reader.op, ops.Transpose) else -1
    return result[key_axis] in first


def softmax(builder: Builder, node: Instruction) -> Tensor | None:
    op = node.op
    order = plain_order(node.result)
    if len(op.axes) > 1:
        return None
    x = builder.read(node.inputs[0], order)
    x = x if op.factor == 1 else builder.node("Mul", x, builder.constant(op.factor))
    if op.masked:
        mask = builder.read(node.inputs[1], plain_order(node.inputs[1]))
        mask = mask if node.inputs[1].dtype == "bool" else builder.once("Cast", mask, to=TensorProto.BOOL)
        x = builder.node("Where", mask, x, builder.constant(_MASKED_SCORE[builder.dtype]))
    x = builder.node("Softmax" if op.function == "softmax" else "LogSoftmax", x, axis=op.axes[0])
    if not (op.masked and op.zeros_where_masked):
        return Tensor(x, order)
    if (reader := _only_product_of(builder, node.result)) is None:
        return Tensor(builder.node("Where", mask, x, builder.constant(0)), order)
    # Only a row without any key needs the zeros. Here they would keep TensorRT from fusing.
    counts = builder.once("ReduceSum", builder.once("Cast", mask, to=TensorProto.FLOAT), builder.integers([-1]))
    builder.empty_rows[reader] = builder.once("Greater", counts, builder.constant(0, np.float32))
    return Tensor(x, order)


def _only_product_of(builder: Builder, value: Value) -> Instruction | None:
    """The one reader, if it is a MatMul that takes `value` first and as it is."""
    reader = builder.program.sole_consumer(value)
    if reader and passes_on(reader.op):
        return _only_product_of(builder, reader.result)
    if not (reader and isinstance(reader.op, ops.Product) and _is_one_matmul(reader.op) and reader.inputs[0] is value):
        return None
    first, second, result = reader.op.axes
    return reader if first[-1] not in result and first[-2] not in second else None
