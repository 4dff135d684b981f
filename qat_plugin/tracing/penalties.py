"""Keep the activity regularizer of a layer or a nested model whose calls take its place."""

import inspect
from typing import Any

import keras
from keras import tree

from qat_plugin.tracing.graph import Graph, Node, fresh_name, like
from qat_plugin.tracing.keras_private import sublayers


def adds_a_loss(op: Any) -> bool:
    """Whether a call of it adds one, by an activity regularizer or by `add_loss`, at any depth."""
    if not isinstance(op, keras.Layer):
        return False
    return calls_add_loss(op) or any(layer.activity_regularizer is not None for layer in sublayers(op))


def calls_add_loss(layer: keras.Layer) -> bool:
    """Or a layer inside it does."""
    codes = (getattr(inspect.unwrap(type(part).call), "__code__", None) for part in sublayers(layer))
    return any(code and "add_loss" in code.co_names for code in codes)


def with_activity_penalty(body: Graph, whole: Node) -> Graph:
    """`body`, with each result passing through a stock layer that has the whole's regularizer."""
    regularizer = whole.op.activity_regularizer
    # A layer that stays in its block adds the penalty itself.
    if regularizer is None or whole.kept or (whole.parents and whole.parents[-1].kept):
        return body
    taken = body.names()
    penalties = []
    for result in body.outputs:
        name = fresh_name("penalty", taken)
        layer = keras.layers.Identity(name=name, dtype=whole.op.dtype_policy, autocast=False)
        layer.activity_regularizer = regularizer
        penalties.append(Node(name, layer, (result,), {}, [like(result)]))
    outputs = tree.pack_sequence_as(body.output_structure, [node.outputs[0] for node in penalties])
    return Graph(body.name, body.input_structure, outputs, body.output_names, [*body.nodes, *penalties])
