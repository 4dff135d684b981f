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
    """What rounding adds to `bias`. Nothing in a dead channel, whose grid is yet to be chosen."""
    qvalues = bias / scales
    return ops.where(ops.abs(qvalues) < LARGEST_BIAS_QVALUE, (ops.round(qvalues) - qvalues) * scales, 0.0)


@serializable
class IntegerBiasLayer(QuantizedLayer):
    """At inference, adds the error that export will make when it folds the batch norm and rounds the bias.

    The shift is under half of the input's step times the kernel's. But it flips some codes, and in a deep network
    those change one prediction in fifty.
    """

    def call(self, *args: Any, training: bool | None = None, **kwargs: Any) -> Any:
        outputs = super().call(*args, training=training, **kwargs)
        quantizer, norm = self.neighbours()
        if training or self.dormant or quantizer is None or quantizer.dormant or not (norm or self.layer.use_bias):
            return outputs
        bias = ops.cast(self.layer.bias, "float32") if self.layer.use_bias else 0.0
        if norm is not None:
            reach = ops.sqrt(norm.moving_variance + norm.epsilon) / (norm.gamma if norm.scale else 1.0)
            bias = bias - norm.moving_mean + (norm.beta if norm.center else 0.0) * reach
        scales = self.scales(as_columns(self.exact_kernel(), self.channel_axes))
        shift = ops.cast(ops.stop_gradient(_rounding_shift(bias, scales * quantizer.scale())), outputs.dtype)
        if getattr(self.layer, "data_format", "") == "channels_first":
            shift = ops.reshape(shift, (-1, *[1] * (len(outputs.shape) - 2)))
        return outputs + shift
