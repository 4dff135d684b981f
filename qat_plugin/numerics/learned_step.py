"""The gradients of a range that clips, with a learned step size (LSQ, Esser et al. 2020)."""

from dataclasses import dataclass
from typing import Any

import keras
from keras import ops

from qat_plugin.numerics.qtype import QType
from qat_plugin.numerics.shared_trace import traced_once


@dataclass(frozen=True)
class Clipping:
    qtype: QType
    # Every range includes zero, so a ReLU's output is never clipped below.
    below: bool
    above: bool
    is_fused: bool


def is_inside(x: Any, scale: Any, zero_point: Any, clipping: Clipping) -> Any:
    if not clipping.above:
        return True
    lowest, highest = clipping.qtype.low - zero_point, clipping.qtype.high - zero_point
    if clipping.is_fused:
        # XLA would work out each bound in a kernel of its own.
        x, scale = x / scale, 1.0
    inside = x <= scale * highest
    return inside & (x >= scale * lowest) if clipping.below else inside


@traced_once
def lsq_gradients(
    upstream: Any, x: Any, snapped: Any, scale: Any, zero_point: Any, clipping: Clipping, axes: tuple[int, ...] | None
) -> tuple[Any, Any]:
    """For `x`, and for the scale's logarithm. That one is the rounding error inside the range, and the bound outside.

    The values along `axes` share a scale. As one function, it also waits for `upstream`: TensorFlow would make its
    masks in the forward pass, and keep them.
    """
    inside = is_inside(x, scale, zero_point, clipping)
    passed = ops.where(inside, upstream, 0.0)
    if clipping.is_fused or axes is not None or keras.backend.backend() != "tensorflow":
        return passed, ops.sum(upstream * (snapped - ops.where(inside, x, 0.0)), axes)
    # Two products cost less than the tensors that one would need.
    return passed, _dot(upstream, snapped) - _dot(passed, x)


def _dot(a: Any, b: Any) -> Any:
    """One pass, with no product as large as the activations. Row by row is twice as fast as row by column."""
    import tensorflow as tf

    return tf.matmul(tf.reshape(a, (1, -1)), tf.reshape(b, (1, -1)), transpose_b=True)[0, 0]
