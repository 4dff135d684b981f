"""Put whole layers back in the place of their parts, in a graph without quantizers and wrappers."""

from collections.abc import Callable, Sequence

from qat_plugin.decompose.attention import Unmasked
from qat_plugin.decompose.builders import WholeBuilder
from qat_plugin.decompose.table import DECOMPOSITIONS, Stage
from qat_plugin.decompose.unknown_calls import OnlyInTraining
from qat_plugin.tracing.graph import Graph, Node


def join(graph: Graph, *, kernels_too: bool = True) -> Graph:
    """Without `kernels_too`, only what depends on the target is undone. Unknown calls that were opened stay open."""
    graph = graph.with_ops(lambda node: node.op.layer if isinstance(node.op, OnlyInTraining) else node.op)
    if kernels_too:
        graph = graph.with_ops(lambda node: None if type(node.op) is Unmasked else node.op)
    for row in reversed(DECOMPOSITIONS):
        if row.join and (kernels_too or row.stage is not Stage.KERNELS):
            graph = _joined(graph, row.join)
    return graph


def _joined(graph: Graph, join_one: Callable[[WholeBuilder, Node], Node | None]) -> Graph:
    """Repeats until nothing is left to join, since a layer may hold another of its kind."""
    wholes = WholeBuilder(graph)
    while found := {node: whole for node in graph.nodes if (whole := join_one(wholes, node))}:
        results = {tensor for whole in found.values() for tensor in whole.outputs}
        # The graph itself drops the other parts, as nothing reads them any more.
        nodes = [found.get(node, node) for node in graph.nodes if node in found or results.isdisjoint(node.outputs)]
        graph = wholes.graph = graph.with_nodes(_in_running_order(nodes))
    return graph


def _in_running_order(nodes: Sequence[Node]) -> list[Node]:
    """Other calls may have stood between the parts of a whole. Nodes move only as far as they must."""
    producer = {tensor: node for node in nodes for tensor in node.outputs}
    ordered: dict[Node, None] = {}
    pending = list(reversed(nodes))
    while pending:
        sources = (producer[tensor] for tensor in pending[-1].inputs if tensor in producer)
        if missing := [source for source in sources if source not in ordered]:
            pending += reversed(missing)
        else:
            ordered[pending.pop()] = None
    return list(ordered)
