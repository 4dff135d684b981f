"""Keep the ranges right for an optimizer's average of the weights, which Keras swaps in when `fit` ends."""

import keras

from qat_plugin.layers.activation import ActivationQuantizer
from qat_plugin.layers.lookup import layers_of
from qat_plugin.tracing.keras_private import updaters


def expect_averaged_weights(model: keras.Model) -> None:
    """From now on no range shrinks faster than the average forgets. Without `use_ema`, this lifts that limit."""
    optimizers = updaters(model.optimizer, model.trainable_variables) if getattr(model, "optimizer", None) else []
    momentum = max((float(each.ema_momentum) for each in optimizers if each.use_ema), default=0.0)
    stale = [layer for layer in layers_of(model, ActivationQuantizer) if layer.ema_momentum != momentum]
    for quantizer in stale:
        quantizer.ema_momentum = momentum
    if stale and model.train_function is not None:
        model.make_train_function(force=True)
