"""The ops between 16-bit quantizers, as a file for a phone has them: on float tensors, rounded as the model rounds.

LiteRT's GPU accelerator lacks most int16 ops, and computes the others without their scales. On a CPU they run outside
XNNPACK. So only kernels get int16 tensors. A GPU may compute in float16, so constants stay within its normal numbers.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from qat_plugin.exporting.litert import pointwise, tables
from qat_plugin.exporting.litert.emitting import Emitter, Request
from qat_plugin.exporting.litert.flatbuffer import Builder, Tensor
from qat_plugin.ir import ops
from qat_plugin.ir.program import Instruction, Program, Value, multiplies_input
from qat_plugin.numerics.qtype import INT16, QParams

Function = Callable[[Builder, Tensor], Tensor]

_LEAST_NORMAL = float(np.finfo(np.float16).smallest_normal)
# Beyond every score. Twice as much is still a float16.
_FAR = 3e4
_SQUASHING = {"sigmoid": "LOGISTIC", "tanh": "TANH"}
_POWERS: dict[float, Function] = {
    -0.5: lambda builder, x: builder.each("RSQRT", x),
    0.5: lambda builder, x: builder.each("SQRT", x),
    -1.0: lambda builder, x: builder.each("DIV", builder.constant(1, "float32"), x),
}


def whole_op(program: Program, node: Instruction) -> Emitter | None:
    """For an op that is better written on floats as it stands, than as what lowering would make of it."""
    op = node.op
    if isinstance(op, ops.Product) and op.axes[0] == op.axes[1] and _is_in_order(op) and touches_wide(program, node):
        return sum_of_products
    return {ops.Mean: masked_mean, ops.Softmax: softmax}.get(type(op)) if op.masked else None


def _is_in_order(product: ops.Product) -> bool:
    given, _, result = product.axes
    return result == "".join(axis for axis in given if axis in result)


def touches_wide(program: Program, node: Instruction) -> bool:
    """Whether it reads 16-bit values, or computes some."""
    readers = [] if isinstance(node.op, ops.Move) else program.consumers[node.result]
    writes = any(isinstance(reader.op, ops.Quantize) and reader.op.qtype.is_wide for reader in readers)
    return writes or any(is_wide(program, value) for value in node.inputs)


def is_wide(program: Program, value: Value) -> bool:
    qparams = program.qparams_of(value)
    return bool(qparams and qparams.is_wide)


def is_from_a_kernel(program: Program, value: Value) -> bool:
    source = program.producer.get(value)
    return source is not None and multiplies_input(source.op)


def with_constant(builder: Builder, name: str, x: Tensor, values: Any) -> Tensor:
    return builder.each(name, x, builder.constant(values, "float32"))


def times(builder: Builder, x: Tensor, factor: float) -> Tensor:
    """In two steps if the factor is extreme."""
    if factor and not _LEAST_NORMAL <= abs(factor) <= 1 / _LEAST_NORMAL:
        first = 2.0 ** round(math.log2(abs(factor)) / 2)
        x = with_constant(builder, "MUL", x, first)
        factor /= first
    return x if factor == 1 else with_constant(builder, "MUL", x, factor)


def clip(builder: Builder, x: Tensor, lowest: float, highest: float) -> Tensor:
    for name, end in ("MAXIMUM", lowest), ("MINIMUM", highest):
        if math.isfinite(end):
            x = with_constant(builder, name, x, end)
    return x


def rounded(builder: Builder, x: Tensor, scale: float, lowest: int, highest: int) -> Tensor:
    """To a multiple of `scale`, between these two multiples."""
    qvalues = clip(builder, times(builder, x, 1 / scale), lowest, highest)
    return times(builder, builder.each("ROUND", qvalues), scale)


def _line(builder: Builder, x: Tensor, factor: float, offset: float) -> Tensor:
    x = times(builder, x, factor)
    return with_constant(builder, "ADD", x, offset) if offset else x


def function_of(builder: Builder, x: Tensor, source: QParams, results: np.ndarray, qparams: QParams) -> Tensor:
    """`x` has values of `source`, and `results` are the function of each. The caller rounds to `qparams`."""
    tolerance = pointwise.SAME * qparams.storage.levels_in_a_byte_level
    values = pointwise.values_of(source)
    ends = pointwise.values_of(qparams)[[0, -1]]
    wanted = np.clip(results, *ends)
    with np.errstate(all="ignore"):
        for found, emit in _candidates(values, wanted):
            if np.abs(np.clip(found, *ends) - wanted).max() < tolerance * qparams.scale:
                return emit(builder, x)
    qvalues = builder.each("ROUND", times(builder, x, 1 / source.scale))
    if source.is_wide:
        pieces = tables.pieces_of(wanted / qparams.scale, tolerance)
        return times(builder, _interpolated(builder, qvalues, pieces), qparams.scale)
    positions = with_constant(builder, "ADD", qvalues, source.zero_point)
    return tables.entries(builder, builder.constant(wanted, "float32"), positions)


def _interpolated(builder: Builder, qvalues: Tensor, pieces: tables.Pieces) -> Tensor:
    """It counts within a stretch, so that float16 holds each position."""
    each = builder.each
    flat = builder.flattened(qvalues)

    def entries(positions: Tensor, *columns: np.ndarray) -> list[Tensor]:
        whole = each("CAST", positions, kind="int32")
        return [builder.gather(builder.constant(column, "float32"), whole) for column in columns]

    def divided(x: Tensor, width: Tensor) -> tuple[Tensor, Tensor]:
        count = each("FLOOR", each("DIV", x, width))
        return count, each("SUB", x, each("MUL", count, width))

    # Float16 rounds the highest value up, into a stretch of one piece that goes on from the last.
    end = pieces.starts[-1] + pieces.slopes[-1] * pieces.widths[-1]
    widths, firsts, starts, slopes = map(np.append, pieces, (tables.STRETCH, len(pieces.starts), end, 0.0))
    stretch, within = divided(flat, builder.constant(tables.STRETCH, "float32"))
    width, first = entries(with_constant(builder, "SUB", stretch, INT16.low // tables.STRETCH), widths, firsts)
    piece, run = divided(within, width)
    start, slope = entries(each("ADD", first, piece), starts, slopes)
    return builder.reshape(each("ADD", start, each("MUL", slope, run)), qvalues.shape, qvalues)


def _candidates(x: np.ndarray, y: np.ndarray) -> Iterator[tuple[np.ndarray, Function]]:
    """Functions that take a few ops: their values at `x`, and how to write them."""
    yield 0.5 + 0.5 * np.tanh(x / 2), _builtin("LOGISTIC")
    yield np.tanh(x), _builtin("TANH")
    for name, values, options in pointwise.builtin_functions(x):
        yield values, _builtin(name, **options)
    sloping = np.flatnonzero((y > y.min()) & (y < y.max()))
    if len(sloping) < 2:
        return
    ends = sloping[[0, -1]]
    factor, offset = np.polyfit(x[ends], y[ends], 1)
    bounds = float(y.min()), float(y.max())
    yield np.clip(factor * x + offset, *bounds), lambda b, value: clip(b, _line(b, value, factor, offset), *bounds)
    for power in _POWERS:
        yield _power_through(x, y, ends, power)


def _builtin(name: str, **options: Any) -> Function:
    return lambda builder, x: pointwise.builtin(builder, name, x, "float32", **options)


def _power_through(x: np.ndarray, y: np.ndarray, points: np.ndarray, power: float) -> tuple[np.ndarray, Function]:
    """The power of a line that goes through two points. It is zero where `y` starts with zeros, as a norm's does."""
    bases = y[points] ** (1 / power)
    factor = float(np.diff(bases)[0] / np.diff(x[points])[0])
    offset = float(bases[0] - factor * x[points[0]])
    zeros = int(np.argmax(y != 0))
    start = float(x[zeros] - (x[1] - x[0]) / 2)

    def emit(builder: Builder, value: Tensor) -> Tensor:
        result = _POWERS[power](builder, _line(builder, value, factor, offset))
        if not zeros:
            return result
        counts = builder.each("GREATER", value, builder.constant(start, "float32"), kind="bool")
        return builder.each("SELECT_V2", counts, result, builder.constant(0, "float32"))

    return np.where(x > start, (factor * x + offset) ** power, 0.0), emit


