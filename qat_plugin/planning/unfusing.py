"""Calls that an integer runtime does in two steps: split so that a quantizer fits between, and joined again."""

from dataclasses import replace

import keras
from keras import layers

from qat_plugin.graph.copying import Copier
from qat_plugin.graph.ir import Graph, Node, like
from qat_plugin.planning.roles import Role, is_stock, role_of
from qat_plugin.planning.schemes import Settings

_ACTIVATION, _PARTIAL = ".activation", ".partial_"


def unfuse(graph: Graph, settings: Settings) -> Graph:
    """Move activations out of the layers that have kernels, and merge tensors two at a time."""
    nodes: list[Node] = []
    halves: dict[str, tuple[keras.Layer, keras.Layer]] = {}
    for node in graph.nodes:
        scheme, op = settings.scheme_for(node), node.op
        if scheme is None or not scheme.activation_bits:
            nodes.append(node)
        elif role_of(op) is Role.WEIGHTED and is_stock(op) and op.activation is not keras.activations.linear:
            linear, activation = halves.get(node.name) or halves.setdefault(node.name, _halves(node))
            first = replace(node, op=linear, outputs=[like(node.outputs[0])])
            parents = (*node.parents, node)
            nodes += [first, Node(activation.name, activation, (first.outputs[0],), {}, node.outputs, parents=parents)]
        elif type(op) in (layers.Add, layers.Multiply) and len(node.inputs) > 2:
            nodes += _in_pairs(node, len(nodes))
        else:
            nodes.append(node)
    return graph.with_nodes(nodes)


def _halves(node: Node) -> tuple[keras.Layer, keras.Layer]:
    linear = Copier(share_weights=True)(node.op)
    activation = layers.Activation(linear.activation, name=node.name + _ACTIVATION, dtype=linear.dtype_policy)
    activation.activity_regularizer = linear.activity_regularizer
    linear.activation, linear.activity_regularizer = keras.activations.linear, None
    return linear, activation


def _in_pairs(node: Node, position: int) -> list[Node]:
    nodes, total = [], node.inputs[0]
    for index, tensor in enumerate(node.inputs[1:-1], position):
        op = type(node.op)(name=f"{node.name}{_PARTIAL}{index}", dtype=node.op.dtype_policy)
        result = like(op.compute_output_spec([total, tensor]))
        nodes.append(Node(op.name, op, ([total, tensor],), {}, [result], parents=(*node.parents, node)))
        total = result
    last = type(node.op)(name=node.name, dtype=node.op.dtype_policy)
    return [*nodes, replace(node, op=last, args=([total, node.inputs[-1]],), kwargs={})]


def fuse(graph: Graph) -> Graph:
    """Undo `unfuse` in a graph without quantizers and wrappers. Its layers are not changed."""
    copier = Copier(share_weights=True)
    fused: dict[Node, Node] = {}
    for node in graph.nodes:
        source = graph.producer.get(node.inputs[0])
        fused[node] = node
        if source is None or graph.sole_consumer(node.inputs[0]) is not node:
            continue
        is_linear = (
            role_of(source.op) is Role.WEIGHTED and getattr(source.op, "activation", None) is keras.activations.linear
        )
        if is_linear and type(node.op) is layers.Activation and node.name == source.name + _ACTIVATION:
            whole = copier(source.op)
            whole.activation, whole.activity_regularizer = node.op.activation, node.op.activity_regularizer
            fused[node] = replace(fused.pop(source), op=whole, outputs=node.outputs)
        elif source.name.startswith(node.name.partition(_PARTIAL)[0] + _PARTIAL):
            op = type(node.op)(name=node.name, dtype=node.op.dtype_policy)
            fused[node] = replace(node, op=op, args=([*fused.pop(source).inputs, *node.inputs[1:]],))
    return graph.with_nodes(list(fused.values()))
