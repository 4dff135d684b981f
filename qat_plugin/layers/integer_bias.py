"""The wrapper for runtimes that add an int32 bias."""

from typing import Any

import keras
from keras import ops

from qat_plugin.layers.activation import Quantizer
from qat_plugin.layers.wrapper import QuantizedLayer
from qat_plugin.numerics.bias import rounding_shift
from qat_plugin.numerics.channels import as_columns
from qat_plugin.versioning import serializable


@serializable
class IntegerBiasLayer(QuantizedLayer):
    """At inference, shifts its result as rounding the bias will, with the batch norm after it folded in.

    The shift is under half of the input's step times the kernel's. But it flips some codes, and in a deep network
    those change one prediction in fifty.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.sit_between(None, None)

    def sit_between(self, quantizer: Quantizer | None, norm: keras.Layer | None) -> None:
        # In a closure, or Keras would count their weights as this layer's.
        self._neighbours = lambda: (quantizer, norm)

    def call(self, *args: Any, training: bool | None = None, **kwargs: Any) -> Any:
        outputs = super().call(*args, training=training, **kwargs)
        quantizer, norm = self._neighbours()
        if training or quantizer is None or not (norm or self.layer.use_bias):
            return outputs
        bias = ops.cast(self.layer.bias, "float32") if self.layer.use_bias else 0.0
        if norm is not None:
            reach = ops.sqrt(norm.moving_variance + norm.epsilon) / (norm.gamma if norm.scale else 1.0)
            bias = bias - norm.moving_mean + (norm.beta if norm.center else 0.0) * reach
        steps = self.steps(as_columns(ops.cast(self.kernel, "float32"), self.channel_axes))
        shift = ops.cast(ops.stop_gradient(rounding_shift(bias, steps * quantizer.step())), outputs.dtype)
        if getattr(self.layer, "data_format", "") == "channels_first":
            shift = ops.reshape(shift, (-1, *[1] * (len(outputs.shape) - 2)))
        return outputs + shift

    def get_config(self) -> dict[str, Any]:
        # Twice, as in `Shell`, so that loading finds the model's own layers.
        keras.saving.serialize_keras_object(list(self._neighbours()))
        return {**super().get_config(), "between": keras.saving.serialize_keras_object(list(self._neighbours()))}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        layer = super().from_config({key: value for key, value in config.items() if key != "between"})
        layer.sit_between(*keras.saving.deserialize_keras_object(config["between"]))
        return layer
