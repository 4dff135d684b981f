"""Batch norm while training, and what is left of it when frozen."""

from typing import Any

import keras
import numpy as np
from keras import ops

from qat_plugin.ir.ops import Affine, Op
from qat_plugin.layers.phase import Phase
from qat_plugin.layers.updates import update
from qat_plugin.numerics import fused_norm
from qat_plugin.numerics.moving_moments import contain, next_moments
from qat_plugin.numerics.qtype import QType
from qat_plugin.tracing.call import Call, OwnLayer
from qat_plugin.tracing.keras_private import batch_moments
from qat_plugin.tracing.state import read
from qat_plugin.versioning import Versioned, serializable


@serializable
class ScheduledBatchNorm(Versioned, keras.layers.BatchNormalization):
    """Batch norm whose statistics survive a bad batch, and can be frozen while gamma and beta go on learning.

    Setting `trainable` instead would change the model's variables, and the saved optimizer would not load.
    """

    phase = Phase()

    @property
    def rounded_to(self) -> QType | None:
        """The levels of the quantizer after it, if that has few bits."""
        bits = self.record.get("rounded_to_bits")
        return QType(bits) if bits else None

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        moves = self.phase.switch("move_statistics") if training and self.trainable else False
        if moves is False:
            return super().call(inputs, training=False, mask=mask)
        old: tuple[Any, ...] = read(self.moving_mean), read(self.moving_variance)
        moving = self.moving_mean, self.moving_variance
        if has_renorm(self):
            outputs = super().call(inputs, training=True, mask=mask)
            contained = contain(old, tuple(map(read, moving)), self.momentum, self.epsilon)
            for variable, value in zip(moving, contained, strict=True):
                variable.assign(value)
            return outputs
        outputs, *batch = self._normalized(inputs, mask, old, moves)
        update(moving, next_moments, tuple(batch), (self.momentum, self.epsilon), only_if=moves)
        return outputs

    def _normalized(self, inputs: Any, mask: Any, old: tuple[Any, ...], by_batch: Any) -> tuple[Any, Any, Any]:
        """The result, and the batch's mean and variance."""
        dtype = keras.backend.result_type(self.compute_dtype, "float32")
        gamma = ops.cast(self.gamma, dtype) if self.scale else ops.ones(old[0].shape, dtype)
        beta = ops.cast(self.beta, dtype) if self.center else ops.zeros(old[0].shape, dtype)
        if self._can_fuse(inputs, mask):
            return fused_norm.normalize(inputs, gamma, beta, old, self.epsilon, by_batch)
        if mask is not None and len(mask.shape) != len(inputs.shape) - 1:
            # Raises Keras's own error about the mask.
            super().call(inputs, training=False, mask=mask)
        inputs = ops.cast(inputs, dtype)
        batch = used = batch_moments(self, inputs, mask)
        if by_batch is not True:
            used = tuple(
                ops.where(by_batch, ours, ops.cast(kept, dtype)) for ours, kept in zip(batch, old, strict=True)
            )
        outputs = ops.batch_normalization(inputs, *used, self.axis, beta, gamma, self.epsilon)
        mean, variance = (ops.cast(ops.stop_gradient(moment), old[0].dtype) for moment in batch)
        return ops.cast(outputs, self.compute_dtype), mean, variance

    def _can_fuse(self, inputs: Any, mask: Any) -> bool:
        plain = mask is None and not self.synchronized and keras.backend.backend() == "tensorflow"
        images = len(inputs.shape) == 4 and self.axis in (-1, 3) and self.compute_dtype != "float64"
        # The op's statistics are float32, and cuDNN raises a smaller epsilon to this.
        return plain and images and self.moving_mean.dtype == "float32" and self.epsilon >= 1.001e-5


def has_renorm(norm: keras.layers.BatchNormalization) -> bool:
    """With renorm, Keras's own `call` updates the statistics, so freezing them takes a new trace."""
    return getattr(norm, "renorm", False)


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
        return Affine(factor=factor, offset=offset, exact=len(call.node.inputs) == 1)

    def _constants(self, rank: int) -> list[np.ndarray]:
        shape = [1] * rank
        shape[self.axis] = -1
        return [values.reshape(shape) for values in (self.scale, self.offset)]

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        values = {"scale": self.scale.tolist(), "offset": self.offset.tolist(), "axis": self.axis}
        return {**super().get_config(), **values}


def training_class(op: Any) -> type | None:
    return ScheduledBatchNorm if type(op) is keras.layers.BatchNormalization else None
