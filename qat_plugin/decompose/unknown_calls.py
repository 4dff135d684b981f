"""Put known calls in the place of one that has no row and no weights, such as a Lambda or `ops.glu`.

Its own trace says what it does. It is opened only if every call in it is known, and if that is all that it does.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import keras
from keras import layers

from qat_plugin.decompose.formulas import formula_for
from qat_plugin.ir import ops
from qat_plugin.ir.patterns import between_kernels
from qat_plugin.tracing.blocks import Untraceable
from qat_plugin.tracing.bodies import opened
from qat_plugin.tracing.call import Call, OwnLayer, as_array
from qat_plugin.tracing.graph import Graph, Node, fresh_name, like, mask_of, stand_ins, substitute
from qat_plugin.tracing.importing import holds_kernels, is_unknown, op_of
from qat_plugin.tracing.modes import LayerWrapper
from qat_plugin.versioning import serializable


@serializable
class OnlyInTraining(OwnLayer, LayerWrapper):
    """Holds a layer that hands its input on at inference, such as stochastic depth."""

    def call(self, *args: Any, training: bool | None = None, **kwargs: Any) -> Any:
        return self.layer(*args, training=training, **kwargs)

    def as_op(self, call: Call) -> ops.Op:
        return ops.Identity(origin=type(self.layer).__name__, augments=True)


def with_unknown_calls_opened(graph: Graph, is_wanted: Callable[[Node], bool]) -> Graph:
    nodes: list[Node] = []
    taken = graph.names()
    inner = between_kernels(graph, holds_kernels)
    wrapped: dict[str, OnlyInTraining] = {}
    for node in graph.nodes:
        # A kept block is traced again without its surroundings.
        rounds_constants = node in inner and not any(parent.kept for parent in node.parents)
        body = _body(node, rounds_constants) if is_wanted(node) else None
        parents = (*node.parents, node)
        if body is None:
            nodes.append(node)
        elif not body.nodes:
            if node.name not in wrapped:
                wrapped[node.name] = OnlyInTraining(node.op)
            nodes.append(replace(node, op=wrapped[node.name], parents=parents))
        else:
            counts = Counter[str]()
            for call in _in_place_of(node, body):
                kind = type(call.op).__name__.lower()
                name = fresh_name(f"{node.name}.{kind}_{counts[kind]}", taken)
                counts[kind] += 1
                nodes.append(replace(call, name=name, parents=parents, key=""))
    return graph.with_nodes(nodes)


def _in_place_of(node: Node, body: Graph) -> list[Node]:
    """The body's calls, on the node's own inputs and outputs."""
    same = dict(zip([*body.inputs, *body.outputs], [*node.inputs, *node.outputs], strict=True))
    return [replace(call.reading(same), outputs=substitute(call.outputs, same)) for call in body.nodes]


def _body(node: Node, rounds_constants: bool, is_traced: bool = False) -> Graph | None:
    """The call as a graph of known calls, or None. An empty graph means a layer that acts only in training.

    `is_traced` marks a call that came from tracing an operation. Tracing it again would give only itself.
    """
    is_plain = all("float" in x.dtype and mask_of(x) is None for x in (*node.inputs, *node.outputs))
    has_a_loss = getattr(node.op, "activity_regularizer", None) is not None
    if not (is_plain and is_unknown(node)) or getattr(node.op, "weights", None) or has_a_loss or node.training:
        return None
    if type(node.op).__name__ in _WITH_A_CONSTANT_KERNEL and (layer := _as_a_layer(node)) is not None:
        call = Node(layer.name, layer, (like(node.inputs[0]),), {}, [like(node.outputs[0])])
        return Graph("", call.inputs, call.outputs, None, [call]) if rounds_constants else None
    if is_traced or formula_for(node):
        return None
    try:
        body, is_complete, _ = opened(_as_a_block(node))
    except Untraceable:
        return None
    if not body.nodes:
        keeps_shape = [x.shape for x in node.inputs] == [x.shape for x in node.outputs] == [node.outputs[0].shape]
        return body if isinstance(node.op, keras.Layer) and keeps_shape else None
    return _all_known(body, rounds_constants, not isinstance(node.op, keras.Layer)) if is_complete else None


def _all_known(body: Graph, rounds_constants: bool, is_of_an_operation: bool) -> Graph | None:
    nodes: list[Node] = []
    for call in body.nodes:
        if not isinstance(op_of(call), ops.Opaque) or formula_for(call):
            nodes.append(call)
        elif (inner := _body(call, rounds_constants, is_of_an_operation)) and inner.nodes:
            nodes += _in_place_of(call, inner)
        else:
            return None
    computes_each_output = len(set(body.outputs) - set(body.inputs)) == len(body.outputs)
    return body.with_nodes(nodes) if computes_each_output else None


def _as_a_block(node: Node) -> Node:
    """The call on stand-ins. An operation is wrapped in a Lambda, whose code only TensorFlow traces."""
    if isinstance(node.op, keras.Layer):
        args, kwargs = stand_ins((node.args, node.kwargs))
        return replace(node, args=args, kwargs=kwargs)

    def compute(inputs: list[Any]) -> Any:
        args, kwargs = substitute((node.args, node.kwargs), dict(zip(node.inputs, inputs, strict=True)))
        return node.op.call(*args, **kwargs)

    return Node(node.name, layers.Lambda(compute, name="operation"), (list(map(like, node.inputs)),), {})


def _dense(op: Any, kernel: Any) -> keras.Layer | None:
    return layers.Dense(kernel.shape[1], use_bias=False, name="dense") if kernel.ndim == 2 else None


def _sliding(op: Any, kernel: Any) -> keras.Layer | None:
    rank, kind = kernel.ndim - 2, type(op).__name__
    options = {key: getattr(op, key) for key in ("strides", "padding", "data_format", "dilation_rate")}
    options["filters" if kind == "Conv" else "depth_multiplier"] = kernel.shape[-1]
    cls = getattr(layers, f"{kind}{rank}D", None)
    return cls and cls(kernel_size=kernel.shape[:rank], use_bias=False, name="convolution", **options)


_WITH_A_CONSTANT_KERNEL = {"Matmul": _dense, "Dot": _dense, "Conv": _sliding, "DepthwiseConv": _sliding}


def _as_a_layer(node: Node) -> keras.Layer | None:
    """A product with a constant, as a frozen stock layer."""
    if isinstance(node.op, keras.Layer) or len(node.args) != 2 or list(map(id, node.inputs)) != [id(node.args[0])]:
        return None
    kernel = as_array(node.args[1])
    if (layer := _WITH_A_CONSTANT_KERNEL[type(node.op).__name__](node.op, kernel)) is None:
        return None
    layer.build(node.inputs[0].shape)
    if tuple(layer.kernel.shape) != kernel.shape:
        return None
    layer.kernel.assign(kernel)
    layer.trainable = False
    return layer
