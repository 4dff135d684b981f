"""Any function of one integer value as LiteRT ops.

The function is known only by its result for each input, so it does not matter how the model writes it. A builtin op is
used if the runtime's own kernels, run on every input, give those results; a lookup table does the rest.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from qat_plugin.errors import QATError
from qat_plugin.exporting.devices.table import Device
from qat_plugin.exporting.litert import tables
from qat_plugin.exporting.litert.emitting import Request
from qat_plugin.exporting.litert.flatbuffer import Builder, Kind, Tensor
from qat_plugin.exporting.litert.runtime import run_with_both_kernels
from qat_plugin.exporting.storage import INT8_OFFSET, stored, unstored
from qat_plugin.exporting.worker import Worker
from qat_plugin.ir.ops import Pointwise
from qat_plugin.numerics.qtype import UINT8, QParams
from qat_plugin.planning.targets import LITERT

Emit = Callable[[Builder, Tensor], Tensor]

# Results closer than this share of an 8-bit scale count as equal.
SAME = 0.01


def _every_qvalue(qparams: QParams) -> np.ndarray:
    return np.arange(qparams.storage.low, qparams.storage.high + 1)


def values_of(qparams: QParams) -> np.ndarray:
    return (_every_qvalue(qparams) - qparams.zero_point) * qparams.scale


def _exact_qvalues(values: np.ndarray, qparams: QParams) -> np.ndarray:
    # An exponential can overflow, and infinity clips like any large value.
    with np.errstate(over="ignore"):
        return np.clip(values / qparams.scale + qparams.zero_point, qparams.storage.low, qparams.storage.high)


def apply(
    worker: Worker, builder: Builder, x: Tensor, results: np.ndarray, qparams: QParams, device: Device | None = None
) -> tuple[Tensor, float]:
    """`results` are the function of `values_of(x.qparams)`. Also gives how far an integer value may be off."""
    wanted = _exact_qvalues(results, qparams)
    same = SAME * qparams.storage.levels_in_a_byte_level
    allowed = device.function_error if device else 0.5
    if x.qparams.is_wide or qparams.is_wide:
        candidates = _wide_candidates(values_of(x.qparams), results, qparams)
    else:
        own = _builtins(values_of(x.qparams), qparams, device.lacks if device else ())
        candidates = itertools.chain(_candidates(values_of(x.qparams), results, wanted, qparams), own)
    for values, emit in candidates:
        is_same = np.abs(_exact_qvalues(values, qparams) - wanted).max() < same
        if is_same and (error := _measured_error(worker, emit, x.qparams, wanted)) < allowed + same:
            return emit(builder, x), error if error >= 0.5 + same else 0.0
    in_float = bool(device and device.is_embedded)
    if x.qparams.is_wide:
        return tables.interpolated(builder, x, wanted, qparams, same, in_float), 0.0
    table = np.floor(wanted + 0.5)
    if device is None:
        return tables.entries(builder, builder.qvalues(table, qparams), _positions(builder, x)), 0.0
    return tables.looked_up(builder, x, table, qparams, in_float), 0.0


def _positions(builder: Builder, x: Tensor) -> Tensor:
    """The integer values as int32. CAST gives a CPU the stored integers and a GPU their values, so these agree."""
    stored_zero = QParams(1.0, -INT8_OFFSET)
    values = rescale(builder, x, 1 / x.qparams.scale, QParams(1.0, x.qparams.zero_point))
    values = builder.each("ADD", values, builder.qvalues(x.qparams.zero_point, stored_zero))
    return builder.each("SUB", builder.each("CAST", values, kind="int32"), INT8_OFFSET)


def leaky_relu(
    worker: Worker, builder: Builder, x: Tensor, results: np.ndarray, qparams: QParams, slope: float
) -> Tensor | None:
    """The builtin op, which NPUs have, or None if it is off by one or more with these scales."""

    def emit(builder: Builder, value: Tensor) -> Tensor:
        return builder.op("LEAKY_RELU", [value], value.shape, qparams, alpha=slope)

    if x.qparams.is_wide != qparams.is_wide:
        return None
    error = _measured_error(worker, emit, x.qparams, _exact_qvalues(results, qparams))
    return emit(builder, x) if error < 1 else None


def on_qparams(request: Request, x: Tensor) -> Tensor:
    """With the scale and zero point of the request's result."""
    if x.qparams == request.qparams:
        return x
    return apply(request.worker, request.builder, x, values_of(x.qparams), request.qparams, request.device)[0]


def rescale(builder: Builder, x: Tensor, factor: float, qparams: QParams) -> Tensor:
    """Multiply by a constant. Also replaces QUANTIZE, whose XNNPACK kernel keeps only 8 bits of the scales' ratio."""
    own = QParams(abs(factor) / 127, 0 if qparams.is_wide else 128, qparams.is_wide)
    constant = builder.qvalues(own.qvalue(factor), own)
    return builder.op("MUL", [x, constant], x.shape, qparams)


def clip(builder: Builder, x: Tensor, lowest: int, highest: int) -> Tensor:
    storage = x.qparams.storage
    for name, qvalue, end in (("MAXIMUM", lowest, storage.low), ("MINIMUM", highest, storage.high)):
        if qvalue != end:
            x = builder.op(name, [x, builder.qvalues(qvalue, x.qparams)], x.shape, x.qparams)
    return x


