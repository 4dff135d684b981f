"""Let a model with LoRA go on from its file where it stopped.

Keras saves a kernel with the adapters' update merged in, and loads both adapters as zeros, which get no gradient. So a
file also gets the kernel and its adapters apart, in an HDF5 group that a model without them ignores.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from qat_plugin.tracing.adapters import (
    Adapted,
    adapted_kernels,
    adapters_of,
    merged_kernel,
    stored_kernel,
)
from qat_plugin.tracing.keras_private import layers_in_files
from qat_plugin.tracing.saving import WeightsFile

_GROUP = "qat_adapters"
# Keras merges in the layer's dtype, which may be bfloat16.
_MERGE_ERROR = 2**-6


class SavesAdapters:
    """Mixin for models, whose `save_own_variables` and `load_own_variables` run inside these blocks."""

    @contextlib.contextmanager
    def saving_adapters(self: Any, store: Any) -> Iterator[None]:
        kernels = {} if isinstance(store, dict) else _not_yet_written(self, store)
        file = WeightsFile(store) if kernels else None
        yield
        for index, kernel in kernels.items():
            assert file
            values = {key: ops.cast(variable, "float32") for key, variable in _variables(kernel).items()}
            file.write(f"{_GROUP}/{index}", {**values, "factor": _factor(kernel)})

    @contextlib.contextmanager
    def loading_adapters(self: Any, store: Any) -> Iterator[None]:
        kernels = [] if isinstance(store, dict) else adapted_kernels(self)
        file = WeightsFile(store) if kernels else None
        yield
        if file:
            saved = [(kernel, file.read(f"{_GROUP}/{index}")) for index, kernel in enumerate(kernels)]
            vars(self)["_after_loading"] = functools.partial(_restore, saved)

    @property
    def _zz_loaded(self) -> None:
        """Keras has no hook for the end of a load. It walks the attributes by name, so it reads this one last."""
        if restore := vars(self).pop("_after_loading", None):
            restore()


def _not_yet_written(model: keras.Model, store: Any) -> dict[int, Adapted]:
    """A model around this one has written those of all its layers."""
    written = vars(store).setdefault(_GROUP, set())
    kernels = {index: kernel for index, kernel in enumerate(adapted_kernels(model)) if kernel not in written}
    written.update(kernels.values())
    return kernels


def _variables(kernel: Adapted) -> dict[str, keras.Variable]:
    a, b = adapters_of(*kernel)
    return {"kernel": stored_kernel(*kernel), "a": a, "b": b}


def _factor(kernel: Adapted) -> float:
    return kernel.layer.lora_alpha / kernel.layer.lora_rank


def _restore(saved: list[tuple[Adapted, dict[str, Any]]]) -> None:
    for kernel, entries in saved:
        if _has_loaded(kernel, entries):
            for key, variable in _variables(kernel).items():
                variable.assign(entries[key])


def _has_loaded(kernel: Adapted, entries: dict[str, Any]) -> bool:
    """Whether the layer now holds the sum of these entries. With other adapters, it stays with what Keras loaded."""
    shapes = {key: np.shape(value) for key, value in entries.items()}
    wanted = {key: tuple(variable.shape) for key, variable in _variables(kernel).items()}
    if shapes != {**wanted, "factor": ()} or entries["factor"] != _factor(kernel):
        return False
    merged = entries["kernel"] + _factor(kernel) * (entries["a"] @ entries["b"])
    error = np.abs(ops.convert_to_numpy(merged_kernel(*kernel)) - merged)
    return bool(error.max() <= _MERGE_ERROR * np.abs(merged).max())


def lora_settings(block: keras.Layer) -> dict[str, list[float]]:
    """The arguments of `enable_lora` by each layer's path. The config of the block's class knows nothing of them."""
    layers = layers_in_files(block) if adapted_kernels(block) else {}
    adapted = {path: layer for path, layer in layers.items() if getattr(layer, "lora_enabled", False)}
    return {path: [layer.lora_rank, layer.lora_alpha] for path, layer in adapted.items()}


def enable_lora(block: keras.Layer, settings: dict[str, list[float]]) -> None:
    layers = layers_in_files(block) if settings else {}
    for path, layer in layers.items():
        if path in settings and not layer.lora_enabled:
            layer.enable_lora(*settings[path])
