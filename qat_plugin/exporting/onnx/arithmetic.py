"""Emitters of elementwise ops. They keep their inputs' order of axes."""

import math
from collections.abc import Callable

import numpy as np

from qat_plugin.exporting.onnx.builder import Builder, Tensor, plain_order
from qat_plugin.ir.ops import Quantize
from qat_plugin.ir.program import Instruction
from qat_plugin.numerics.qtype import QParams

Emitter = Callable[[Builder, Instruction], Tensor | None]


_FUNCTIONS: dict[str, Callable[[Builder, str], str]] = {
    "sigmoid": lambda builder, x: builder.node("Sigmoid", x),
    "tanh": lambda builder, x: builder.node("Tanh", x),
    "hard_sigmoid": lambda builder, x: builder.node("HardSigmoid", x, alpha=1 / 6, beta=0.5),
    "silu": lambda builder, x: builder.node("Mul", x, _FUNCTIONS["sigmoid"](builder, x)),
    "hard_silu": lambda builder, x: builder.node("Mul", x, _FUNCTIONS["hard_sigmoid"](builder, x)),
    "gelu": lambda builder, x: builder.node("Gelu", x),
    "gelu_tanh": lambda builder, x: builder.node("Gelu", x, approximate="tanh"),
    "cast": lambda _, x: x,
}


def _in_place(builder: Builder, node: Instruction, name: str) -> Tensor:
    return Tensor(name, builder.order_of(node.inputs[0]))


def pointwise(builder: Builder, node: Instruction) -> Tensor | None:
    function = _FUNCTIONS.get(node.op.function)
    return _in_place(builder, node, function(builder, builder.read(node.inputs[0]))) if function else None


def clip(builder: Builder, node: Instruction) -> Tensor:
    x = builder.read(node.inputs[0])
    bounds = node.op.bounds
    if bounds == (0, math.inf):
        x = builder.node("Relu", x)
    elif np.isfinite(bounds).any():
        largest = np.finfo(builder.dtype).max
        x = builder.node("Clip", x, *map(builder.constant, np.clip(bounds, -largest, largest)))
    return _in_place(builder, node, x)


def leaky_relu(builder: Builder, node: Instruction) -> Tensor:
    return _in_place(builder, node, builder.node("LeakyRelu", builder.read(node.inputs[0]), alpha=node.op.slope))


def prelu(builder: Builder, node: Instruction) -> Tensor:
    slopes = builder.broadcast(node.op.slopes, builder.order_of(node.inputs[0]))
    return _in_place(builder, node, builder.node("PRelu", builder.read(node.inputs[0]), slopes))


def affine(builder: Builder, node: Instruction) -> Tensor:
    """Also for a `Line`."""
    op = node.op
    x = builder.read(node.inputs[0])
    operations = [("Sub", getattr(op, "centre", 0), 0), ("Mul", op.factor, 1), ("Add", op.offset, 0)]
    needed = [(op_type, operand) for op_type, operand, neutral in operations if np.any(operand != neutral)]
    for op_type, operand in needed:
        if len(needed) == np.size(operand) == 1 and np.any(operand) and _is_between_qvalues(builder, node):
            # The constant is quantized too, so that the runtime does the op in integers.
            number = float(np.ravel(operand)[0])
            qvalue = builder.constant(1 + np.sign(number), np.uint8)
            constant = builder.node("DequantizeLinear", qvalue, *builder.parameters(QParams(abs(number), 1)))
        else:
            constant = builder.broadcast(operand, builder.order_of(node.inputs[0]))
        x = builder.node(op_type, x, constant)
    return _in_place(builder, node, x)


def _is_between_qvalues(builder: Builder, node: Instruction) -> bool:
    program = builder.program
    reader = program.sole_consumer(node.result)
    is_rounded = reader is not None and isinstance(reader.op, Quantize)
    return builder.in_integers and is_rounded and node.inputs[0] in program.quantizer_of


def merge(op_type: str) -> Emitter:
    def emit(builder: Builder, node: Instruction) -> Tensor:
        order = plain_order(node.result)
        has_one_rank = all(value.rank == node.result.rank for value in node.inputs)
        if has_one_rank:
            order = next((found for found in map(builder.order_of, node.inputs) if found != order), order)
        result, *others = (builder.read(x, order if has_one_rank else plain_order(x)) for x in node.inputs)
        for other in others:
            result = builder.node(op_type, result, other)
        return Tensor(result, order)

    return emit


def norm(builder: Builder, node: Instruction) -> Tensor:
    op = node.op
    order = plain_order(node.result)
    x = builder.read(node.inputs[0], order)
    factor = np.ones(node.result.shape[-1] or 0) if op.factor is None else op.factor
    if op.centres:
        constants = [builder.constant(factor)]
        if op.offset is not None:
            constants.append(builder.constant(op.offset))
        return Tensor(builder.node("LayerNormalization", x, *constants, epsilon=op.epsilon), order)
    # An RMS norm, in the form that both runtimes fuse. ONNX's own op would need their latest releases.
    mean = builder.reduction("ReduceMean", builder.node("Pow", x, builder.constant(2)), [-1], keepdims=True)
    root = builder.node("Sqrt", builder.node("Add", mean, builder.constant(op.epsilon)))
    return Tensor(builder.node("Mul", builder.node("Div", x, root), builder.constant(factor)), order)
