"""Any function of one code as LiteRT ops.

The function is known only by its result for each code, so it does not matter how the model spells it. A builtin op is
used if the runtime's own kernels, run on every code, give those results; a lookup table does the rest.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from qat_plugin.errors import QATError
from qat_plugin.exporting.devices.table import Device
from qat_plugin.exporting.litert import tables
from qat_plugin.exporting.litert.flatbuffer import Builder, Tensor
from qat_plugin.exporting.litert.runtime import run_with_both_kernels
from qat_plugin.exporting.storage import stored, unstored
from qat_plugin.exporting.worker import Worker
from qat_plugin.ir.ops import Pointwise
from qat_plugin.numerics.qtype import UINT8, Scale
from qat_plugin.planning.targets import LITERT

Emit = Callable[[Builder, Tensor], Tensor]

# Results closer than this many 8-bit steps count as equal.
_SAME = 0.01


def _every_code(scale: Scale) -> np.ndarray:
    return np.arange(scale.storage.low, scale.storage.high + 1)


def values_of(scale: Scale) -> np.ndarray:
    return (_every_code(scale) - scale.zero_point) * scale.step


def _exact_codes(values: np.ndarray, scale: Scale) -> np.ndarray:
    # An exponential can overflow, and infinity clips like any large value.
    with np.errstate(over="ignore"):
        return np.clip(values / scale.step + scale.zero_point, scale.storage.low, scale.storage.high)


def apply(
    worker: Worker, builder: Builder, x: Tensor, results: np.ndarray, scale: Scale, device: Device | None = None
) -> tuple[Tensor, float]:
    """`results` are the function of `values_of(x.scale)`. Also gives how many steps a code may be off."""
    wanted, same = _exact_codes(results, scale), _SAME * scale.storage.steps_in_a_byte_step
    allowed = device.function_error if device else 0.5
    if x.scale.is_wide or scale.is_wide:
        candidates = _wide_candidates(values_of(x.scale), results, scale)
    else:
        own = _builtins(values_of(x.scale), scale, device.lacks if device else ())
        candidates = itertools.chain(_candidates(values_of(x.scale), results, wanted, scale), own)
    for values, emit in candidates:
        is_same = np.abs(_exact_codes(values, scale) - wanted).max() < same
        if is_same and (error := _measured_error(worker, emit, x.scale, wanted)) < allowed + same:
            return emit(builder, x), error if error >= 0.5 + same else 0.0
    in_float = bool(device and device.is_embedded)
    if x.scale.is_wide:
        return tables.interpolated(builder, x, wanted, scale, same, in_float), 0.0
    return tables.looked_up(builder, x, np.floor(wanted + 0.5), scale, in_float), 0.0


def leaky_relu(
    worker: Worker, builder: Builder, x: Tensor, results: np.ndarray, scale: Scale, slope: float
) -> Tensor | None:
    """The builtin op, which NPUs have, or None if it is a step or more off on these grids."""

    def emit(builder: Builder, value: Tensor) -> Tensor:
        return builder.op("LEAKY_RELU", [value], value.shape, scale, alpha=slope)

    fits = x.scale.is_wide == scale.is_wide and _measured_error(worker, emit, x.scale, _exact_codes(results, scale)) < 1
    return emit(builder, x) if fits else None


def on_grid(worker: Worker, builder: Builder, x: Tensor, scale: Scale) -> Tensor:
    return x if x.scale == scale else apply(worker, builder, x, values_of(x.scale), scale)[0]


def rescale(builder: Builder, x: Tensor, factor: float, scale: Scale) -> Tensor:
    """Multiply by a constant. Also replaces QUANTIZE, whose XNNPACK kernel keeps only 8 bits of the steps' ratio."""
    own = Scale(abs(factor) / 127, 0 if scale.is_wide else 128, scale.is_wide)
    constant = builder.codes(own.code(factor), own)
    return builder.op("MUL", [x, constant], x.shape, scale)


def clip(builder: Builder, x: Tensor, lowest: int, highest: int) -> Tensor:
    for name, code, end in (("MAXIMUM", lowest, x.scale.storage.low), ("MINIMUM", highest, x.scale.storage.high)):
        if code != end:
            x = builder.op(name, [x, builder.codes(code, x.scale)], x.shape, x.scale)
    return x


