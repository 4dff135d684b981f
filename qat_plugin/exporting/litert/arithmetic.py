"""The LiteRT ops that compute with two tensors, or with one and a few constants."""

from typing import Any

from qat_plugin.exporting.litert import pointwise
from qat_plugin.exporting.litert.emitting import Emitter, Request
from qat_plugin.exporting.litert.flatbuffer import Tensor
from qat_plugin.exporting.litert.layout import on_result_grid
from qat_plugin.numerics.qtype import INT16, UINT8, Scale

# How many 16-bit codes the runtime's interpolated exp may be off.
_INTERPOLATED_EXP = 8.0


def plain(name: str, **options: Any) -> Emitter:
    return lambda request: request.builder.op(name, request.inputs, request.shape, request.scale, **options)


def binary(name: str) -> Emitter:
    return lambda request: plain(name, fusedActivationFunction=request.fused)(request)


def extreme(name: str) -> Emitter:
    return lambda request: request.builder.op(name, on_result_grid(request), request.shape, request.scale)


def multiply(request: Request) -> Tensor:
    builder, scale, unit = request.builder, request.scale, request.x.scale.step * request.inputs[1].scale.step
    # Where MUL would overflow, so few products are in range that a grid with a code for each loses nothing.
    own = scale if scale.is_wide or 127 * unit < 255 * scale.step else Scale(unit, 128)
    x = builder.op("MUL", request.inputs, request.shape, own, fusedActivationFunction=request.fused)
    return pointwise.on_grid(request.worker, builder, x, scale)


def average(request: Request) -> Tensor:
    """Add on a grid of twice the step, where the sum has the average's codes, and then halve."""
    doubled = request.scale._replace(step=2 * request.scale.step)
    total = request.builder.op("ADD", request.inputs, request.shape, doubled)
    return pointwise.rescale(request.builder, total, 0.5, request.scale)


def softmax(request: Request) -> Tensor:
    return plain("SOFTMAX", beta=request.node.op.factor)(request)


def softmax_error(request: Request) -> float:
    """In 16 bits, each exponential comes from a table that ends at e^-10, and may be one code off."""
    return _INTERPOLATED_EXP + 1.5 * (request.shape[-1] or 0) if request.scale.is_wide else 1.0


def _slope_scale(request: Request) -> Scale:
    slopes = request.node.op.slopes
    lowest, highest = min(float(slopes.min()), 0.0), max(float(slopes.max()), 1e-6)
    if request.scale.is_wide:
        return Scale(max(highest, -lowest) / INT16.high, 0, True)
    step, zero_point = UINT8.covering(lowest, highest)
    return Scale(step, round(zero_point))


def prelu(request: Request) -> Tensor:
    builder, x, scale = request.builder, request.x, _slope_scale(request)
    slopes = builder.codes(scale.code(request.node.op.slopes), scale)
    if not scale.is_wide:
        return builder.op("PRELU", [x, slopes], request.shape, request.scale)
    below = builder.op("MUL", [pointwise.clip(builder, x, INT16.low, 0), slopes], request.shape, request.scale)
    return builder.op("ADD", [pointwise.clip(builder, x, 0, INT16.high), below], request.shape, request.scale)


def prelu_error(request: Request) -> float:
    """The slopes are rounded too."""
    lowest = -pointwise.values_of(request.x.scale)[0]
    return 1.0 + lowest * _slope_scale(request).step / 2 / request.scale.step
