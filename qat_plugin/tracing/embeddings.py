"""The uses of an embedding layer: a lookup, a head that is tied to its table, or a head with a kernel of its own."""

from typing import Any

import keras

from qat_plugin.tracing.graph import Node


def is_reversed(node: Node) -> bool:
    if not isinstance(node.op, keras.layers.ReversibleEmbedding):
        return False
    reverse = node.args[1] if len(node.args) > 1 else node.kwargs.get("reverse")
    return bool(reverse)


def ids_of_a_plain_lookup(layer: keras.Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """None unless the call does no more than pick rows by a dense tensor."""
    # With `mask_zero`, the second class sets the mask in its call.
    is_stock = type(layer) is keras.layers.Embedding or (
        type(layer) is keras.layers.ReversibleEmbedding and not layer.mask_zero
    )
    is_plain = is_stock and len(args) == 1 and not kwargs.get("reverse") and layer.activity_regularizer is None
    return args[0] if is_plain and not hasattr(args[0], "values") else None
