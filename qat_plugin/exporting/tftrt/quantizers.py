"""Quantizers as TF-TRT reads them: `QuantizeAndDequantizeV2`, one scale per tensor, integer values -128..127."""

from typing import Any

import numpy as np
import tensorflow as tf

from qat_plugin.numerics.qtype import INT8, QType

QDQ = "QuantizeAndDequantizeV2"


def qdq(x: Any, scale: float) -> Any:
    # The raw op, because tf.quantization emits V4, which has no converter.
    low, high = (np.float32(scale) * np.float32(qvalue) for qvalue in (INT8.low, INT8.high))
    return tf.raw_ops.QuantizeAndDequantizeV2(
        input=x, input_min=low, input_max=high, range_given=True, round_mode="HALF_TO_EVEN"
    )


def reshaped(x: Any, *sizes: int) -> Any:
    """`x` with these sizes after its first axis. A constant shape keeps shape arithmetic out of the engine."""
    return x if tuple(x.shape[1:]) == sizes else tf.reshape(x, [-1, *sizes])


def quantize_activation(x: Any, scale: float, qtype: QType) -> Any:
    shape = tuple(x.shape[1:])
    # TF-TRT accepts a quantizer on fewer than four axes, and then hands on the unrounded tensor.
    x = reshaped(x, *[1] * (3 - len(shape)), *shape)
    if qtype != INT8:
        x = tf.clip_by_value(x, np.float32(scale) * qtype.low, np.float32(scale) * qtype.high)
    return reshaped(qdq(x, scale), *shape)
