"""Put the quantizers' state into the logs of `fit`."""

from typing import Any

import keras
from keras import ops

from qat_plugin.layers.activation import ActivationQuantizer
from qat_plugin.layers.lookup import layers_of, require_trainable
from qat_plugin.layers.quantized_layer import QuantizedLayer
from qat_plugin.numerics.error import relative, squares


class QuantizationLogger(keras.callbacks.Callback):
    """Logs ranges, clipping rates and relative quantization errors at the end of each epoch.

    The figures are the largest of any layer; `per_layer` adds each layer's own. Activations are measured on a
    sample of the epoch's last batch. List this callback before `CSVLogger` and `TensorBoard`.
    """

    def __init__(self, per_layer: bool = False) -> None:
        super().__init__()
        self.per_layer = per_layer

    def on_train_begin(self, logs: Any = None) -> None:
        require_trainable(self.model, "QuantizationLogger")
        self._measure(True)

    def on_train_end(self, logs: Any = None) -> None:
        self._measure(False)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        figures: dict[str, dict[str, Any]] = {}
        for quantizer in layers_of(self.model, ActivationQuantizer):
            clipped, error = quantizer.clipped_and_error.numpy()
            lowest, highest = quantizer.ends()
            limit = max(highest, -lowest) if quantizer.qtype.asymmetric else highest
            figures[quantizer.name] = {"range": limit, "clipping_rate": clipped, "activation_error": error}
        for wrapper in layers_of(self.model, QuantizedLayer):
            qvalues, scales = wrapper.qvalues_and_scales()
            kernel = ops.convert_to_numpy(wrapper.exact_kernel())
            figures[wrapper.name] = {"weight_error": relative(squares(kernel, qvalues * scales))}
        largest: dict[str, float] = {}
        for layer, values in figures.items():
            for name, value in values.items():
                largest[f"qat_{name}"] = max(largest.get(f"qat_{name}", 0.0), float(value))
                if self.per_layer:
                    logs[f"qat_{name}/{layer}"] = float(value)
        logs.update(largest)

    def _measure(self, on: bool) -> None:
        for quantizer in layers_of(self.model, ActivationQuantizer):
            quantizer.measuring = on
        self.model.make_train_function(force=True)
