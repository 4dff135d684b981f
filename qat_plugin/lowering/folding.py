"""Fold a batch norm's scale into the scales of a kernel, which keeps its trained integer values."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from qat_plugin.numerics.formats import NumberFormat, QuantizedArray, spread
from qat_plugin.numerics.qtype import MIN_SCALE


def folded(
    kernel: QuantizedArray, factor: np.ndarray, channel_axes: Sequence[int], *, keeps_one_scale: bool
) -> QuantizedArray:
    """`keeps_one_scale` is for a per-tensor kernel that was multiplied by `factor` before it was rounded."""
    factor = spread(factor, kernel.qvalues.shape, channel_axes)
    qvalues = kernel.qvalues * np.sign(factor).astype(np.int8)
    scales = (kernel.scales * np.abs(factor)).astype(np.float32)
    if keeps_one_scale or (factor.size == 1 and not kernel.scales.ndim):
        # The new scales are equal up to float error, except in channels whose weights are all zero.
        return QuantizedArray(qvalues, np.asarray(scales.max()), NumberFormat(kernel.qtype))
    return QuantizedArray(qvalues, scales, NumberFormat.per_channel(kernel.qtype, qvalues.ndim, channel_axes))


def with_usable_scales(kernel: QuantizedArray) -> QuantizedArray:
    """Give all-zero channels an ordinary scale, which is safe in float16 and for an int32 bias."""
    dead = kernel.scales <= MIN_SCALE
    ordinary = np.float32(1.0) if dead.all() else kernel.scales.max()
    scales = np.where(dead, ordinary, kernel.scales)
    return replace(kernel, qvalues=np.where(dead, np.int8(0), kernel.qvalues), scales=scales)
