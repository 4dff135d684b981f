"""Keep Keras's mask on a tensor that was computed outside any layer."""

from typing import Any

import keras

from qat_plugin.tracing.keras_private import mask_on, takes_mask, with_mask


def in_place_of(old: Any, new: Any) -> Any:
    """`new`, with the mask of `old`."""
    mask = mask_on(old)
    return new if mask is None else with_mask(new, mask)


def heeds_masks(layer: Any) -> bool:
    return isinstance(layer, keras.Layer) and (layer.supports_masking or takes_mask(layer))
