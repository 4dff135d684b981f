"""Rounding in elementwise ops, for what FakeQuant lacks: FP8, FP4, and scales that vary along more than one axis."""

from typing import Any

from keras import ops

from qat_plugin.numerics.qtype import FP8, LEAST_BLOCK_QVALUE, MIN_SCALE, UNIT_FACTOR, QType

_EXPONENT_OF_A_FLOAT32 = 0x7F800000


def _leading_power_of_two(x: Any) -> Any:
    # Keras's `view` needs a last axis of known size.
    bits = ops.view(ops.expand_dims(x, -1), "int32")
    return ops.squeeze(ops.view(ops.bitwise_and(bits, _EXPONENT_OF_A_FLOAT32), "float32"), -1)


def nearest(exact: Any, qtype: QType) -> Any:
    """`QType.nearest`, on float32 tensors."""
    exact = ops.clip(exact, qtype.low, qtype.high)
    if not qtype.is_float:
        return ops.round(exact)
    spacing = ops.maximum(_leading_power_of_two(exact) * 2.0**-qtype.mantissa_bits, qtype.finest_spacing)
    return ops.round(exact / spacing) * spacing


def fp8_scales(scales: Any, largest: Any) -> Any:
    """`scales`, rounded to FP8 values times `unit_of_scales(largest)`."""
    unit = _leading_power_of_two(ops.maximum(ops.cast(largest, "float32"), MIN_SCALE) * UNIT_FACTOR)
    return nearest(ops.maximum(scales / unit, LEAST_BLOCK_QVALUE), FP8) * unit


def snap_elementwise(x: Any, scale: Any, qtype: QType) -> Any:
    """`scale` broadcasts against `x`."""
    # Torch cannot divide a tensor that has a gradient by a NumPy array.
    scale = ops.convert_to_tensor(scale, "float32")
    if not qtype.dynamic_block:
        return nearest(x / scale, qtype) * scale
    blocks = ops.reshape(x, (-1, qtype.dynamic_block))
    peaks = ops.max(ops.abs(blocks), 1, keepdims=True)
    scales = fp8_scales(peaks * (1 / qtype.high), scale)
    return ops.reshape(nearest(blocks / scales, qtype) * scales, ops.shape(x))