def affine(request: Request) -> Tensor:
    builder, op, x = request.builder, request.node.op, request.x
    offset = op.offset - op.centre * op.factor
    for name, values, neutral in ("MUL", op.factor, 1), ("ADD", offset, 0):
        if np.any(values != neutral):
            x = with_constant(builder, name, x, values)
    return x


def average(request: Request) -> Tensor:
    return times(request.builder, request.builder.each("ADD", *request.inputs), 0.5)


def multiply(request: Request) -> Tensor:
    return request.builder.each("MUL", *request.inputs)


def prelu(request: Request) -> Tensor:
    builder, x = request.builder, request.x
    negative = with_constant(builder, "MUL", clip(builder, x, -math.inf, 0), request.node.op.slopes)
    return builder.each("ADD", clip(builder, x, 0, math.inf), negative)


def pad_with(request: Request) -> Tensor:
    builder, op = request.builder, request.node.op
    inputs = [request.x, builder.integers(op.widths), builder.constant(op.constant, "float32")]
    return builder.op("PADV2", inputs, request.shape, "float32")


def sum_of_products(request: Request) -> Tensor:
    builder = request.builder
    given, _, result = request.node.op.axes
    axes = builder.integers([index for index, axis in enumerate(given) if axis not in result])
    keeps_axes = len(request.shape) == len(given)
    return builder.op("SUM", [multiply(request), axes], request.shape, "float32", keepDims=keeps_axes)


