"""The zeros that a convolution adds around its input."""

import math
from collections.abc import Sequence
from typing import Any


def same_padding(layer: Any, shape: Sequence[Any]) -> list[tuple[int, int]]:
    """What `padding="same"` would add to each axis of a channels-last input of this shape."""
    widths = [(0, 0)]
    for size, taps, stride, gap in zip(shape[1:-1], layer.kernel_size, layer.strides, layer.dilation_rate, strict=True):
        total = max((math.ceil(size / stride) - 1) * stride + (taps - 1) * gap + 1 - size, 0)
        widths.append((total // 2, total - total // 2))
    return [*widths, (0, 0)]
