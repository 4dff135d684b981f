"""The parts of a quantized model that errors are charged to."""

from dataclasses import dataclass

from qat_plugin.frontend.graph import Graph, Node, Tensor
from qat_plugin.frontend.importing import role_of
from qat_plugin.guard.trials import Rounder
from qat_plugin.ir.ops import Role
from qat_plugin.layers.activation import Quantizer
from qat_plugin.layers.lookup import input_quantizer
from qat_plugin.layers.wrapper import KernelWrapper


@dataclass(frozen=True)
class Unit:
    """A quantized layer with the quantizers of its input, or a quantizer that no such layer reads."""

    node: Node
    # The quantizer of the first call's input.
    quantizer: Quantizer | None
    # The input quantizers of all calls: a shared layer may have several.
    quantizers: tuple[Quantizer, ...]
    # The batch norm after the layer. Errors are measured after it, as it cancels a shift or gain that training added.
    norm: Node | None = None

    @property
    def wrapper(self) -> KernelWrapper | None:
        return self.node.op if isinstance(self.node.op, KernelWrapper) else None

    @property
    def rounders(self) -> tuple[Rounder, ...]:
        return (self.wrapper, *self.quantizers) if self.wrapper else self.quantizers

    @property
    def output(self) -> Tensor:
        return (self.norm or self.node).outputs[0]


def units_of(graph: Graph) -> list[Unit]:
    read = {node: input_quantizer(graph, node) for node in graph.nodes if isinstance(node.op, KernelWrapper)}
    units = []
    for node in graph.layers():
        if isinstance(node.op, KernelWrapper):
            reader = graph.sole_consumer(node.outputs[0])
            norm = reader if reader and role_of(reader) is Role.BATCH_NORM else None
            quantizers = dict.fromkeys(found for call, found in read.items() if found and call.op is node.op)
            units.append(Unit(node, read[node], tuple(quantizers), norm))
        elif isinstance(node.op, Quantizer) and node.op not in read.values():
            units.append(Unit(node, node.op, (node.op,)))
    return units
