"""The one weighted op that TF-TRT builds in INT8: a 2D convolution on two quantizers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from qat_plugin.exporting.tftrt.quantizers import QDQ, qdq
from qat_plugin.numerics.qtype import INT8

_FLOAT16_LIMIT = 60_000


@dataclass(frozen=True)
class IntegerKernel:
    # Spatial axes, input channels of one group, output channels.
    qvalues: np.ndarray
    # One of each per output channel.
    scales: np.ndarray
    bias: np.ndarray | None
    # None where the input is not quantized.
    input_scale: float | None

    def on(self, qvalues: np.ndarray) -> "IntegerKernel":
        return replace(self, qvalues=qvalues)

    def channels(self, chosen: Any) -> "IntegerKernel":
        bias = None if self.bias is None else self.bias[chosen]
        return IntegerKernel(self.qvalues[..., chosen], self.scales[chosen], bias, self.input_scale)

    def requantized(self, x: Any) -> Any:
        """Quantize `x` again, to the same values, so TensorRT need not trace its scale through earlier ops."""
        source = x.op.inputs[0] if x.op.type == "Transpose" else x
        return x if self.input_scale is None or source.op.type == QDQ else qdq(x, self.input_scale)

    def shared_scale(self) -> np.float32:
        """The scale of the kernel's quantizer, of which TF-TRT reads only one. A multiply makes up the rest."""
        scale = float(self.scales.max())
        if self.input_scale is not None:
            # An INT8 build may hold the convolution's result in float16.
            sums = np.abs(self.qvalues.astype(np.int32)).reshape(-1, self.scales.size).sum(0)
            scale = min(scale, _FLOAT16_LIMIT / (max(int(sums.max()), 1) * -INT8.low * self.input_scale))
        if (self.scales == np.float32(scale)).all():
            return np.float32(scale)
        # With a power of two, the integer values and each channel's own scale stay exact.
        return np.float32(2.0 ** math.floor(math.log2(scale)))


def conv2d(
    x: Any,
    kernel: IntegerKernel,
    strides: Sequence[int] = (1, 1),
    dilations: Sequence[int] = (1, 1),
    padding: str = "valid",
) -> Any:
    """Channels last."""
    x = kernel.requantized(x)
    scale = kernel.shared_scale()
    values = qdq(tf.constant(kernel.qvalues.astype(np.float32) * scale), float(scale))
    y = tf.raw_ops.Conv2D(
        input=x, filter=values, strides=[1, *strides, 1], dilations=[1, *dilations, 1], padding=padding.upper()
    )
    if (kernel.scales != scale).any():
        y = y * (kernel.scales / scale)
    return y if kernel.bias is None else tf.nn.bias_add(y, kernel.bias)
