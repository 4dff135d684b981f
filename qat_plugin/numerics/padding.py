"""The zeros that a convolution adds around its input and between its taps."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np


def same_padding(layer: Any, shape: Sequence[Any]) -> list[tuple[int, int]]:
    """What `padding="same"` would add to each axis of a channels-last input of this shape."""
    widths = [(0, 0)]
    for size, taps, stride, gap in zip(shape[1:-1], layer.kernel_size, layer.strides, layer.dilation_rate, strict=True):
        total = max((math.ceil(size / stride) - 1) * stride + (taps - 1) * gap + 1 - size, 0)
        widths.append((total // 2, total - total // 2))
    return [*widths, (0, 0)]


def dilated(kernel: np.ndarray, rates: Sequence[int]) -> np.ndarray:
    """The kernel with its gaps written out as zeros."""
    sizes = [(size - 1) * rate + 1 for size, rate in zip(kernel.shape[:-2], rates, strict=True)]
    result = np.zeros((*sizes, *kernel.shape[-2:]), kernel.dtype)
    result[tuple(slice(None, None, rate) for rate in rates)] = kernel
    return result
