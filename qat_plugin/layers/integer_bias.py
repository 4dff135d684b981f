"""The wrapper for runtimes that add an int32 bias."""

from typing import Any

from keras import ops

from qat_plugin.layers.quantized_layer import QuantizedLayer
from qat_plugin.lowering.biases import LARGEST_BIAS_QVALUE
from qat_plugin.numerics.channels import as_columns
from qat_plugin.numerics.shared_trace import traced_once
from qat_plugin.versioning import serializable


@traced_once
def _rounding_shift(bias: Any, scales: Any) -> Any:
    """What rounding adds to `bias`. Nothing in a dead channel, whose scale is yet to be chosen."""
    qvalues = bias / scales
    return ops.where(ops.abs(qvalues) < LARGEST_BIAS_QVALUE, (ops.round(qvalues) - qvalues) * scales, 0.0)


@serializable
class IntegerBiasLayer(QuantizedLayer):
    """At inference, adds the error that export will make when it folds the batch norm and rounds the bias.

    The shift is under half of the input's scale times the kernel's. But it changes some integer values, and in a deep
    network those change one prediction in fifty.
    """

    def call(self, *args: Any, training: bool | None = None, **kwargs: Any) -> Any:
        outputs = super().call(*args, training=training, **kwargs)
        quantizer, norm = self.neighbours()
        if training or self.dormant or quantizer is None or quantizer.dormant:
            return outputs
        if not (norm or self.layer.use_bias):
            return outputs
        bias = ops.cast(self.layer.bias, "float32") if self.layer.use_bias else 0.0
        if norm is not None:
            gamma = norm.gamma if norm.scale else 1.0
            beta = norm.beta if norm.center else 0.0
            inverse_factor = ops.sqrt(norm.moving_variance + norm.epsilon) / gamma
            bias = bias - norm.moving_mean + beta * inverse_factor
        scales = self.scales(as_columns(self.exact_kernel(), self.channel_axes))
        shift = _rounding_shift(bias, scales * quantizer.scale())
        shift = ops.cast(ops.stop_gradient(shift), outputs.dtype)
        if getattr(self.layer, "data_format", "") == "channels_first":
            shift = ops.reshape(shift, (-1, *[1] * (len(outputs.shape) - 2)))
        return outputs + shift
