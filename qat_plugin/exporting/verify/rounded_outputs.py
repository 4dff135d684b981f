"""The rounding that a file has, and its model does not."""

from typing import NamedTuple

from qat_plugin.ir.patterns import only_returned
from qat_plugin.layers.activation import FrozenQuantizer
from qat_plugin.planning.flow import IntegerFlow
from qat_plugin.planning.support import Target
from qat_plugin.tracing.graph import Graph, Node, Tensor, fresh_name, like
from qat_plugin.tracing.importing import Imported


class Shipped(NamedTuple):
    """The function that the quantized values of an integer file must match."""

    graph: Graph
    # The quantizers that the trained model lacks.
    added_quantizers: list[str]


def with_rounded_outputs(graph: Graph, target: Target, int8_io: bool = False) -> Shipped:
    """Add a quantizer after a final softmax, sigmoid or tanh, which trains unrounded but is an integer op in the file.

    Idle quantizers are switched on with `int8_io`, and otherwise removed.
    """
    idle = {node.op: node.op.frozen(node.name) for node in graph.nodes if getattr(node.op, "idle", False) is True}
    for twin in idle.values():
        twin.set_idle(False)
    names = [twin.name for twin in idle.values() if int8_io]
    replacements = idle if int8_io else dict.fromkeys(idle)
    graph = graph.with_ops(lambda node: replacements.get(node.op, node.op))
    imported = Imported(graph)
    taken = graph.names()
    floats = IntegerFlow(imported.program, target).floats if target.qparams_of_functions else {}
    nodes: list[Node] = []
    rounded: dict[Tensor, Tensor] = {}
    for node, instruction in imported.instruction.items():
        nodes.append(node.reading(rounded))
        result = node.outputs[0]
        read = imported.program.qparams_of(instruction.inputs[0])
        is_wide = bool(read and read.is_wide)
        fixed = None if instruction in floats else target.fixed_qparams(instruction.op, is_wide)
        if fixed and only_returned(imported.program, instruction.result):
            # Quantized values are found by name, so each call of a shared layer needs its own.
            name = fresh_name(f"{node.name}.quant", taken)
            names.append(name)
            quantizer = FrozenQuantizer(
                target.qtype_of(fixed), "output", fixed.scale, fixed.zero_point, name=name, target=target.name
            )
            rounded[result] = like(result)
            nodes.append(Node(name, quantizer, (result,), {}, [rounded[result]]))
    return Shipped(graph.with_nodes(nodes, rounded), names)
