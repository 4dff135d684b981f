"""Rounding in elementwise ops, for what FakeQuant lacks: float codes, and steps that vary along more than one axis."""

from typing import Any

from keras import ops

from qat_plugin.numerics.qtype import FP8, LEAST_BLOCK_CODE, MIN_STEP, UNIT_FACTOR, Grid

_EXPONENT_OF_A_FLOAT32 = 0x7F800000


def _leading_power_of_two(x: Any) -> Any:
    # Keras's `view` needs a last axis of known size.
    bits = ops.view(ops.expand_dims(x, -1), "int32")
    return ops.squeeze(ops.view(ops.bitwise_and(bits, _EXPONENT_OF_A_FLOAT32), "float32"), -1)


def nearest(exact: Any, grid: Grid) -> Any:
    """`Grid.nearest`, on float32 tensors."""
    exact = ops.clip(exact, grid.low, grid.high)
    if not grid.is_float:
        return ops.round(exact)
    spacing = ops.maximum(_leading_power_of_two(exact) * 2.0**-grid.mantissa_bits, grid.finest_spacing)
    return ops.round(exact / spacing) * spacing


def fp8_steps(steps: Any, largest: Any) -> Any:
    """`steps`, rounded to FP8 codes times `unit_of_steps(largest)`."""
    unit = _leading_power_of_two(ops.maximum(ops.cast(largest, "float32"), MIN_STEP) * UNIT_FACTOR)
    return nearest(ops.maximum(steps / unit, LEAST_BLOCK_CODE), FP8) * unit


def snap_elementwise(x: Any, step: Any, grid: Grid) -> Any:
    """`step` broadcasts against `x`."""
    if not grid.dynamic_block:
        return nearest(x / step, grid) * step
    blocks = ops.reshape(x, (-1, grid.dynamic_block))
    steps = fp8_steps(ops.max(ops.abs(blocks), 1, keepdims=True) * (1 / grid.high), step)
    return ops.reshape(nearest(blocks / steps, grid) * steps, ops.shape(x))
