"""The two remedies of Nagel et al. 2022 for weights that oscillate between two codes, for the ablation."""

from typing import Any

import keras
import numpy as np
from keras import ops

from qat_plugin.layers.lookup import layers_of
from qat_plugin.layers.quantized_layer import QuantizedLayer
from qat_plugin.numerics.channels import as_columns


def _narrow_layers(qmodel: keras.Model) -> list[QuantizedLayer]:
    return [layer for layer in layers_of(qmodel, QuantizedLayer) if layer.grid.bits < 8]


class _Annealed(keras.callbacks.Callback):
    def progress(self, batch: int) -> float:
        return (1 - np.cos(np.pi * batch / self.params["steps"])) / 2


class Dampening(_Annealed):
    """Adds the squared distance of each weight from its code to the loss, with a weight that rises to `last`."""

    def __init__(self, last: float = 1e-2) -> None:
        super().__init__()
        self.last, self.weight = last, keras.Variable(0.0, trainable=False)

    def on_train_begin(self, logs: Any = None) -> None:
        own_loss, layers = self.model.compute_loss, _narrow_layers(self.model)

        def distance(layer: QuantizedLayer) -> Any:
            columns = as_columns(layer.latent_kernel(), layer.channel_axes)
            steps = layer.steps(columns)
            clipped = ops.clip(columns / steps, layer.grid.low, layer.grid.high)
            return ops.sum(ops.square((clipped - ops.stop_gradient(ops.round(clipped))) * steps))

        self.model.compute_loss = lambda *a, **k: own_loss(*a, **k) + self.weight * sum(map(distance, layers))

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.weight.assign(self.last * self.progress(batch))


class Freezing(_Annealed):
    """Holds a weight at its usual code once it turns back in more than a share of steps that falls to `last`."""

    def __init__(self, first: float = 0.3, last: float = 0.04, rate: float = 0.05) -> None:
        super().__init__()
        self.first, self.last, self.rate = first, last, rate

    def on_train_begin(self, logs: Any = None) -> None:
        self.state = {}
        for layer in _narrow_layers(self.model):
            codes = layer.codes_and_steps()[0].astype(np.float32)
            self.state[layer] = codes, codes, 0 * codes, 0 * codes, np.zeros(codes.shape, bool)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        threshold = self.first + (self.last - self.first) * self.progress(batch)
        for layer, (before, usual, direction, frequency, frozen) in self.state.items():
            codes, steps = layer.codes_and_steps()
            codes = np.where(frozen, before, codes)
            move = np.sign(codes - before)
            frequency = frequency + self.rate * ((move * direction < 0) - frequency)
            usual = usual + self.rate * (codes - usual)
            codes = np.where((frequency > threshold) & ~frozen, np.round(usual), codes)
            frozen = frozen | (frequency > threshold)
            held = codes * steps - (layer.offset.numpy() if layer.adaptive else 0)
            layer.kernel.assign(np.where(frozen, held, layer.kernel.numpy()))
            self.state[layer] = codes, usual, np.where(move, move, direction), frequency, frozen
