"""Keep Keras's mask on a tensor that was computed outside any layer."""

from typing import Any

from keras.src.backend.common.masking import get_keras_mask, set_keras_mask


def in_place_of(old: Any, new: Any) -> Any:
    """`new`, with the mask of `old`."""
    if (mask := get_keras_mask(old)) is not None:
        set_keras_mask(new, mask)
    return new