def _candidates(x: np.ndarray, y: np.ndarray, codes: np.ndarray, scale: Scale) -> Iterator[tuple[np.ndarray, Emit]]:
    """Functions that have builtin ops: their values at `x`, and how to write them."""
    yield from _squashing(x, scale, lambda _, value: value)
    sloping = np.flatnonzero((codes > codes.min()) & (codes < codes.max()))
    if len(sloping) > 1 and np.ptp(y[sloping]):
        factor, offset = np.polyfit(x[sloping], y[sloping], 1)
        ends = scale.code([y.min(), y.max()], UINT8)
        clipping = ends != np.sort(scale.code(factor * x[[0, -1]] + offset, UINT8))
        bounds = np.where(clipping, ends, (0, 255))
        yield (
            np.clip(factor * x + offset, y.min(), y.max()),
            lambda builder, value: clip(builder, _line(builder, value, factor, offset, scale), *bounds),
        )


def _builtins(x: np.ndarray, scale: Scale, lacking: Sequence[str]) -> Iterator[tuple[np.ndarray, Emit]]:
    """Candidates whose builtin op takes any grids. Each is one op that NPUs have, while a table is three ops."""

    def op(name: str, count: int = 1, **options: Any) -> Emit:
        return lambda builder, value: builder.op(name, [value] * count, value.shape, scale, **options)

    with np.errstate(all="ignore"):
        functions = [
            ("ABS", np.abs(x), op("ABS")),
            ("ELU", np.where(x > 0, x, np.expm1(x)), op("ELU")),
            ("EXP", np.exp(x), op("EXP")),
            ("GELU", x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))), op("GELU")),
            (
                "GELU",
                x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
                op("GELU", approximate=True),
            ),
            ("LOG", np.log(x), op("LOG")),
            ("MUL", x * x, op("MUL", 2)),
            ("RSQRT", 1 / np.sqrt(x), op("RSQRT")),
        ]
    yield from ((np.nan_to_num(values), emit) for name, values, emit in functions if name not in lacking)


def _wide_candidates(x: np.ndarray, y: np.ndarray, scale: Scale) -> Iterator[tuple[np.ndarray, Emit]]:
    if scale.is_wide:
        yield from _squashing(x, scale, widened)
    ends = scale.code([y.min(), y.max()])
    bounds = np.where(ends != scale.code(x[[0, -1]]), ends, (scale.storage.low, scale.storage.high))
    yield (
        np.clip(x, y.min(), y.max()),
        lambda builder, value: clip(builder, builder.each("QUANTIZE", value, kind=scale), *bounds),
    )


def widened(builder: Builder, x: Tensor) -> Tensor:
    """The same values in 16 bits."""
    return x if x.scale.is_wide else builder.each("QUANTIZE", x, kind=x.scale.widened())


def _squashing(x: np.ndarray, scale: Scale, prepare: Emit) -> Iterator[tuple[np.ndarray, Emit]]:
    def builtin(name: str) -> Emit:
        return lambda builder, value: builder.each(name, prepare(builder, value), kind=scale)

    for function, name, values in ("sigmoid", "LOGISTIC", 0.5 + 0.5 * np.tanh(x / 2)), ("tanh", "TANH", np.tanh(x)):
        if scale == LITERT.fixed_scale(Pointwise(function=function, is_activation=True), scale.is_wide):
            yield values, builtin(name)


def _line(builder: Builder, x: Tensor, factor: float, offset: float, scale: Scale) -> Tensor:
    if abs(offset) < _SAME * scale.step:
        return rescale(builder, x, factor, scale)
    # On this grid the product is exact, so only the sum is rounded.
    zero_point = x.scale.zero_point if factor > 0 else 255 - x.scale.zero_point
    x = rescale(builder, x, factor, Scale(x.scale.step * abs(factor), zero_point))
    code = np.clip(round(abs(offset) / scale.step), 1, 127)
    constant = builder.codes(128 + np.sign(offset) * code, Scale(abs(offset) / code, 128))
    return builder.op("ADD", [x, constant], x.shape, scale)


def _measured_error(worker: Worker, emit: Emit, source: Scale, wanted: np.ndarray) -> float:
    builder = Builder()
    x = builder.tensor((1, len(wanted)), source)
    content = builder.finish({"x": x}, {"y": emit(builder, x)})
    try:
        found = worker.call(run_with_both_kernels, content, stored(_every_code(source), source)[None])
    except QATError:
        # The kernels refuse extreme ratios of steps, and may have damaged the process's memory in doing so.
        worker.stop()
        return np.inf
    return float(np.abs(unstored(np.array(found)) - wanted).max())
