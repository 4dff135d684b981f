"""The residual stream of a pre-norm network, which stays in float.

Each block reads the stream through a normalization and adds its result to it, so nothing bounds the stream. In a
trained transformer a few of its values grow hundreds of times larger than the rest, and leave those no codes.
"""

import keras

from qat_plugin.frontend.graph import Graph, Node, Tensor
from qat_plugin.planning.floats import holds_kernels
from qat_plugin.planning.forms import keeps_grid, stock_name
from qat_plugin.planning.roles import Role, role_of

# Beside the layers of that role: the operations that normalize, and the root in one that is spelled out.
_NORMALIZING = {"UnitNormalization", "LayerNorm", "RMSNorm", "Normalize", "Rsqrt", "Sqrt", "Norm"}


class FloatStreams:
    """`nodes` work on a stream, and `tensors` go nowhere but into one."""

    def __init__(self, graph: Graph, wanted: bool) -> None:
        self._graph, self._order = graph, {node: index for index, node in enumerate(graph.nodes)}
        self.nodes: set[Node] = set()
        self.tensors: set[Tensor] = set()
        if not wanted or not any(map(_may_normalize, graph.nodes)):
            return
        stream: set[Tensor] = set()
        for node in graph.nodes:
            role = role_of(node.op)
            if role is Role.ADD and (norms := {n for t in node.inputs for n in self._norm_between(t, node)}):
                self.nodes |= norms
            elif not stream.intersection(node.inputs) or not (
                role in (Role.ADD, Role.AVERAGE_POOL) or keeps_grid(node)
            ):
                continue
            self.nodes.add(node)
            stream.update(node.outputs)
        for node in reversed(graph.nodes):
            self.tensors.update(t for t in node.outputs if graph.consumers[t] and self._only_feeds_stream(t))

    def _only_feeds_stream(self, tensor: Tensor) -> bool:
        def passes_on(node: Node) -> bool:
            if node in self.nodes and not keeps_grid(node):
                return True
            return len(node.inputs) == 1 and not _has_kernel(node) and self.tensors.issuperset(node.outputs)

        return all(map(passes_on, self._graph.consumers[tensor]))

    def _norm_between(self, skip: Tensor, add: Node) -> set[Node]:
        """The calls that normalize `skip` for another operand of `add`, before any kernel has read it."""
        others = [tensor for tensor in add.inputs if tensor is not skip]
        while (source := self._graph.producer.get(skip)) and keeps_grid(source) and self._graph.sole_consumer(skip):
            skip = source.inputs[0]
        branch = self._sources(others, after=self._order[source] if source else -1)
        reached, head = {skip}, set()
        for node in sorted(branch, key=self._order.__getitem__):
            reads = reached.intersection(node.inputs) if _may_normalize(node) else reached.issuperset(node.inputs)
            if reads and not _has_kernel(node) and role_of(node.op) is not Role.BATCH_NORM:
                head.add(node)
                reached.update(node.outputs)
        return head if any(map(_may_normalize, head)) and any(map(_has_kernel, branch)) else set()

    def _sources(self, tensors: list[Tensor], after: int) -> set[Node]:
        """The calls behind position `after` that `tensors` depend on."""
        found, pending = set(), list(tensors)
        while pending:
            node = self._graph.producer.get(pending.pop())
            if node is not None and node not in found and self._order[node] > after:
                found.add(node)
                pending += node.inputs
        return found


def _has_kernel(node: Node) -> bool:
    return isinstance(node.op, keras.Layer) and holds_kernels(node.op)


def _may_normalize(node: Node) -> bool:
    """Whether it rescales each token by its own size. Batch norm and groups of channels are convolutional nets'."""
    op, name = node.op, stock_name(node.op)
    if role_of(op) is Role.NORMALIZATION:
        return name != "Normalization" and getattr(op, "groups", 1) == 1
    # A layer of the user's own that keeps the shape, at the head of a residual branch, is most likely a norm.
    unknown = role_of(op) is Role.OTHER and name in ("", "Lambda") and not _has_kernel(node)
    return name in _NORMALIZING or (unknown and node.inputs[0].shape == node.outputs[0].shape)
