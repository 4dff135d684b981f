"""Keep Keras's mask on a tensor that was computed outside any layer."""

from typing import Any

import keras

from qat_plugin.frontend.internals import sublayers


def in_place_of(old: Any, new: Any) -> Any:
    """`new`, with the mask of `old`."""
    from keras.src.backend.common.masking import get_keras_mask, set_keras_mask

    if (mask := get_keras_mask(old)) is not None:
        set_keras_mask(new, mask)
    return new


def heeds_masks(layer: Any) -> bool:
    return isinstance(layer, keras.Layer) and (layer.supports_masking or layer._call_has_mask_arg)


def makes_masks(layer: Any) -> bool:
    """A block may return the mask of a layer inside it without saying so."""
    parts = sublayers(layer) if isinstance(layer, keras.Layer) else []
    return any(isinstance(part, keras.layers.Masking) or getattr(part, "mask_zero", False) for part in parts)
