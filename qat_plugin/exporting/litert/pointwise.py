"""Any function of one int8 value as LiteRT ops.

The function is known only by its 256 results, so it does not matter how the model spells it. A builtin op is used
if the runtime's own kernels, run on every code, give those results; a lookup table does the rest.
"""

from collections.abc import Callable, Iterator

import numpy as np

from qat_plugin.errors import QATError
from qat_plugin.exporting.litert.flatbuffer import INT8_OFFSET, Builder, Tensor
from qat_plugin.exporting.litert.runtime import run_with_both_kernels
from qat_plugin.exporting.worker import Worker
from qat_plugin.numerics.grid import UINT8, Scale
from qat_plugin.planning.targets import LITERT

Emit = Callable[[Builder, Tensor], Tensor]

_SAME = 0.01
_SIGMOID, _TANH = LITERT.fixed_scales["sigmoid"], LITERT.fixed_scales["tanh"]


def values_of(scale: Scale) -> np.ndarray:
    return (np.arange(256) - scale.zero_point) * scale.step


def apply(worker: Worker, builder: Builder, x: Tensor, results: np.ndarray, scale: Scale) -> Tensor:
    """`results` are the function of `values_of(x.scale)`."""

    def exact_codes(values: np.ndarray) -> np.ndarray:
        return np.clip(values / scale.step + scale.zero_point, 0, 255)

    wanted = exact_codes(results)
    for values, emit in _candidates(values_of(x.scale), results, wanted, scale):
        is_same = np.abs(exact_codes(values) - wanted).max() < _SAME
        if is_same and _measured_error(worker, emit, x.scale, wanted) < 0.5 + _SAME:
            return emit(builder, x)
    return _look_up(builder, x, np.floor(wanted + 0.5), scale)


def leaky_relu(
    worker: Worker, builder: Builder, x: Tensor, results: np.ndarray, scale: Scale, slope: float
) -> Tensor | None:
    """Its own op, which NPUs have, unless that is more than a step off on these grids."""

    def emit(builder: Builder, value: Tensor) -> Tensor:
        return builder.op("LEAKY_RELU", [value], value.shape, scale, alpha=slope)

    wanted = np.clip(results / scale.step + scale.zero_point, 0, 255)
    return emit(builder, x) if _measured_error(worker, emit, x.scale, wanted) < 1 else None


def on_grid(worker: Worker, builder: Builder, x: Tensor, scale: Scale) -> Tensor:
    return x if x.scale == scale else apply(worker, builder, x, values_of(x.scale), scale)


def rescale(builder: Builder, x: Tensor, factor: float, scale: Scale, fused: int = 0) -> Tensor:
    """Also in place of QUANTIZE, whose int8 kernel in XNNPACK keeps only 8 bits of the ratio of the steps."""
    constant = builder.codes(128 + 127 * np.sign(factor), Scale(abs(factor) / 127, 128))
    return builder.op("MUL", [x, constant], x.shape, scale, fusedActivationFunction=fused)


def clip(builder: Builder, x: Tensor, lowest: int, highest: int) -> Tensor:
    for name, code, end in (("MAXIMUM", lowest, 0), ("MINIMUM", highest, 255)):
        if code != end:
            x = builder.op(name, [x, builder.codes(code, x.scale)], x.shape, x.scale)
    return x


def _candidates(x: np.ndarray, y: np.ndarray, codes: np.ndarray, scale: Scale) -> Iterator[tuple[np.ndarray, Emit]]:
    """Functions that have builtin ops: their values at `x`, and how to write them."""

    def builtin(name: str) -> Emit:
        return lambda builder, value: builder.op(name, [value], value.shape, scale)

    if scale == _SIGMOID:
        yield 0.5 + 0.5 * np.tanh(x / 2), builtin("LOGISTIC")
    if scale == _TANH:
        yield np.tanh(x), builtin("TANH")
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
    x = builder.tensor((1, 256), source)
    content = builder.finish({"x": x}, {"y": emit(builder, x)})
    every_code = (np.arange(256) + INT8_OFFSET).astype(np.int8)[None]
    try:
        found = worker.call(run_with_both_kernels, content, every_code)
    except QATError:
        # The kernels refuse extreme ratios of steps, and may have damaged the process's memory in doing so.
        worker.stop()
        return np.inf
    return float(np.abs(np.array(found, float) - INT8_OFFSET - wanted).max())


def _look_up(builder: Builder, x: Tensor, table: np.ndarray, scale: Scale) -> Tensor:
    codes = builder.op("CAST", [x], x.shape, "int32")
    positions = builder.op("SUB", [codes, builder.integers(INT8_OFFSET)], x.shape, "int32")
    return builder.op("GATHER", [builder.codes(table, scale), positions], x.shape, scale)
