"""The ops that leave masked values out. LiteRT has none, so they are spelled out in int32."""

import numpy as np

from qat_plugin.exporting.litert import pointwise
from qat_plugin.exporting.litert.emitting import Request
from qat_plugin.exporting.litert.flatbuffer import Tensor
from qat_plugin.exporting.storage import stored

_ONE = 2**15
# The score of a masked position: below every integer value by more than the whole 16-bit range.
_FAR_BELOW = -(2**17)
_BYTE = 256


def mean(request: Request) -> Tensor:
    """Along a sequence."""
    builder, each = request.builder, request.builder.each
    x = pointwise.widened(builder, request.x)
    mask = request.inputs[1]
    counts = each("CAST", builder.reshape(mask, (*mask.shape, 1)), kind="int32")
    total = builder.reduce("SUM", each("MUL", each("CAST", x, kind="int32"), counts), 1)
    count = each("MAXIMUM", builder.reduce("SUM", counts, 1), 1)
    found = each("CAST", _quotient(request, total, count), kind=x.qparams)
    return builder.reshape(each("QUANTIZE", found, kind=request.qparams), request.shape)


def mean_error(request: Request) -> float:
    return 1.0 + request.x.qparams.widened().scale / request.qparams.scale


def softmax(request: Request) -> Tensor:
    builder, each = request.builder, request.builder.each
    op, qparams = request.node.op, request.qparams
    x, mask = request.inputs
    axis = len(request.shape) - 1
    mask = mask if mask.kind == "bool" else each("CAST", mask, kind="bool")

    def powers(count: int, stride: int, positions: Tensor) -> Tensor:
        table = np.round(_ONE * np.exp(-op.factor * x.qparams.scale * stride * np.arange(count + 1)))
        table[-1] = 0
        return builder.gather(builder.integers(table), each("MINIMUM", positions, count))

    scores = each("SELECT_V2", mask, each("CAST", x, kind="int32"), _FAR_BELOW)
    gaps = each("SUB", builder.reduce("REDUCE_MAX", scores, axis), scores)
    if x.qparams.is_wide:
        high = powers(_BYTE, _BYTE, each("FLOOR_DIV", gaps, _BYTE))
        low = powers(_BYTE, 1, each("FLOOR_MOD", gaps, _BYTE))
        weights = _quotient(request, each("MUL", high, low), builder.integers(_ONE))
    else:
        weights = powers(_BYTE, 1, gaps)
    scaled = each("MUL", weights, round(1 / qparams.scale))
    qvalues = _quotient(request, scaled, builder.reduce("SUM", weights, axis))
    if op.zeros_where_masked:
        qvalues = each("SELECT_V2", mask, qvalues, 0)
    clipped = each("MINIMUM", qvalues, qparams.storage.high)
    shifted = each("ADD", clipped, int(stored(0, qparams)))
    return each("CAST", shifted, kind=qparams)


def _quotient(request: Request, total: Tensor, count: Tensor) -> Tensor:
    """To the nearest whole number."""
    each = request.builder.each
    return each("FLOOR_DIV", each("ADD", total, each("FLOOR_DIV", count, 2)), count)