def softmax(request: Request) -> Tensor:
    """A GPU has no factor in its op. A mask caps the scores, far above them where it is true and else far below."""
    builder, op = request.builder, request.node.op
    x = times(builder, request.x, op.factor)
    if not op.masked:
        return builder.op("SOFTMAX", [x], x.shape, "float32", beta=1.0)
    caps = _caps(builder, request.inputs[1])
    weights = builder.op("SOFTMAX", [builder.each("MINIMUM", x, caps)], x.shape, "float32", beta=1.0)
    return clip(builder, builder.each("MINIMUM", weights, caps), 0, math.inf) if op.zeros_where_masked else weights


def _caps(builder: Builder, mask: Tensor) -> Tensor:
    if (known := builder.values_of(mask)) is not None:
        return builder.constant(np.where(known, _FAR, -_FAR), "float32")
    mask = mask if mask.kind == "bool" else builder.each("CAST", mask, kind="bool")
    flags = builder.each("CAST", mask, kind="float32")
    return with_constant(builder, "SUB", with_constant(builder, "MUL", flags, 2 * _FAR), _FAR)


def masked_mean(request: Request) -> Tensor:
    """Along a sequence."""
    builder, each = request.builder, request.builder.each
    x, mask = request.inputs
    counts = builder.reshape(each("CAST", mask, kind="float32"), (*mask.shape, 1))
    total = builder.reduce("SUM", each("MUL", x, counts), 1)
    count = clip(builder, builder.reduce("SUM", counts, 1), 1, math.inf)
    return builder.reshape(each("DIV", total, count), request.shape)


def embedding(request: Request) -> Tensor:
    """The table's own integers, times the scale of each row."""
    builder, kernel = request.builder, request.node.op.kernel
    ids, rows = tables.integer_rows(request)
    scales = np.broadcast_to(kernel.scales, (len(kernel.qvalues), 1))
    factors = builder.gather(builder.constant(scales, "float32"), ids)
    return builder.each("MUL", builder.each("DEQUANTIZE", rows, kind="float32"), factors)


def at_an_end(node: Instruction) -> Emitter | None:
    """The float op for a function that most models end with. It spares them a run of the converter."""
    op = node.op
    function = getattr(op, "function", "") if op.exact and node.is_float and len(node.inputs) == 1 else ""
    if isinstance(op, ops.Softmax) and function == "softmax" and op.axes == (node.result.rank - 1,):
        return softmax
    return (lambda request: request.builder.each(_SQUASHING[function], request.x)) if function in _SQUASHING else None
