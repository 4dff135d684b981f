"""The layers that a model file has frozen, as after transfer learning."""

import keras

from qat_plugin.layers.lookup import layers_of
from qat_plugin.tracing.adapters import freeze_adapted_kernels


def unfreeze(qmodel: keras.Model) -> None:
    """Frozen batch norms stay so, as in Keras's own fine-tuning: a small set of data would ruin their statistics."""
    norms = [norm for norm in layers_of(qmodel, keras.layers.BatchNormalization) if not norm.trainable]
    for layer in layers_of(qmodel, keras.Layer):
        layer.trainable = True
    for norm in norms:
        norm.trainable = False
    freeze_adapted_kernels(qmodel)
