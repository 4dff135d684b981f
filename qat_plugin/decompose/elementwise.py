"""A layer's own activation, swish, and a sum or product of many tensors: each is several ops in an integer runtime."""

from dataclasses import replace
from functools import partial
from typing import Any

import keras
from keras import activations, layers

from qat_plugin.decompose.builders import LAST, PartBuilder, WholeBuilder
from qat_plugin.decompose.primitives import Step
from qat_plugin.ir.ops import Pointwise, Weighted
from qat_plugin.tracing.copying import Copier
from qat_plugin.tracing.graph import Node, Tensor, like, mask_of
from qat_plugin.tracing.importing import op_of
from qat_plugin.tracing.parts import stock_class
from qat_plugin.tracing.rows.arithmetic import activation_name

# Each of these is its input times a gate. Both runtimes have fast and exact integer kernels for the two parts.
_GATES = {"silu": "sigmoid", "hard_silu": "hard_sigmoid"}
_GATED = {gate: function for function, gate in _GATES.items()}
_MERGES = layers.Add, layers.Multiply


def has_activation(node: Node) -> bool:
    op = op_of(node)
    return isinstance(op, Weighted) and op.activation is not None


def split_activation(parts: PartBuilder) -> Tensor:
    """The kernel stays the same call under the same name, for rules and for the block that it may be in."""
    whole = parts.whole
    linear = parts.once("linear", lambda: _with_activation(whole.op, activations.linear, regularizer=None))
    x = like(whole.outputs[0])
    parts.nodes.append(replace(whole, op=linear, outputs=[x]))
    return _add_last(parts, "activation", partial(layers.Activation, whole.op.activation), x)


def join_activation(wholes: WholeBuilder, node: Node) -> Node | None:
    if node.whole_if("activation") is None or stock_class(node.op) is not layers.Activation:
        return None
    kernel = wholes.graph.producer.get(node.inputs[0])
    if kernel is None or getattr(kernel.op, "activation", None) is not activations.linear:
        return None
    if wholes.graph.sole_consumer(node.inputs[0]) is None:
        return None
    layer = wholes.layer(kernel, lambda: _with_activation(kernel.op, node.op.activation, node.op.activity_regularizer))
    return replace(kernel, op=layer, outputs=node.outputs)


def _with_activation(layer: keras.Layer, activation: Any, regularizer: Any) -> keras.Layer:
    copy = Copier(share_weights=True)(layer)
    copy.activation = activation
    copy.activity_regularizer = regularizer
    return copy


def is_gated(node: Node) -> bool:
    op = op_of(node)
    return isinstance(op, Pointwise) and op.function in _GATES


def split_gate(parts: PartBuilder) -> Tensor:
    x = parts.whole.inputs[0]
    function = _GATES[op_of(parts.whole).function]
    gate = _part(parts, "gate", partial(layers.Activation, function))
    opening = parts.add("gate", gate, x, like(parts.whole.outputs[0]))
    # Keras's layer would put zeros where there is a mask.
    product = layers.Multiply if mask_of(x) is None else partial(Step, "multiply", {}, ends=True)
    return _add_last(parts, LAST, product, [x, opening])


def join_gate(wholes: WholeBuilder, product: Node) -> Node | None:
    if stock_class(product.op) not in (layers.Multiply, Step) or len(product.inputs) != 2:
        return None
    x, opening = product.inputs
    gate = _earlier_part(wholes, opening, "gate", layers.Activation)
    if gate is None or gate.inputs[0] is not x or activation_name(gate.op) not in _GATED:
        return None
    return _in_place_of(wholes, product, partial(layers.Activation, _GATED[activation_name(gate.op)]), x)


def merges_many(node: Node) -> bool:
    return type(node.op) in _MERGES and len(node.inputs) > 2


def split_merge(parts: PartBuilder) -> Tensor:
    cls, result = type(parts.whole.op), parts.whole.outputs[0]
    total, *others, last = parts.whole.inputs
    for count, other in enumerate(others, 2):
        layer = _part(parts, f"partial_{count}", cls)
        shape = layer.compute_output_shape([total.shape, other.shape])
        partial_result = like(Tensor(shape, result.dtype), masked=mask_of(result) is not None)
        total = parts.add("partial", layer, [total, other], partial_result)
    return _add_last(parts, LAST, cls, [total, last])


def join_merge(wholes: WholeBuilder, last: Node) -> Node | None:
    cls, operands = stock_class(last.op), last.inputs
    if cls not in _MERGES:
        return None
    while earlier := _earlier_part(wholes, operands[0], "partial", cls):
        operands = [*earlier.inputs, *operands[1:]]
    # A call on only two tensors was not split, but is of the same layer as one that was.
    is_joined = len(operands) > len(last.inputs) or wholes.is_made(last)
    return _in_place_of(wholes, last, cls, operands) if is_joined else None


def _part(parts: PartBuilder, role: str, make: Any) -> keras.Layer:
    policy = getattr(parts.whole.op, "dtype_policy", parts.whole.outputs[0].dtype)
    return parts.layer(role, lambda name: make(name=name, dtype=policy))


def _add_last(parts: PartBuilder, role: str, make: Any, argument: Any) -> Tensor:
    """The part that gives the whole's result also has its activity regularizer."""
    layer = _part(parts, role, make)
    layer.activity_regularizer = getattr(parts.whole.op, "activity_regularizer", None)
    return parts.add(role, layer, argument, parts.whole.outputs[0])


def _earlier_part(wholes: WholeBuilder, tensor: Tensor, role: str, cls: type) -> Node | None:
    """The part that gives `tensor`, if nothing but the next part reads it."""
    node = wholes.graph.producer.get(tensor)
    if node is None or node.whole_if(role) is None or stock_class(node.op) is not cls:
        return None
    return node if wholes.graph.sole_consumer(tensor) else None


def _in_place_of(wholes: WholeBuilder, last: Node, make: Any, argument: Any) -> Node:
    layer = wholes.layer(last, lambda: make(name=last.name, dtype=last.op.dtype_policy))
    layer.activity_regularizer = last.op.activity_regularizer
    return replace(last, op=layer, args=(argument,))
