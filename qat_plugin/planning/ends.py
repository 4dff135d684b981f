"""Where a narrow scheme keeps more bits: the first and last layers, and residual adds."""

from qat_plugin.frontend.graph import Graph, Node, Tensor
from qat_plugin.planning.roles import Role, role_of
from qat_plugin.planning.schemes import Settings, overrides


class Ends:
    """Counts kernels on the longest path before and after each tensor."""

    def __init__(self, graph: Graph) -> None:
        self.before: dict[Tensor, int] = dict.fromkeys(graph.inputs, 0)
        self.after: dict[Tensor, int] = {}
        for node in graph.nodes:
            count = max((self.before[t] for t in node.inputs), default=0) + (role_of(node.op) is Role.WEIGHTED)
            self.before.update(dict.fromkeys(node.outputs, count))
        for node in reversed(graph.nodes):
            count = max(self.after.get(t, 0) for t in node.outputs) + (role_of(node.op) is Role.WEIGHTED)
            self.after.update({t: max(count, self.after.get(t, 0)) for t in node.inputs})

    def weight_bits(self, node: Node, bits: int, settings: Settings) -> int:
        outer = self.before[node.outputs[0]] == 1 or not any(self.after.get(t) for t in node.outputs)
        return _widened(node, "weight_bits", bits, outer and settings.scheme.first_last_bits, settings)

    def activation_bits(self, node: Node, tensor: Tensor, bits: int, settings: Settings) -> int:
        """The width of a quantizer that `node` asks for. A tensor that an inner layer also needs stays narrow."""
        outer = self.before[tensor] == 0 or self.after.get(tensor, 0) <= 1
        residual = role_of(node.op) is Role.ADD and settings.scheme.residual_bits
        least = max((outer and settings.scheme.first_last_bits) or 0, residual or 0)
        return _widened(node, "activation_bits", bits, least, settings)


def _widened(node: Node, setting: str, bits: int, least: int | None, settings: Settings) -> int:
    rule = settings.rule_for(node)
    return bits if rule and setting in overrides(rule) else max(bits, least or 0)
