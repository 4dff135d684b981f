"""The uses of an embedding layer: a lookup, a head that is tied to its table, or a head with a kernel of its own."""

from typing import Any

import keras

from qat_plugin.frontend.copying import Copier
from qat_plugin.frontend.graph import Node


def is_reversed(node: Node) -> bool:
    is_reversible = isinstance(node.op, keras.layers.ReversibleEmbedding)
    return is_reversible and bool(node.args[1] if len(node.args) > 1 else node.kwargs.get("reverse"))


def ids_of_a_plain_lookup(layer: keras.Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """None unless the call does no more than pick rows by a dense tensor."""
    # With `mask_zero`, the second class sets the mask in its call.
    is_stock = type(layer) is keras.layers.Embedding or (
        type(layer) is keras.layers.ReversibleEmbedding and not layer.mask_zero
    )
    is_plain = is_stock and len(args) == 1 and not kwargs.get("reverse") and layer.activity_regularizer is None
    return args[0] if is_plain and not hasattr(args[0], "values") else None


def has_own_head(node: Node) -> bool:
    return is_reversed(node) and not node.op.tie_weights


def head_parts(node: Node) -> dict[str, keras.Layer]:
    whole, copier = node.op, Copier(share_weights=True)
    options = {"kernel_initializer": "zeros", "dtype": whole.reverse_dtype or whole.dtype_policy, "name": "head"}
    dense = keras.layers.Dense(whole.input_dim, use_bias=False, trainable=whole.trainable, **options)
    dense.build(node.inputs[0].shape)
    copier.knows(dense.kernel, whole.reverse_embeddings)
    return {"head": copier(dense)}


def logits(whole: keras.Layer, parts: dict[str, keras.Layer], x: Any) -> Any:
    cap, scores = whole.logit_soft_cap, parts["head"](x)
    return scores if cap is None else keras.ops.tanh(scores / cap) * cap
