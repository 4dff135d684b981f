"""A wrapper's neighbours: the quantizer before it and the batch norm after it.

A reference to another layer does not survive every way of saving. So a wrapper that is built from its config finds
them in the graph that it is called in.
"""

from collections.abc import Callable
from typing import Any

import keras

from qat_plugin.layers.activation import Quantizer
from qat_plugin.tracing.graph import Tensor
from qat_plugin.tracing.history import first_source, readers
from qat_plugin.tracing.keras_private import maker
from qat_plugin.tracing.saving import without_fixed_mode

# A closure, or Keras would count the neighbours' weights as the wrapper's.
Neighbours = Callable[[], tuple[Any, Any]]


def given(quantizer: Quantizer | None, norm: keras.Layer | None) -> Neighbours:
    return lambda: (quantizer, norm)


def around(source: Tensor, result: Tensor, has_quantizer: bool, has_norm: bool) -> Neighbours:
    """The neighbours of the call from `source` to `result`. A model that was cut there may have lost either."""

    def find() -> tuple[Any, Any]:
        tensor = source if has_quantizer else None
        while tensor is not None and not isinstance(maker(tensor), Quantizer):
            tensor = first_source(tensor)
        after = map(without_fixed_mode, readers(result) if has_norm else ())
        norm = next((op for op in after if isinstance(op, keras.layers.BatchNormalization)), None)
        return None if tensor is None else maker(tensor), norm

    return find
