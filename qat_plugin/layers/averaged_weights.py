"""Keep the ranges right for an optimizer's average of the weights, which Keras swaps in when `fit` ends."""

from typing import Any

import keras

from qat_plugin.layers.activation import ActivationQuantizer
from qat_plugin.layers.lookup import layers_of


def expect_averaged_weights(model: keras.Model) -> None:
    """From now on no range shrinks faster than the average forgets. Without `use_ema`, this lifts that limit."""
    optimizer: Any = getattr(model, "optimizer", None)
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    momentum = float(optimizer.ema_momentum) if getattr(optimizer, "use_ema", False) else 0.0
    stale = [layer for layer in layers_of(model, ActivationQuantizer) if layer.ema_momentum != momentum]
    for quantizer in stale:
        quantizer.ema_momentum = momentum
    if stale and model.train_function is not None:
        model.make_train_function(force=True)
