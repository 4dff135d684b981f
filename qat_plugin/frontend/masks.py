"""Keep Keras's mask on a tensor that was computed outside any layer."""

from typing import Any

import keras


def mask_on(tensor: Any) -> Any:
    """The Keras mask of a back end's tensor, or None."""
    from keras.src.backend.common.masking import get_keras_mask

    return get_keras_mask(tensor)


def in_place_of(old: Any, new: Any) -> Any:
    """`new`, with the mask of `old`."""
    return new if (mask := mask_on(old)) is None else with_mask(new, mask)


def with_mask(tensor: Any, mask: Any) -> Any:
    from keras.src.backend.common.masking import set_keras_mask

    set_keras_mask(tensor, mask)
    return tensor


def takes_mask(layer: Any) -> bool:
    """Whether its `call` has a `mask` argument."""
    return isinstance(layer, keras.Layer) and layer._call_has_mask_arg


def heeds_masks(layer: Any) -> bool:
    return isinstance(layer, keras.Layer) and (layer.supports_masking or takes_mask(layer))
