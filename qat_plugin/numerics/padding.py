"""The zeros that a sliding window adds around its input and between its taps."""

import math
from collections.abc import Sequence

import numpy as np


def same_padding(
    sizes: Sequence[int], window: Sequence[int], strides: Sequence[int], dilations: Sequence[int]
) -> tuple[tuple[int, int], ...]:
    """What `padding="same"` adds before and after spatial axes of these sizes."""
    totals = [
        max((math.ceil(size / stride) - 1) * stride + (taps - 1) * gap + 1 - size, 0)
        for size, taps, stride, gap in zip(sizes, window, strides, dilations, strict=True)
    ]
    return tuple((total // 2, total - total // 2) for total in totals)


def dilated(kernel: np.ndarray, rates: Sequence[int]) -> np.ndarray:
    """The kernel with its gaps written out as zeros."""
    sizes = [(size - 1) * rate + 1 for size, rate in zip(kernel.shape[:-2], rates, strict=True)]
    result = np.zeros((*sizes, *kernel.shape[-2:]), kernel.dtype)
    result[tuple(slice(None, None, rate) for rate in rates)] = kernel
    return result
