"""A scale that gradient descent can adjust: a fixed base times the exponential of a trained gain."""

from typing import Any

import keras
from keras import ops

from qat_plugin.numerics.shared_trace import traced_once
from qat_plugin.tracing.state import read

# Adam moves a variable by about the learning rate per step, which at fine-tuning rates is too slow for a
# logarithm. The gradient is scaled down to match, so that SGD sees the plain logarithm.
_PACE = 10.0
# Keeps the scale positive and finite, whatever the optimizer does.
_MAX_LOG_GAIN = 8.0


def add_gain(layer: keras.Layer, shape: tuple[int, ...]) -> keras.Variable:
    """Zero means the calibrated scale, so weight decay cannot collapse it."""
    return layer.add_weight(shape=shape, initializer="zeros", dtype="float32", autocast=False, name="step_gain")


def with_gain(base: keras.Variable, gain: keras.Variable | None) -> Any:
    if gain is None:
        return read(base)
    return _times_gain(ops.stop_gradient(base), ops.stop_gradient(gain))


@traced_once
def _times_gain(base: Any, gain: Any) -> Any:
    return base * ops.exp(ops.clip(gain * _PACE, -_MAX_LOG_GAIN, _MAX_LOG_GAIN))


def learner(gain: keras.Variable | None) -> Any:
    """The tensor that takes the gradient of the scale's logarithm."""
    return None if gain is None else gain * (1 / _PACE)
