"""Convolutions and dense layers as LiteRT ops. All convolutions there are two-dimensional."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from qat_plugin.exporting.devices.table import Fault, has_fault
from qat_plugin.exporting.litert.emitting import Request
from qat_plugin.exporting.litert.flatbuffer import Builder, Tensor
from qat_plugin.ir import ops
from qat_plugin.ir.program import Shape
from qat_plugin.lowering.biases import integer_bias, scales_that_hold
from qat_plugin.lowering.padding import padding_if_same
from qat_plugin.numerics.padding import dilated
from qat_plugin.numerics.qtype import INT16, INT32, QParams

_LARGEST_MULTIPLIER = 255.0
_ALL = slice(None)


def can_pack(op: ops.Op) -> bool:
    """TRANSPOSE_CONV has no int4 kernel. That of DEPTHWISE_CONV_2D is very slow, and would save little."""
    has_int4_kernel = isinstance(op, ops.MatMul) or (isinstance(op, ops.Conv) and not op.depthwise)
    return has_int4_kernel and op.format.type.packs  # type: ignore[attr-defined]


def as_image(shape: Shape) -> Shape:
    return shape if len(shape) == 4 else (shape[0], 1, *shape[1:])


def pair(sizes: Sequence[int]) -> tuple[int, ...]:
    """As (height, width). A 1D size gets a height of one."""
    return (1, *sizes)[-2:]


def window(padding: str, strides: Sequence[int]) -> dict[str, int]:
    return {"padding": getattr(schema.Padding, padding.upper()), "strideH": strides[0], "strideW": strides[1]}


def _constants(request: Request, arranged: np.ndarray, axis: int = 0, channels: slice = _ALL) -> list[Tensor]:
    """The kernel, in the op's own layout, and the bias. `arranged` has only these of the result's `channels`."""
    builder, node, op = request.builder, request.node, request.node.op
    scales = op.kernel.scales.ravel()
    scales, bias_scales = _capped_scales(scales[channels] if len(scales) > 1 else scales, request.x, request.qparams)
    # The input may have been widened since the bias was rounded.
    finer = round(float(op.bias.scales.ravel()[0] / op.kernel.scales.ravel()[0]) / request.x.qparams.scale)
    bias = op.bias.qvalues.astype(np.int64) * finer
    bias = bias.astype(_sum_type(request, bias))[channels]
    return [
        builder.name(builder.weights(arranged, scales, axis, pack=request.packs), f"{node.name}/kernel"),
        builder.name(builder.weights(bias, bias_scales, 0), f"{node.name}/bias"),
    ]


def _sum_type(request: Request, bias: np.ndarray) -> type:
    """The bias's type, which sets the accumulator's. On 16-bit inputs, int32 is several times as fast as int64."""
    op = request.node.op
    if not request.x.qparams.is_wide:
        return np.int32
    magnitudes = np.abs(op.kernel.qvalues.astype(int)).reshape(-1, len(bias))
    largest = magnitudes.sum(0) * -INT16.low + np.abs(bias)
    has_int32 = isinstance(op, ops.MatMul) or (isinstance(op, ops.Conv) and op.groups == 1 and not op.depthwise)
    return np.int32 if has_int32 and largest.max() <= INT32.high else np.int64


def _is_packed_or_wide(request: Request) -> bool:
    return request.packs or request.qparams.is_wide


def pointwise_convolution(
    builder: Builder, x: Tensor, constants: list[Tensor], shape: Shape, qparams: QParams, fused: int = 0
) -> Tensor:
    """A dense layer of fixed sizes, as a 1x1 convolution."""
    units, *_, depth = constants[0].shape
    count = math.prod(size or 1 for size in shape[:-1])
    inputs = [builder.reshape(x, (1, 1, count, depth)), *constants]
    options = {"fusedActivationFunction": fused, **window("valid", (1, 1))}
    return builder.reshape(builder.op("CONV_2D", inputs, (1, 1, count, units), qparams, **options), shape)


def dense(request: Request) -> Tensor:
    builder = request.builder
    qvalues = request.node.op.kernel.qvalues
    rows = qvalues.reshape(qvalues.shape[-2:]).T
    if _is_packed_or_wide(request) and has_fault(request.device, Fault.DENSE):
        constants = _constants(request, rows[:, None, None])
        return pointwise_convolution(builder, request.x, constants, request.shape, request.qparams, request.fused)
    inputs = [request.x, *_constants(request, rows)]
    options = {"keepNumDims": len(request.shape) != 2, "fusedActivationFunction": request.fused}
    return request.builder.op("FULLY_CONNECTED", inputs, request.shape, request.qparams, **options)


def _gpu_ignores_groups(request: Request) -> bool:
    """It does in an int8 convolution of one tap."""
    op = request.node.op
    is_int8 = not (request.packs or request.qparams.is_wide)
    is_plain = op.is_one_to_one if op.depthwise else op.groups == 1
    return request.device is None and is_int8 and not is_plain and set(op.kernel.qvalues.shape[:-2]) == {1}


def convolution(request: Request) -> Tensor:
    builder, op, x = request.builder, request.node.op, request.x
    qvalues = op.kernel.qvalues
    is_padded = op.padding != "same" and np.any(op.padding)
    # XNNPACK takes int4 weights in a dense layer only, so a 1x1 convolution is faster as one.
    is_pointwise = not is_padded and {*qvalues.shape[:-2], *op.strides, op.groups} == {1}
    if request.packs and is_pointwise and request.device is None:
        return dense(request)
    is_same = op.padding == "same" or (is_padded and op.padding == padding_if_same(request.node))
    padding = "same" if is_same else "valid"
    if op.depthwise and _gpu_ignores_groups(request):
        # A second tap, of zeros, reads the padding at the end.
        qvalues = np.concatenate([qvalues, np.zeros_like(qvalues)], -3)
        op = replace(op, dilations=(1,) * len(op.dilations))
        padding = "same"
    if is_padded and not is_same:
        x = pad(builder, x, [(0, 0), *op.padding, (0, 0)])
    if qvalues.ndim != 4:
        qvalues = qvalues[None]
    image, shape = as_image(x.shape), as_image(request.shape)
    strides, gaps = pair(op.strides), pair(op.dilations)
    if has_fault(request.device, Fault.ROW):
        # With gaps, a 1x1 kernel would count as a row too.
        gaps = tuple(gap if size > 1 else 1 for gap, size in zip(gaps, qvalues.shape, strict=False))
        if image[1] == qvalues.shape[0] == 1 < qvalues.shape[1]:
            image, shape = _as_column(image), _as_column(shape)
            qvalues, strides, gaps = qvalues.swapaxes(0, 1), strides[::-1], gaps[::-1]
    options = {"dilationHFactor": gaps[0], "dilationWFactor": gaps[1], **window(padding, strides)}
    options["fusedActivationFunction"] = request.fused
    result = _convolved(request, builder.reshape(x, image), qvalues, shape, options)
    return builder.reshape(result, request.shape)


def _as_column(row: Shape) -> Shape:
    batch, _, length, channels = row
    return batch, length, 1, channels


def _convolved(request: Request, x: Tensor, qvalues: np.ndarray, shape: Shape, options: dict[str, int]) -> Tensor:
    builder, op, qparams = request.builder, request.node.op, request.qparams
    count = qvalues.shape[-1] // op.groups
    if op.depthwise:
        inputs = [x, *_constants(request, qvalues.transpose(2, 0, 1, 3), 3)]
        return builder.op("DEPTHWISE_CONV_2D", inputs, shape, qparams, depthMultiplier=count, **options)
    filters = qvalues.transpose(3, 0, 1, 2)
    is_faulty = op.groups > 1 and _is_packed_or_wide(request) and has_fault(request.device, Fault.GROUPS)
    if not (is_faulty or _gpu_ignores_groups(request)):
        return builder.op("CONV_2D", [x, *_constants(request, filters)], shape, qparams, **options)
    parts = [builder.tensor((*x.shape[:-1], filters.shape[-1]), x.kind) for _ in range(op.groups)]
    builder.op_into("SPLIT", [builder.integers(3), x], parts, numSplits=op.groups)
    results = []
    for index, part in enumerate(parts):
        channels = slice(index * count, (index + 1) * count)
        constants = _constants(request, filters[channels], channels=channels)
        results.append(builder.op("CONV_2D", [part, *constants], (*shape[:-1], count), qparams, **options))
    return builder.op("CONCATENATION", results, shape, qparams, axis=3)


def transposed(request: Request) -> Tensor:
    builder, op = request.builder, request.node.op
    qvalues = op.kernel.qvalues
    x = builder.reshape(request.x, as_image(request.x.shape))
    # TRANSPOSE_CONV has no dilation, so the kernel's gaps are filled with zeros.
    qvalues = dilated(qvalues if qvalues.ndim == 4 else qvalues[None], pair(op.dilations))
    kernel, bias = _constants(request, qvalues.transpose(3, 0, 1, 2))
    inputs = [builder.integers(as_image(request.shape)), kernel, x, bias]
    options = {"fusedActivationFunction": request.fused, **window(op.padding, pair(op.strides))}
    result = builder.op("TRANSPOSE_CONV", inputs, as_image(request.shape), request.qparams, **options)
    return builder.reshape(result, request.shape)


def rounding_error(request: Request) -> float:
    """Outside XNNPACK, a sum is rounded once when it is multiplied and again when it is shifted."""
    op = request.node.op
    multiplier = request.x.qparams.scale * float(op.kernel.scales.max()) / request.qparams.scale
    # A bias that is not per channel is rounded in the file but not in the model, which adds error.
    return min(0.5 + multiplier * (1 if op.has_channel_bias else 1.5), 1.0)


def _capped_scales(scales: np.ndarray, x: Tensor, qparams: QParams) -> tuple[np.ndarray, np.ndarray]:
    """The scales to store for a kernel and its bias.

    XNNPACK aborts where one unit of the sum is 256 or more units of the result, as before a ReLU that never fires.
    There every sum but zero saturates, and it does so with a smaller scale too.
    """
    scales = np.minimum(scales, _LARGEST_MULTIPLIER * qparams.scale / x.qparams.scale).astype(np.float32)
    return scales, scales * np.float32(x.qparams.scale)


def pad(builder: Builder, x: Tensor, widths: Any) -> Tensor:
    shape = tuple(size and size + sum(both) for size, both in zip(x.shape, widths, strict=True))
    return builder.op("PAD", [x, builder.integers(widths)], shape, x.qparams)


def affine(request: Request) -> Tensor:
    """MUL and ADD would round the constants to 8 bits. A 1x1 depthwise convolution has them as scales and bias."""
    builder, op = request.builder, request.node.op
    x, qparams = request.x, request.qparams
    factor = np.asarray(op.factor, float)
    example_shape = [1, *(size or 1 for size in x.shape[1:])]
    factors = np.broadcast_to(factor, example_shape)[0]
    offsets = np.broadcast_to(op.offset - op.centre * factor, example_shape)[0]
    while factors.ndim > 1 and (factors == factors[0]).all() and (offsets == offsets[0]).all():
        factors, offsets = factors[0], offsets[0]
    factors, offsets = factors.ravel(), offsets.ravel()
    wanted = np.where(factors == 0, 1.0, np.abs(factors) / 127)
    scales = scales_that_hold(offsets, wanted, x.qparams.scale, factors == 0)
    qvalues = np.round(factors / scales).astype(np.int8).reshape(1, 1, 1, -1)
    bias_dtype = np.int64 if qparams.is_wide else np.int32
    bias = integer_bias(offsets, scales, x.qparams.scale).qvalues.astype(bias_dtype)
    scales, bias_scales = _capped_scales(scales, x, qparams)
    constants = builder.weights(qvalues, scales, 3), builder.weights(bias, bias_scales, 0)
    rows = None if None in x.shape[1:] else math.prod(example_shape) // len(factors)
    shape = x.shape if x.shape[3:] == factors.shape else (x.shape[0], 1, rows, len(factors))
    options = {**window("valid", (1, 1)), "depthMultiplier": 1, "fusedActivationFunction": request.fused}
    result = builder.op("DEPTHWISE_CONV_2D", [builder.reshape(x, shape), *constants], shape, qparams, **options)
    return builder.reshape(result, x.shape)


def affine_error(request: Request) -> float:
    """The offset is rounded to a 127th of the factor times the input's scale."""
    return 0.5 + request.x.qparams.scale * float(np.abs(request.node.op.factor).max()) / 127 / request.qparams.scale
