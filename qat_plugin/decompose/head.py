"""The head of a `ReversibleEmbedding` that is not tied to its table is a dense layer."""

from typing import Any

import keras

from qat_plugin.decompose.builders import PartBuilder
from qat_plugin.tracing.copying import Copier
from qat_plugin.tracing.embeddings import is_reversed
from qat_plugin.tracing.graph import Node, Tensor


def applies_to(node: Node) -> bool:
    return is_reversed(node) and not node.op.tie_weights


def split(parts: PartBuilder) -> Tensor:
    whole, x = parts.whole.op, parts.whole.inputs[0]
    dense = parts.layer("head", lambda name: _dense(whole, name, x))
    logits, cap = dense(x), whole.logit_soft_cap
    return logits if cap is None else keras.ops.tanh(logits / cap) * cap


def _dense(whole: Any, name: str, x: Tensor) -> keras.Layer:
    """Its kernel is the whole's own variable."""
    dense = keras.layers.Dense(
        whole.input_dim,
        use_bias=False,
        kernel_initializer="zeros",
        trainable=whole.trainable,
        dtype=whole.reverse_dtype or whole.dtype_policy,
        name=name,
    )
    dense.build(x.shape)
    copier = Copier(share_weights=True)
    copier.knows(dense.kernel, whole.reverse_embeddings)
    return copier(dense)
