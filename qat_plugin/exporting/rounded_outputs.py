"""The rounding that a file has, and its model does not."""

from qat_plugin.frontend.graph import Graph, Node, Tensor, fresh_name, like
from qat_plugin.layers.activation import FrozenQuantizer
from qat_plugin.planning.forms import only_returned
from qat_plugin.planning.targets import Target


def with_rounded_outputs(graph: Graph, target: Target) -> tuple[Graph, list[str]]:
    """A last softmax, sigmoid or tanh trains unrounded, but the file has no float op to do it."""
    nodes: list[Node] = []
    names: list[str] = []
    taken = graph.names()
    rounded: dict[Tensor, Tensor] = {}
    for node in graph.nodes:
        nodes.append(node.reading(rounded))
        result = node.outputs[0]
        if (fixed := target.fixed_grid(node.op)) and only_returned(graph, result):
            # Codes are found by name, so each call of a shared layer needs its own.
            names.append(name := fresh_name(f"{node.name}.quant", taken))
            quantizer = FrozenQuantizer(target.activation_grid(8), "output", *fixed, name=name, target=target.name)
            rounded[result] = like(result)
            nodes.append(Node(name, quantizer, (result,), {}, [rounded[result]]))
    return graph.with_nodes(nodes, rounded), names
