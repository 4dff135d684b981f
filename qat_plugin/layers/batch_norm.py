"""Batch norm while training, and what is left of it when frozen."""

from typing import Any

import keras
import numpy as np
from keras import ops

from qat_plugin.graph.state import read
from qat_plugin.layers.phase import Phase
from qat_plugin.versioning import Versioned, serializable

# A lasting change still gets through, growing the variance by a third per step at momentum 0.99.
_MAX_VARIANCE_RATIO = 32.0


@serializable
class ScheduledBatchNorm(Versioned, keras.layers.BatchNormalization):
    """Batch norm whose statistics survive a bad batch, and can be frozen while gamma and beta go on learning.

    Setting `trainable` instead would change the model's variables, and the saved optimizer would not load.
    """

    phase = Phase()

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        if not (training and self.trainable and self.phase.move_statistics):
            return super().call(inputs, training=False, mask=mask)
        mean, variance = read(self.moving_mean), read(self.moving_variance)
        outputs = super().call(inputs, training=True, mask=mask)
        self._contain(mean, variance, read(self.moving_mean), read(self.moving_variance))
        return outputs

    def _contain(self, mean: Any, variance: Any, new_mean: Any, new_variance: Any) -> None:
        """Store the new statistics, held to what one sane batch could have made of the old ones."""
        # Statistics that are still at their initial values say nothing about what is sane.
        untouched = ops.logical_and(ops.equal(mean, 0.0), ops.equal(variance, 1.0))
        ceiling = ops.where(untouched, np.inf, (variance + self.epsilon) * _MAX_VARIANCE_RATIO)
        rate = max(1 - self.momentum, 1e-9)
        reach = ops.sqrt(ceiling) * rate
        finite = ops.isfinite(new_mean + new_variance)
        self.moving_mean.assign(ops.where(finite, ops.clip(new_mean, mean - reach, mean + reach), mean))
        self.moving_variance.assign(ops.where(finite, ops.minimum(new_variance, variance + ceiling * rate), variance))


@serializable
class ChannelAffine(Versioned, keras.Layer):
    """`x * scale + offset` along one axis: a batch norm that no kernel could absorb."""

    def __init__(self, scale: Any, offset: Any, axis: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.scale = np.asarray(scale, np.float32)
        self.offset = np.asarray(offset, np.float32)
        self.axis = axis
        self.supports_masking = True

    def call(self, inputs: Any) -> Any:
        shape = [1] * len(inputs.shape)
        shape[self.axis] = -1
        scale, offset = (ops.cast(v.reshape(shape), inputs.dtype) for v in (self.scale, self.offset))
        return inputs * scale + offset

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        values = {"scale": self.scale.tolist(), "offset": self.offset.tolist(), "axis": self.axis}
        return {**super().get_config(), **values}
