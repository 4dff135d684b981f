"""Every convolution and matrix product as 2D convolutions. All tensors here are channels last.

TF-TRT has no INT8 form of MatMul or Conv3D. It passes depthwise, grouped and transposed convolutions through its
segmenter, but then hands TensorRT their kernels in a layout that is refused or misread.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from qat_plugin.exporting.tftrt.kernels import IntegerKernel, conv2d
from qat_plugin.exporting.tftrt.quantizers import reshaped
from qat_plugin.ir.ops import Margins

# A wider slice multiplies more zeros, and a narrower one launches more kernels.
SLICE_CHANNELS = 64


def dense(x: Any, kernel: IntegerKernel) -> Any:
    *middle, features = x.shape[1:]
    image = x if len(middle) == 2 else reshaped(x, 1, math.prod(middle), features)
    return reshaped(conv2d(image, kernel.on(kernel.qvalues[None, None])), *middle, kernel.scales.size)


def convolve(
    x: Any, kernel: IntegerKernel, strides: Sequence[int], dilations: Sequence[int], padding: str | Margins
) -> Any:
    """In one to three dimensions. The kernel's shape tells the number of groups."""
    *sizes, channels = x.shape[1:]
    if not isinstance(padding, str):
        x, padding = _padded(x, padding), "valid"
    if len(sizes) == 1:
        image = reshaped(x, 1, *x.shape[1:])
        flat = kernel.on(kernel.qvalues[None])
        y = convolve(image, flat, [1, *strides], [1, *dilations], padding)
        return reshaped(y, *y.shape[2:])
    if kernel.qvalues.shape[-2] < channels:
        return _grouped(x, kernel, strides, dilations, padding)
    if len(sizes) == 3:
        return _conv3d(x, kernel, strides, dilations, padding)
    return conv2d(x, kernel, strides, dilations, padding)


def _grouped(x: Any, kernel: IntegerKernel, *geometry: Any) -> Any:
    """A plain convolution for each slice of the channels, whose kernel has its groups along the diagonal."""
    width, filters = kernel.qvalues.shape[-2:]
    groups = x.shape[-1] // width
    each = filters // groups
    together = max(SLICE_CHANNELS // width, 1)
    parts = []
    for first in range(0, groups, together):
        count = min(together, groups - first)
        own = kernel.channels(np.arange(first * each, (first + count) * each))
        diagonal = np.kron(np.eye(count, dtype=np.int8), np.ones((width, each), np.int8))
        # Slices, as TF-TRT refuses Split on a free batch size.
        channels = x if count == groups else x[..., first * width : (first + count) * width]
        parts.append(convolve(channels, own.on(np.concatenate([own.qvalues] * count, -2) * diagonal), *geometry))
    return parts[0] if len(parts) == 1 else tf.concat(parts, -1)


def _conv3d(x: Any, kernel: IntegerKernel, strides: Sequence[int], dilations: Sequence[int], padding: str) -> Any:
    """The planes under the kernel go side by side as channels, and the output planes into the batch."""
    taps, height, width, _, filters = kernel.qvalues.shape
    stride = strides[0]
    reach = (taps - 1) * dilations[0] + 1
    if padding == "same":
        missing = max((math.ceil(x.shape[1] / stride) - 1) * stride + reach - x.shape[1], 0)
        x = _padded(x, [(missing // 2, missing - missing // 2), (0, 0), (0, 0)])
    depth = (x.shape[1] - reach) // stride + 1
    planes = [x[:, start : start + (depth - 1) * stride + 1 : stride] for start in range(0, reach, dilations[0])]
    x = tf.concat(planes, -1)
    qvalues = kernel.qvalues.transpose(1, 2, 0, 3, 4).reshape(height, width, -1, filters)
    y = conv2d(reshaped(x, *x.shape[2:]), kernel.on(qvalues), strides[1:], dilations[1:], padding)
    return reshaped(y, depth, *y.shape[1:])


def _padded(x: Any, amounts: Sequence[tuple[int, int]]) -> Any:
    """Zeros around the spatial axes. TF-TRT pads only four-axis tensors, and two axes at a time."""
    if len(amounts) == 2:
        return tf.pad(x, [(0, 0), *amounts, (0, 0)]) if np.any(amounts) else x
    for axis, amount in enumerate(amounts):
        shape = list(x.shape[1:])
        if any(amount):
            view = reshaped(x, math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))
            shape[axis] += sum(amount)
            x = reshaped(_padded(view, [(0, 0), amount]), *shape)
    return x
