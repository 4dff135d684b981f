"""A layer's kernel, with the update of Keras's LoRA adapters if it has them. `name` is the kernel's attribute."""

from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from qat_plugin.tracing.keras_private import kernel_without_lora, sublayers


def adapters_of(layer: keras.Layer, name: str) -> list[keras.Variable]:
    has_them = getattr(layer, "lora_enabled", False) and hasattr(layer, f"lora_{name}_a")
    return [getattr(layer, f"lora_{name}_{side}") for side in "ab"] if has_them else []


def stored_kernel(layer: keras.Layer, name: str = "kernel") -> keras.Variable:
    """The kernel's own variable, without the LoRA update."""
    return kernel_without_lora(layer, name) if adapters_of(layer, name) else getattr(layer, name)


def merged_kernel(layer: keras.Layer, name: str = "kernel") -> Any:
    """The kernel plus the LoRA update, in float32. Keras sums in the layer's dtype, which may be too coarse."""
    kernel = ops.cast(stored_kernel(layer, name), "float32")
    if adapters := adapters_of(layer, name):
        return kernel + ops.matmul(adapters[0] * (layer.lora_alpha / layer.lora_rank), adapters[1])
    return kernel


def set_kernel(layer: keras.Layer, name: str, values: Any) -> None:
    """Assign the kernel and reset the LoRA update to zero, in a way that lets the adapters go on training."""
    stored_kernel(layer, name).assign(values)
    for adapter in adapters_of(layer, name)[1:]:
        adapter.assign(np.zeros(adapter.shape))


class Adapted(NamedTuple):
    """A kernel that has adapters."""

    layer: keras.Layer
    name: str


def adapted_kernels(model: keras.Layer) -> list[Adapted]:
    """Each once, though a layer and its parts share their variables."""
    found: dict[int, Adapted] = {}
    for layer in sublayers(model):
        for name in ("kernel", "embeddings"):
            if adapters_of(layer, name):
                found.setdefault(id(stored_kernel(layer, name)), Adapted(layer, name))
    return list(found.values())


def freeze_adapted_kernels(model: keras.Layer) -> None:
    """Setting a layer's `trainable` frees the kernel that LoRA had frozen."""
    for kernel in adapted_kernels(model):
        stored_kernel(*kernel).trainable = False


def restart_dead_adapters(model: keras.Layer) -> None:
    """Keras loads both adapters as zeros, and then neither gets a gradient. The update stays zero."""
    for seed, kernel in enumerate(adapted_kernels(model)):
        a, b = adapters_of(*kernel)
        if a.trainable and not (ops.any(a != 0) or ops.any(b != 0)):
            a.assign(keras.initializers.HeUniform(seed)(a.shape, a.dtype))
