"""The head of a `ReversibleEmbedding` that is not tied to its table: a dense layer that lives in the same layer."""

from typing import Any

import keras

from qat_plugin.frontend.copying import Copier
from qat_plugin.frontend.graph import Node


def is_reversed(node: Node) -> bool:
    is_reversible = isinstance(node.op, keras.layers.ReversibleEmbedding)
    return is_reversible and bool(node.args[1] if len(node.args) > 1 else node.kwargs.get("reverse"))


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
