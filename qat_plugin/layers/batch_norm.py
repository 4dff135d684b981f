"""Batch norm while training, and what is left of it when frozen."""

from typing import Any

import keras
import numpy as np
from keras import ops

from qat_plugin.layers.phase import Phase
from qat_plugin.versioning import Versioned, serializable


@serializable
class ScheduledBatchNorm(Versioned, keras.layers.BatchNormalization):
    """Batch norm whose statistics a schedule can freeze while gamma and beta go on learning.

    Setting `trainable` instead would change the model's variables, and the saved optimizer would not load.
    """

    phase = Phase()

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        return super().call(inputs, training=training and self.phase.move_statistics, mask=mask)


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
