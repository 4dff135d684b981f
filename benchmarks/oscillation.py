"""The two remedies of Nagel et al. 2022 for weights that oscillate between two integer values, for the ablation."""

from typing import Any

import keras
import numpy as np
from keras import ops

from qat_plugin.layers.lookup import layers_of
from qat_plugin.layers.quantized_layer import QuantizedLayer
from qat_plugin.numerics.channels import as_columns


def _narrow_layers(qmodel: keras.Model) -> list[QuantizedLayer]:
    return [layer for layer in layers_of(qmodel, QuantizedLayer) if layer.qtype.bits < 8]


class _Annealed(keras.callbacks.Callback):
    def progress(self, batch: int) -> float:
        return (1 - np.cos(np.pi * batch / self.params["steps"])) / 2


class Dampening(_Annealed):
    """Adds each weight's squared rounding error to the loss, with a factor that rises to `last`."""

    def __init__(self, last: float = 1e-2) -> None:
        super().__init__()
        self.last, self.weight = last, keras.Variable(0.0, trainable=False)

    def on_train_begin(self, logs: Any = None) -> None:
        own_loss, layers = self.model.compute_loss, _narrow_layers(self.model)

        def distance(layer: QuantizedLayer) -> Any:
            columns = as_columns(layer.latent_kernel(), layer.channel_axes)
            scales = layer.scales(columns)
            clipped = ops.clip(columns / scales, layer.qtype.low, layer.qtype.high)
            return ops.sum(ops.square((clipped - ops.stop_gradient(ops.round(clipped))) * scales))

        self.model.compute_loss = lambda *a, **k: own_loss(*a, **k) + self.weight * sum(map(distance, layers))

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.weight.assign(self.last * self.progress(batch))


class Freezing(_Annealed):
    """Holds a weight at its usual integer once it turns back in too large a share of steps, at the end `last`."""

    def __init__(self, first: float = 0.3, last: float = 0.04, rate: float = 0.05) -> None:
        super().__init__()
        self.first, self.last, self.rate = first, last, rate

    def on_train_begin(self, logs: Any = None) -> None:
        self.state = {}
        for layer in _narrow_layers(self.model):
            qvalues = layer.qvalues_and_scales()[0].astype(np.float32)
            self.state[layer] = qvalues, qvalues, 0 * qvalues, 0 * qvalues, np.zeros(qvalues.shape, bool)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        threshold = self.first + (self.last - self.first) * self.progress(batch)
        for layer, (before, usual, direction, frequency, frozen) in self.state.items():
            qvalues, scales = layer.qvalues_and_scales()
            qvalues = np.where(frozen, before, qvalues)
            move = np.sign(qvalues - before)
            frequency = frequency + self.rate * ((move * direction < 0) - frequency)
            usual = usual + self.rate * (qvalues - usual)
            qvalues = np.where((frequency > threshold) & ~frozen, np.round(usual), qvalues)
            frozen = frozen | (frequency > threshold)
            held = qvalues * scales - (layer.offset.numpy() if layer.adaptive else 0)
            layer.kernel.assign(np.where(frozen, held, layer.kernel.numpy()))
            self.state[layer] = qvalues, usual, np.where(move, move, direction), frequency, frozen
