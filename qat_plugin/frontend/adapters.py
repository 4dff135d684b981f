"""A layer's kernel, with the update of Keras's LoRA adapters if it has them. `name` is the kernel's attribute."""

from typing import Any

import keras
import numpy as np
from keras import ops


def adapters_of(layer: keras.Layer, name: str) -> list[keras.Variable]:
    has_them = getattr(layer, "lora_enabled", False) and hasattr(layer, f"lora_{name}_a")
    return [getattr(layer, f"lora_{name}_{side}") for side in "ab"] if has_them else []


def stored_kernel(layer: keras.Layer, name: str = "kernel") -> keras.Variable:
    """The variable that the update is added to."""
    return getattr(layer, f"_{name}" if adapters_of(layer, name) else name)


def merged_kernel(layer: keras.Layer, name: str = "kernel") -> Any:
    """In float32. Keras's own sum is in the layer's precision, which may be too coarse to round again."""
    kernel = ops.cast(stored_kernel(layer, name), "float32")
    if adapters := adapters_of(layer, name):
        return kernel + ops.matmul(adapters[0] * (layer.lora_alpha / layer.lora_rank), adapters[1])
    return kernel


def set_kernel(layer: keras.Layer, name: str, values: Any) -> None:
    """The update is then zero, and the adapters can go on training."""
    stored_kernel(layer, name).assign(values)
    for adapter in adapters_of(layer, name)[1:]:
        adapter.assign(np.zeros(adapter.shape))
