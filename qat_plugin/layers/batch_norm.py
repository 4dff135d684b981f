"""Batch norm while training, and what is left of it when frozen."""

from typing import Any

import keras
import numpy as np
from keras import ops

from qat_plugin.frontend.call import Call, OwnLayer
from qat_plugin.frontend.state import read
from qat_plugin.ir.ops import Affine, Op, Role
from qat_plugin.layers.phase import Phase
from qat_plugin.numerics.tracking import contain
from qat_plugin.versioning import Versioned, serializable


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
        if self._can_fuse(inputs, mask):
            outputs, batch_mean, batch_variance = self._fused(inputs)
            new_mean = mean * self.momentum + batch_mean * (1 - self.momentum)
            new_variance = variance * self.momentum + batch_variance * (1 - self.momentum)
        else:
            outputs = super().call(inputs, training=True, mask=mask)
            new_mean, new_variance = read(self.moving_mean), read(self.moving_variance)
        # At momentum 0 the user asks for one batch's statistics, however far off the old ones are.
        rate = ops.convert_to_tensor(max(1 - self.momentum, 1e-9) if self.momentum else np.inf, mean.dtype)
        epsilon = ops.convert_to_tensor(self.epsilon, mean.dtype)
        mean, variance = contain((mean, variance), (new_mean, new_variance), rate, epsilon)
        self.moving_mean.assign(mean)
        self.moving_variance.assign(variance)
        return outputs

    def _can_fuse(self, inputs: Any, mask: Any) -> bool:
        plain = mask is None and not self.synchronized and not getattr(self, "renorm", False)
        images = len(inputs.shape) == 4 and self.axis in (-1, 3) and self.compute_dtype != "float64"
        # cuDNN raises a smaller epsilon to this.
        return plain and images and self.epsilon >= 1.001e-5 and keras.backend.backend() == "tensorflow"

    def _fused(self, inputs: Any) -> tuple[Any, Any, Any]:
        """One op each way where Keras uses a dozen. The time and memory that this saves pay for the quantizers."""
        import tensorflow as tf

        channels = self.moving_mean.shape
        gamma = tf.ones(channels) if self.gamma is None else ops.cast(self.gamma, "float32")
        beta = tf.zeros(channels) if self.beta is None else ops.cast(self.beta, "float32")
        outputs, mean, variance = tf.compat.v1.nn.fused_batch_norm(inputs, gamma, beta, epsilon=self.epsilon)
        # The op reports the unbiased variance, and Keras tracks the biased one.
        count = tf.cast(tf.reduce_prod(tf.shape(inputs, tf.int64)[:3]), tf.float32)
        return outputs, tf.stop_gradient(mean), tf.stop_gradient(variance) * (count - 1) / count


@serializable
class ChannelAffine(OwnLayer, Versioned, keras.Layer):
    """`x * scale + offset` along one axis: a batch norm that no kernel could absorb."""

    def __init__(self, scale: Any, offset: Any, axis: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.scale = np.asarray(scale, np.float32)
        self.offset = np.asarray(offset, np.float32)
        self.axis = axis
        self.supports_masking = True

    def call(self, inputs: Any) -> Any:
        scale, offset = (ops.cast(values, inputs.dtype) for values in self._constants(len(inputs.shape)))
        return inputs * scale + offset

    def as_op(self, call: Call) -> Op:
        factor, offset = self._constants(len(call.shape))
        return Affine(factor=factor, offset=offset, role=Role.BATCH_NORM, exact=len(call.node.inputs) == 1)

    def _constants(self, rank: int) -> list[np.ndarray]:
        shape = [1] * rank
        shape[self.axis] = -1
        return [values.reshape(shape) for values in (self.scale, self.offset)]

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        values = {"scale": self.scale.tolist(), "offset": self.offset.tolist(), "axis": self.axis}
        return {**super().get_config(), **values}
