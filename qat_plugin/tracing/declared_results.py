"""Correct what Keras declares of a layer's result, where a block would be traced on the wrong kind of tensor.

Keras does not run a layer that has `compute_output_shape`. It takes the result for floats, and believes the shape even
if the method is inherited from a class with another `call`.
"""

import contextlib
from dataclasses import replace

import keras

from qat_plugin.tracing.copying import Copier
from qat_plugin.tracing.graph import Graph, Node, Tensor, like, mask_of
from qat_plugin.tracing.keras_private import direct_sublayers
from qat_plugin.tracing.registry import is_from


def with_true_results(graph: Graph) -> Graph:
    true: dict[Tensor, Tensor] = {}
    for node in filter(_is_in_doubt, graph.nodes):
        declared = node.outputs[0]
        if any(map(_is_a_block, graph.consumers[declared])):
            traced = _traced_result(node)
            if traced.ndim != declared.ndim or ("float" in traced.dtype) != ("float" in declared.dtype):
                true[declared] = like(traced, masked=mask_of(declared) is not None)
    if not true:
        return graph
    nodes = [replace(node.reading(true), outputs=[true.get(x, x) for x in node.outputs]) for node in graph.nodes]
    return graph.with_nodes(nodes, true)


def _is_the_users(cls: type) -> bool:
    return not (is_from("keras", cls) or is_from("qat_plugin", cls))


def _is_a_block(node: Node) -> bool:
    return isinstance(node.op, keras.Layer) and _is_the_users(type(node.op)) and bool(direct_sublayers(node.op))


def _is_in_doubt(node: Node) -> bool:
    if not isinstance(node.op, keras.Layer) or len(node.outputs) != 1:
        return False
    classes = type(node.op).__mro__
    computing = next(cls for cls in classes if "call" in vars(cls))
    stating = next(cls for cls in classes if "compute_output_shape" in vars(cls))
    is_inherited = classes.index(computing) < classes.index(stating)
    return _is_the_users(stating) and (is_inherited or not node.op.weights)


def _traced_result(node: Node) -> Tensor:
    scratch = Copier(share_weights=True, in_float=True)(node.op)
    # The user's own code may raise anything in a trace.
    with contextlib.suppress(Exception):
        result = keras.Operation.compute_output_spec(scratch, *node.args, **node.kwargs)
        return Tensor(result.shape, result.dtype)
    return node.outputs[0]
