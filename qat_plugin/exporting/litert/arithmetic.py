"""The LiteRT ops that compute with two tensors, or with one and a few constants."""

from typing import Any

import numpy as np

from qat_plugin.exporting.litert import pointwise
from qat_plugin.exporting.litert.emitting import Emitter, Request
from qat_plugin.exporting.litert.flatbuffer import Tensor
from qat_plugin.exporting.litert.layout import on_result_grid
from qat_plugin.numerics.grid import UINT8, Scale


def plain(name: str, **options: Any) -> Emitter:
    return lambda request: request.builder.op(name, request.inputs, request.shape, request.scale, **options)


def binary(name: str) -> Emitter:
    return lambda request: plain(name, fusedActivationFunction=request.fused)(request)


def extreme(name: str) -> Emitter:
    return lambda request: request.builder.op(name, on_result_grid(request), request.shape, request.scale)


def multiply(request: Request) -> Tensor:
    builder, scale, unit = request.builder, request.scale, request.x.scale.step * request.inputs[1].scale.step
    # Where MUL would overflow, so few products are in range that a grid with a code for each loses nothing.
    own = scale if 127 * unit < 255 * scale.step else Scale(unit, 128)
    x = builder.op("MUL", request.inputs, request.shape, own, fusedActivationFunction=request.fused)
    return pointwise.on_grid(request.worker, builder, x, scale)


def average(request: Request) -> Tensor:
    """On twice the step, the sum has the codes of the average."""
    doubled = request.scale._replace(step=2 * request.scale.step)
    total = request.builder.op("ADD", request.inputs, request.shape, doubled)
    return pointwise.rescale(request.builder, total, 0.5, request.scale)


def _slope_scale(slopes: np.ndarray) -> Scale:
    lowest, highest = min(float(slopes.min()), 0.0), max(float(slopes.max()), 1e-6)
    step, zero_point = UINT8.covering(lowest, highest)
    return Scale(step, round(zero_point))


def prelu(request: Request) -> Tensor:
    slopes = request.node.op.slopes
    scale = _slope_scale(slopes)
    inputs = [request.x, request.builder.codes(scale.code(slopes, UINT8), scale)]
    return request.builder.op("PRELU", inputs, request.shape, request.scale)


def prelu_error(request: Request) -> float:
    """The slopes are rounded to 8 bits too."""
    lowest = request.x.scale.step * request.x.scale.zero_point
    return 1.0 + lowest * _slope_scale(request.node.op.slopes).step / 2 / request.scale.step
