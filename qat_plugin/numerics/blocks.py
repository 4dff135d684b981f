"""Kernels in blocks: along the axes that the layer sums over, each run of weights shares a scale.

The scales themselves are rounded to what the runtimes store, in training too.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from qat_plugin.numerics.elementwise import fp8_scales, nearest
from qat_plugin.numerics.qtype import QType

# LiteRT stores scales as float16 and computes with them as bfloat16. From this value up, both hold a scale exactly.
_LEAST_SCALE = 2.0**-17
_SHRINKS = np.linspace(1.05, 0.65, 11, dtype=np.float32)
# Adaptive rounding can make up for rounding errors, but little for clipped weights.
_SHRINKS_BEFORE_ADAPTING = 1.05, 1.0, 0.95, 0.9


def summed_axes(rank: int, channel_axes: Sequence[int]) -> list[int]:
    return sorted({*range(rank)} - {axis % rank for axis in channel_axes})


def block_shape(shape: Sequence[int], channel_axes: Sequence[int], size: int) -> tuple[int, int, int, int]:
    """The shape that puts each block along the third axis by a plain reshape of the kernel."""
    summed = summed_axes(len(shape), channel_axes)
    before = math.prod(shape[: summed[0]])
    after = math.prod(shape[summed[-1] + 1 :])
    return before, math.prod(shape) // (before * size * after), size, after


def storable(scales: Any, qtype: QType) -> Any:
    if qtype.is_float:
        return fp8_scales(scales, ops.max(scales))
    return ops.cast(ops.cast(ops.maximum(scales, _LEAST_SCALE), "bfloat16"), "float32")


def least_error_scales(blocks: Any, qtype: QType, importance: Any = None) -> Any:
    """For a kernel in `block_shape`. `importance`, from calibration, weighs each weight's squared error."""
    highest = ops.max(blocks, 2, keepdims=True)
    lowest = ops.min(blocks, 2, keepdims=True)
    reach = ops.maximum(highest / qtype.high, lowest / qtype.low)
    best = reach
    least = math.inf
    for shrink in _SHRINKS if importance is None or qtype.is_float else _SHRINKS_BEFORE_ADAPTING:
        scales = storable(reach * shrink, qtype)
        errors = ops.square(nearest(blocks / scales, qtype) * scales - blocks)
        errors = ops.sum(errors if importance is None else ops.multiply(errors, importance), 2, keepdims=True)
        best = ops.where(errors < least, scales, best)
        least = ops.minimum(errors, least)
    return storable(best, qtype)


def fake_quantize_blocks(blocks: Any, base: Any, scales: Any, qtype: QType, log_scale: Any) -> Any:
    """Round with the scales `base`, and dequantize with `scales`. So training a scale changes no quantized value.

    Gradients pass straight through to `blocks`. They need only the result, which the layer's matmul keeps anyway.
    """

    @ops.custom_gradient
    def quantize(blocks: Any, base: Any, scales: Any, log_scale: Any) -> Any:
        rounded = nearest(blocks / base, qtype) * scales

        def gradient(*args: Any, upstream: Any = None) -> Any:
            upstream = ops.convert_to_tensor(args[0] if upstream is None else upstream)
            return upstream, ops.zeros_like(base), ops.zeros_like(scales), ops.sum(upstream * rounded, 2, keepdims=True)

        return rounded, gradient

    return quantize(blocks, ops.stop_gradient(base), ops.stop_gradient(scales), log_scale)