def _candidates(
    x: np.ndarray, y: np.ndarray, qvalues: np.ndarray, qparams: QParams
) -> Iterator[tuple[np.ndarray, Emit]]:
    """Functions that have builtin ops: their values at `x`, and how to write them."""
    yield from _sigmoid_and_tanh(x, qparams, lambda _, value: value)
    sloping = np.flatnonzero((qvalues > qvalues.min()) & (qvalues < qvalues.max()))
    if len(sloping) > 1 and np.ptp(y[sloping]):
        factor, offset = np.polyfit(x[sloping], y[sloping], 1)
        ends = qparams.qvalue([y.min(), y.max()], UINT8)
        clipping = ends != np.sort(qparams.qvalue(factor * x[[0, -1]] + offset, UINT8))
        bounds = np.where(clipping, ends, (0, 255))
        yield (
            np.clip(factor * x + offset, y.min(), y.max()),
            lambda builder, value: clip(builder, _line(builder, value, factor, offset, qparams), *bounds),
        )


def builtin_functions(x: np.ndarray) -> list[tuple[str, np.ndarray, dict[str, Any]]]:
    """The ops that take any ranges: each one's name, its values at `x`, and its options."""
    with np.errstate(all="ignore"):
        near_gelu = x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
        functions: list[tuple[str, np.ndarray, dict[str, Any]]] = [
            ("ABS", np.abs(x), {}),
            ("ELU", np.where(x > 0, x, np.expm1(x)), {}),
            ("EXP", np.exp(x), {}),
            ("GELU", x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))), {}),
            ("GELU", near_gelu, {"approximate": True}),
            ("LOG", np.log(x), {}),
            ("MUL", x * x, {}),
            ("RSQRT", 1 / np.sqrt(x), {}),
        ]
    return [(name, np.nan_to_num(values), options) for name, values, options in functions]


def builtin(builder: Builder, name: str, x: Tensor, kind: Kind, **options: Any) -> Tensor:
    """MUL squares."""
    return builder.op(name, [x, x] if name == "MUL" else [x], x.shape, kind, **options)


def _builtins(x: np.ndarray, qparams: QParams, lacking: Sequence[str]) -> Iterator[tuple[np.ndarray, Emit]]:
    """Each of these candidates is one op that NPUs have, while a table is several ops."""

    def op(name: str, **options: Any) -> Emit:
        return lambda builder, value: builtin(builder, name, value, qparams, **options)

    yield from ((values, op(name, **options)) for name, values, options in builtin_functions(x) if name not in lacking)


def _wide_candidates(x: np.ndarray, y: np.ndarray, qparams: QParams) -> Iterator[tuple[np.ndarray, Emit]]:
    if qparams.is_wide:
        yield from _sigmoid_and_tanh(x, qparams, widened)
    ends = qparams.qvalue([y.min(), y.max()])
    bounds = np.where(ends != qparams.qvalue(x[[0, -1]]), ends, (qparams.storage.low, qparams.storage.high))
    yield (
        np.clip(x, y.min(), y.max()),
        lambda builder, value: clip(builder, builder.each("QUANTIZE", value, kind=qparams), *bounds),
    )


def widened(builder: Builder, x: Tensor) -> Tensor:
    """The same values in 16 bits."""
    return x if x.qparams.is_wide else builder.each("QUANTIZE", x, kind=x.qparams.widened())


def _sigmoid_and_tanh(x: np.ndarray, qparams: QParams, prepare: Emit) -> Iterator[tuple[np.ndarray, Emit]]:
    def op(name: str) -> Emit:
        return lambda builder, value: builder.each(name, prepare(builder, value), kind=qparams)

    for function, name, values in ("sigmoid", "LOGISTIC", 0.5 + 0.5 * np.tanh(x / 2)), ("tanh", "TANH", np.tanh(x)):
        if qparams == LITERT.fixed_qparams(Pointwise(function=function, is_activation=True), qparams.is_wide):
            yield values, op(name)


def _line(builder: Builder, x: Tensor, factor: float, offset: float, qparams: QParams) -> Tensor:
    if abs(offset) < SAME * qparams.scale:
        return rescale(builder, x, factor, qparams)
    # With this scale and zero point the product is exact, so only the sum is rounded.
    zero_point = x.qparams.zero_point if factor > 0 else 255 - x.qparams.zero_point
    x = rescale(builder, x, factor, QParams(x.qparams.scale * abs(factor), zero_point))
    qvalue = np.clip(round(abs(offset) / qparams.scale), 1, 127)
    constant = builder.qvalues(128 + np.sign(offset) * qvalue, QParams(abs(offset) / qvalue, 128))
    return builder.op("ADD", [x, constant], x.shape, qparams)


def _measured_error(worker: Worker, emit: Emit, source: QParams, wanted: np.ndarray) -> float:
    builder = Builder()
    x = builder.tensor((1, len(wanted)), source)
    content = builder.finish({"x": x}, {"y": emit(builder, x)})
    try:
        found = worker.call(run_with_both_kernels, content, stored(_every_qvalue(source), source)[None])
    except QATError:
        # The kernels refuse extreme ratios of scales, and may have damaged the process's memory in doing so.
        worker.stop()
        return np.inf
    return float(np.abs(unstored(np.array(found)) - wanted).max())
