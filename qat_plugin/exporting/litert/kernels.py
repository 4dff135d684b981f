"""Convolutions and dense layers as LiteRT ops. All convolutions there are two-dimensional."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from qat_plugin.exporting.integer_kernel import IntegerKernel
from qat_plugin.exporting.litert.flatbuffer import Builder, Scale, Value
from qat_plugin.exporting.signature import Shape
from qat_plugin.frontend.graph import Node
from qat_plugin.numerics.bias import bias_codes, steps_that_hold
from qat_plugin.numerics.padding import dilated
from qat_plugin.planning.forms import stock_name

OPS = {
    "Dense": "FULLY_CONNECTED",
    "Conv1D": "CONV_2D",
    "Conv2D": "CONV_2D",
    "DepthwiseConv1D": "DEPTHWISE_CONV_2D",
    "DepthwiseConv2D": "DEPTHWISE_CONV_2D",
    "Conv1DTranspose": "TRANSPOSE_CONV",
    "Conv2DTranspose": "TRANSPOSE_CONV",
}
# TRANSPOSE_CONV has no int4 kernel. DEPTHWISE_CONV_2D has few weights to save on, and its int4 kernel is very slow.
_PACKABLE = "FULLY_CONNECTED", "CONV_2D"
_GROUPED_VERSION, _INT4_VERSION, _FUSED_TRANSPOSED_VERSION, _PER_CHANNEL_DENSE_VERSION = 6, 7, 4, 12
_LARGEST_MULTIPLIER = 255.0


def can_pack(wrapper: Any) -> bool:
    return wrapper.grid.bits <= 4 and OPS[stock_name(wrapper.layer)] in _PACKABLE


def as_image(shape: Shape) -> Shape:
    return shape if len(shape) == 4 else (shape[0], 1, *shape[1:])


def pair(sizes: int | Sequence[int], rank: int) -> tuple[int, ...]:
    """For height and width, in a tensor of this rank."""
    return (1, *((sizes,) * (rank - 2) if isinstance(sizes, int) else sizes))[-2:]


def window(padding: str, strides: Sequence[int]) -> dict[str, int]:
    return {"padding": getattr(schema.Padding, padding.upper()), "strideH": strides[0], "strideW": strides[1]}


def weighted(
    builder: Builder, node: Node, x: Value, shape: Shape, scale: Scale, *, fused: int, padding: str, pack: bool
) -> Value:
    layer, kernel = node.op.layer, IntegerKernel.of(node.op, x.scale.step)
    name, codes = OPS[stock_name(layer)], kernel.codes
    steps, bias_steps = _within_reach(kernel.steps, x, scale)
    if not node.op.per_channel:
        steps, bias_steps = steps[:1], bias_steps[:1]
    options: dict[str, Any] = {"fusedActivationFunction": fused, "version": _INT4_VERSION if pack else 0}

    def constants(arranged: np.ndarray, axis: int = 0) -> list[Value]:
        return [
            builder.name(builder.weights(arranged, steps, axis, pack=pack), f"{node.name}/kernel"),
            builder.name(builder.weights(kernel.bias, bias_steps, 0), f"{node.name}/bias"),
        ]

    # XNNPACK takes int4 weights in a dense layer only, so a 1x1 convolution is faster as one.
    is_pointwise = x.shape[:-1] == shape[:-1] and codes.shape == (*[1] * (codes.ndim - 2), x.shape[-1], shape[-1])
    if name == "FULLY_CONNECTED" or (pack and is_pointwise):
        options |= {"version": _PER_CHANNEL_DENSE_VERSION, "keepNumDims": True}
        return builder.op(
            "FULLY_CONNECTED", [x, *constants(codes.reshape(codes.shape[-2:]).T)], shape, scale, **options
        )

    rank, gaps = len(shape), pair(layer.dilation_rate, len(shape))
    codes = codes if rank == 4 else codes[None]
    if padding == "causal":
        widths = [(0, 0), ((layer.kernel_size[0] - 1) * gaps[1], 0), (0, 0)]
        x, padding = pad(builder, x, widths), "valid"
    x, result = builder.reshape(x, as_image(x.shape)), as_image(shape)
    options |= window(padding, pair(layer.strides, rank))
    if name == "TRANSPOSE_CONV":
        # It has no dilation, so the gaps become zeros.
        weights, bias = constants(dilated(codes, gaps).transpose(2, 0, 1, 3))
        inputs = [_shape_tensor(builder, x, result), weights, x, bias]
        options["version"] = _FUSED_TRANSPOSED_VERSION if fused else 0
    else:
        options |= {"dilationHFactor": gaps[0], "dilationWFactor": gaps[1]}
        if name == "CONV_2D":
            inputs = [x, *constants(codes.transpose(3, 0, 1, 2))]
            options["version"] = max(options["version"], _GROUPED_VERSION if layer.groups > 1 else 0)
        else:
            inputs = [x, *constants(codes.reshape(1, *codes.shape[:2], -1), 3)]
            options["depthMultiplier"] = layer.depth_multiplier
    return builder.reshape(builder.op(name, inputs, result, scale, **options), shape)


def _within_reach(steps: np.ndarray, x: Value, scale: Scale) -> tuple[np.ndarray, np.ndarray]:
    """The steps to store for a kernel and its bias.

    XNNPACK aborts where one unit of the sum is 256 codes of the result or more, as before a ReLU that never fires.
    There every sum but zero saturates, and it does so on a smaller step too.
    """
    steps = np.minimum(steps, _LARGEST_MULTIPLIER * scale.step / x.scale.step).astype(np.float32)
    return steps, steps * np.float32(x.scale.step)


def pad(builder: Builder, x: Value, widths: Any) -> Value:
    shape = tuple(size and size + sum(both) for size, both in zip(x.shape, widths, strict=True))
    return builder.op("PAD", [x, builder.integers(widths)], shape, x.scale)


def affine(builder: Builder, x: Value, factors: np.ndarray, offsets: np.ndarray, scale: Scale, fused: int) -> Value:
    """`x * factors + offsets`, with arrays in the shape of one example.

    MUL and ADD would round the constants to 8 bits. A depthwise 1x1 convolution keeps them in its steps and bias.
    """
    while factors.ndim > 1 and (factors == factors[0]).all() and (offsets == offsets[0]).all():
        factors, offsets = factors[0], offsets[0]
    factors, offsets = factors.ravel(), offsets.ravel()
    wanted = np.where(factors == 0, 1.0, np.abs(factors) / 127)
    steps = steps_that_hold(offsets, wanted, x.scale.step, factors == 0)
    codes = np.round(factors / steps).astype(np.int8).reshape(1, 1, 1, -1)
    bias = bias_codes(offsets, steps, x.scale.step)[0]
    steps, bias_steps = _within_reach(steps, x, scale)
    constants = builder.weights(codes, steps, 3), builder.weights(bias, bias_steps, 0)
    rows = math.prod(size or 1 for size in x.shape[1:]) // len(factors)
    shape = x.shape if x.shape[3:] == factors.shape else (x.shape[0], 1, rows, len(factors))
    options = {**window("valid", (1, 1)), "depthMultiplier": 1, "fusedActivationFunction": fused}
    result = builder.op("DEPTHWISE_CONV_2D", [builder.reshape(x, shape), *constants], shape, scale, **options)
    return builder.reshape(result, x.shape)


def _shape_tensor(builder: Builder, x: Value, shape: Shape) -> Value:
    if shape[0] is not None:
        return builder.integers(shape)
    sizes = builder.op("SHAPE", [x], (4,), "int32", outType=schema.TensorType.INT32)
    batch = builder.op("GATHER", [sizes, builder.integers([0])], (1,), "int32")
    return builder.op("CONCATENATION", [batch, builder.integers(shape[1:])], (4,), "int32")
