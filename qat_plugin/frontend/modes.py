"""Calls whose `training` argument the model's author fixed."""

from typing import Any

import keras

from qat_plugin.versioning import Versioned, serializable


def heeds_mode(op: Any) -> bool:
    return isinstance(op, keras.Layer) and any(part._call_has_training_arg for part in op._flatten_layers())


class LayerWrapper(Versioned, keras.Layer):
    """A layer that stands in for `layer`, which keeps its own shapes, masks and precision."""

    def __init__(self, layer: keras.Layer, **kwargs: Any) -> None:
        trainable = kwargs.pop("trainable", layer.trainable)
        super().__init__(**{"name": layer.name, **kwargs, "dtype": "float32", "autocast": False})
        self._trainable = trainable
        self.layer = layer
        self.supports_masking = layer.supports_masking
        self.built = True

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        kwargs.pop("training", None)
        return self.layer.compute_output_spec(*args, **kwargs)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return self.layer.compute_mask(inputs, previous_mask)

    def get_config(self) -> dict[str, Any]:
        # Keras gives an object its sharing id on the second sight, too late for a config nested this deep.
        keras.saving.serialize_keras_object(self.layer)
        return {**super().get_config(), "layer": keras.saving.serialize_keras_object(self.layer)}


@serializable
class FixedMode(LayerWrapper):
    """Calls `layer` in one mode, whatever the model's.

    A plain `layer(x, training=False)` in a graph would not do: Keras 3.12 overrides it, and 3.16 passes it on
    to every later layer.
    """

    def __init__(self, layer: keras.Layer, mode: bool, **kwargs: Any) -> None:
        super().__init__(layer, **kwargs)
        self.mode = mode

    def call(self, *args: Any, training: bool | None = None, **kwargs: Any) -> Any:
        outputs = self.layer(*args, training=self.mode, **kwargs)
        self._get_call_context().set_value("training", training)
        return outputs

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "mode": self.mode}
