"""A step that gradient descent can adjust."""

from typing import Any

import keras
from keras import ops

# Adam moves a variable by about the learning rate per step, which at fine-tuning rates is too slow for a
# logarithm. The gradient is scaled down to match, so that SGD sees the plain logarithm.
_PACE = 10.0
# Keeps the step positive and finite, whatever the optimizer does.
_MAX_LOG_GAIN = 8.0


def add_gain(layer: keras.Layer, shape: tuple[int, ...]) -> keras.Variable:
    """The trainable part of a step. Zero means the calibrated step, so weight decay cannot collapse it."""
    return layer.add_weight(shape=shape, initializer="zeros", dtype="float32", autocast=False, name="step_gain")


def with_gain(step: Any, gain: Any) -> Any:
    fixed = ops.stop_gradient(gain)
    log_gain = fixed * _PACE + (gain - fixed) / _PACE
    return step * ops.exp(ops.clip(log_gain, -_MAX_LOG_GAIN, _MAX_LOG_GAIN))
