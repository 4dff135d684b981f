"""Fold a batch norm's scale into the steps of a kernel, which keeps its trained codes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from qat_plugin.numerics.formats import NumberFormat, QuantizedArray, spread
from qat_plugin.numerics.qtype import MIN_STEP


def folded(
    kernel: QuantizedArray, scale: np.ndarray, channel_axes: Sequence[int], *, keeps_one_step: bool
) -> QuantizedArray:
    """`keeps_one_step` is for a per-tensor kernel that was multiplied by `scale` before it was rounded."""
    scale = spread(scale, kernel.codes.shape, channel_axes)
    codes, steps = kernel.codes * np.sign(scale).astype(np.int8), (kernel.steps * np.abs(scale)).astype(np.float32)
    if keeps_one_step or (scale.size == 1 and not kernel.steps.ndim):
        # The new steps are equal up to float error, except in channels whose codes are all zero.
        return QuantizedArray(codes, np.asarray(steps.max()), NumberFormat(kernel.grid))
    return QuantizedArray(codes, steps, NumberFormat.per_channel(kernel.grid, codes.ndim, channel_axes))


def with_usable_steps(kernel: QuantizedArray) -> QuantizedArray:
    """Give all-zero channels an ordinary step, which is safe in float16 and for an int32 bias."""
    dead = kernel.steps <= MIN_STEP
    steps = np.where(dead, np.float32(1.0) if dead.all() else kernel.steps.max(), kernel.steps)
    return replace(kernel, codes=np.where(dead, np.int8(0), kernel.codes), steps=steps)
