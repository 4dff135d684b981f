"""Refuse a converted model that loses a mask on its way to a layer which read it in Keras 2."""

from typing import Any

import keras

from qat_plugin.errors import QATError
from qat_plugin.tracing.keras_private import calls_after, calls_of, mask_on, sublayers, takes_mask

# These take a mask only to hand it on, or do without it at inference.
_INDIFFERENT = keras.Model, keras.layers.TimeDistributed, keras.layers.BatchNormalization


def require_masks_kept(model: keras.Model) -> None:
    for layer in sublayers(model):
        drops_masks = isinstance(layer, keras.layers.TimeDistributed) and not layer.supports_masking
        if drops_masks and _gets_a_mask(layer) and (reader := _next_reader_of_masks(layer)) is not None:
            raise QATError(
                f"In Keras {keras.__version__}, the TimeDistributed layer {layer.name!r} drops the mask that "
                f"{reader.name!r} read in Keras 2, so padded steps would change the outputs. Use Keras 3.12, which "
                "hands it on, or call a Dense layer without TimeDistributed."
            )


def _gets_a_mask(layer: keras.Layer) -> bool:
    return any(mask_on(x) is not None for call in calls_of(layer) for x in call.input_tensors)


def _next_reader_of_masks(start: keras.Layer) -> keras.Layer | None:
    reached: list[Any] = [start]
    for op in reached:
        for later in (call.operation for call in calls_after(op) if isinstance(call.operation, keras.Layer)):
            parts = [later] if isinstance(later, keras.layers.TimeDistributed) else sublayers(later)
            if any(takes_mask(part) and not isinstance(part, _INDIFFERENT) for part in parts):
                return later
            if later not in reached and (later.supports_masking or isinstance(later, _INDIFFERENT)):
                reached.append(later)
    return None
