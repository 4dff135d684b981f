"""Whether code that a graph does not show can see a tensor between two calls inside a block or model that stays."""

import keras

from qat_plugin.in_place.own_code import names_in_other_methods
from qat_plugin.tracing.graph import Graph, Node
from qat_plugin.tracing.keras_private import sublayers
from qat_plugin.tracing.plain_objects import state_in


def is_exposed(graph: Graph, writer: Node, reader: Node) -> bool:
    paths = [[*node.parents, node] for node in (writer, reader)]
    shared = [a for a, b in zip(*paths, strict=False) if a is b]
    crossed = [call for path in paths for call in path[len(shared) : -1] if call.kept]
    # A model inside a kept one can be called and exported alone.
    if any(isinstance(call.op, keras.Model) for call in crossed):
        return True
    # The blocks whose own code has the tensor in its hands.
    holders = [call.op for call in (*shared[-1:], *crossed) if call.kept]
    around = [call.op for call in (*shared, *crossed) if call.kept]
    names = frozenset[str]().union(*(names_in_other_methods(block.__class__) for block in around))
    ends = {id(weight) for node in (writer, reader) for weight in node.op.weights}
    return any(_names_a_layer(names, block, ends) or _has_idle_layers(graph, block) for block in holders)


def _names_a_layer(names: frozenset[str], block: keras.Layer, weights: set[int]) -> bool:
    """Whether code with these names can reach a layer of the block that has one of these weights."""
    if names & {"layers", "get_layer"}:
        return True
    held = state_in([value for name, value in vars(block).items() if name in names])
    return any(id(weight) in weights for state in held for weight in getattr(state, "weights", [state]))


def _has_idle_layers(graph: Graph, block: keras.Layer) -> bool:
    """Such as a head that only training calls. Nothing tells what it reads."""
    reached = {id(weight) for node in graph.layers() for weight in node.op.weights}
    inner = [layer for layer in sublayers(block)[1:] if layer.weights]
    return any(reached.isdisjoint(map(id, layer.weights)) for layer in inner)
