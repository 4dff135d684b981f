"""The LiteRT ops that compute with two tensors, or with one and a few constants."""

from typing import Any

import numpy as np

from qat_plugin.exporting.litert import pointwise
from qat_plugin.exporting.litert.emitting import Emitter, Request
from qat_plugin.exporting.litert.flatbuffer import Tensor
from qat_plugin.exporting.litert.layout import on_result_qparams
from qat_plugin.numerics.qtype import INT16, UINT8, QParams

# How far the runtime's interpolated exp may be off, in 16-bit integer values.
_INTERPOLATED_EXP = 8.0


def plain(name: str, **options: Any) -> Emitter:
    return lambda request: request.builder.op(name, request.inputs, request.shape, request.qparams, **options)


def binary(name: str) -> Emitter:
    return lambda request: plain(name, fusedActivationFunction=request.fused)(request)


def extreme(name: str) -> Emitter:
    return lambda request: request.builder.op(name, on_result_qparams(request), request.shape, request.qparams)


def multiply(request: Request) -> Tensor:
    builder, qparams = request.builder, request.qparams
    unit = request.x.qparams.scale * request.inputs[1].qparams.scale
    # Where MUL would overflow, so few products are in range that each can have an integer value of its own.
    fits = qparams.is_wide or 127 * unit < 255 * qparams.scale
    own = qparams if fits else QParams(unit, 128)
    x = builder.op("MUL", request.inputs, request.shape, own, fusedActivationFunction=request.fused)
    return pointwise.on_qparams(request, x)


def average(request: Request) -> Tensor:
    """Add with twice the scale, so that the sum has the average's integer values, and then halve."""
    doubled = request.qparams._replace(scale=2 * request.qparams.scale)
    total = request.builder.op("ADD", request.inputs, request.shape, doubled)
    return pointwise.rescale(request.builder, total, 0.5, request.qparams)


def softmax(request: Request) -> Tensor:
    """A GPU has no factor in its op, so for a phone that goes into the scale of the same integers."""
    builder, x, factor = request.builder, request.x, request.node.op.factor
    if request.device is None and factor != 1:
        x = pointwise.rescale(builder, x, factor, x.qparams._replace(scale=x.qparams.scale * factor))
        factor = 1.0
    return builder.op("SOFTMAX", [x], request.shape, request.qparams, beta=factor)


def softmax_error(request: Request) -> float:
    """In 16 bits, each exponential comes from a table that ends at e^-10, and may be off by one."""
    return _INTERPOLATED_EXP + 1.5 * (request.shape[-1] or 0) if request.qparams.is_wide else 1.0


def _slope_qparams(request: Request) -> QParams:
    slopes = request.node.op.slopes
    lowest = min(float(slopes.min()), 0.0)
    highest = max(float(slopes.max()), 1e-6)
    if request.qparams.is_wide:
        return QParams(max(highest, -lowest) / INT16.high, 0, True)
    scale, zero_point = UINT8.covering(lowest, highest)
    return QParams(scale, round(zero_point))


def prelu(request: Request) -> Tensor:
    """The builtin op has no 16 bits, and a GPU's takes only a slope for each channel."""
    builder, x = request.builder, request.x
    qparams = _slope_qparams(request)
    qvalues = qparams.qvalue(request.node.op.slopes)
    rows = np.broadcast_to(qvalues, (*np.shape(qvalues)[:-1], x.shape[-1] or 1)).reshape(-1, x.shape[-1] or 1)
    is_by_channel = bool(np.all(rows == rows[0]))
    slopes = builder.qvalues(rows[0] if is_by_channel and not request.device else qvalues, qparams)
    if not qparams.is_wide and (request.device or is_by_channel):
        return builder.op("PRELU", [x, slopes], request.shape, request.qparams)
    storage, zero = x.qparams.storage, x.qparams.zero_point
    negative = pointwise.clip(builder, x, storage.low, zero)
    scaled = builder.op("MUL", [negative, slopes], request.shape, request.qparams)
    positive = pointwise.clip(builder, x, zero, storage.high)
    return builder.op("ADD", [positive, scaled], request.shape, request.qparams)


def prelu_error(request: Request) -> float:
    """The slopes are rounded too."""
    lowest = -pointwise.values_of(request.x.qparams)[0]
    return 1.0 + lowest * _slope_qparams(request).scale / 2 / request.qparams.scale
