"""The rounding that a file has, and its model does not."""

from typing import NamedTuple

from qat_plugin.ir.patterns import only_returned
from qat_plugin.ir.program import Program, Value, keeps_quantization
from qat_plugin.layers.activation import FrozenQuantizer
from qat_plugin.lowering.integer import pointwise_chain
from qat_plugin.numerics.qtype import QParams
from qat_plugin.planning.support import Target
from qat_plugin.tracing.graph import Graph, Node, Tensor, fresh_name, like
from qat_plugin.tracing.importing import Imported


class Shipped(NamedTuple):
    """The function that the quantized values of an integer file must match."""

    graph: Graph
    # The quantizers that the trained model lacks.
    added_quantizers: list[str]


def with_rounded_outputs(graph: Graph, target: Target, int8_io: bool = False, prefers_int8_io: bool = False) -> Shipped:
    """For int8 outputs, add a quantizer after a final softmax, sigmoid or tanh, which trains unrounded.

    Idle quantizers are switched on with `int8_io`, and otherwise removed. With `prefers_int8_io`, an output becomes
    int8 only if its function reads integers.
    """
    idle = {node.op: node.op.frozen(node.name) for node in graph.nodes if getattr(node.op, "idle", False) is True}
    for twin in idle.values():
        twin.set_idle(False)
    names = [twin.name for twin in idle.values() if int8_io]
    replacements = idle if int8_io else dict.fromkeys(idle)
    graph = graph.with_ops(lambda node: replacements.get(node.op, node.op))
    imported = Imported(graph)
    fixed = _int8_results(imported.program, target, int8_io) if int8_io or prefers_int8_io else {}
    taken = graph.names()
    nodes: list[Node] = []
    rounded: dict[Tensor, Tensor] = {}
    for node, instruction in imported.instruction.items():
        nodes.append(node.reading(rounded))
        result = node.outputs[0]
        qparams = fixed.get(instruction.result)
        if qparams and not keeps_quantization(instruction.op):
            # Quantized values are found by name, so each call of a shared layer needs its own.
            name = fresh_name(f"{node.name}.quant", taken)
            names.append(name)
            quantizer = FrozenQuantizer(
                target.qtype_of(qparams), "output", qparams.scale, qparams.zero_point, name=name, target=target.name
            )
            rounded[result] = like(result)
            nodes.append(Node(name, quantizer, (result,), {}, [rounded[result]]))
    return Shipped(graph.with_nodes(nodes, rounded), names)


def _int8_results(program: Program, target: Target, also_of_floats: bool) -> dict[Value, QParams]:
    """The prescribed ranges of the last functions' results, and of what is moved or cast from those."""
    found: dict[Value, QParams] = {}
    for node in program.nodes:
        if not (node.inputs and node.result.is_float and only_returned(program, node.result)):
            continue
        source = node.inputs[0]
        read = program.qparams_of(source)
        fixed = target.fixed_qparams(node.op, is_wide=bool(read and read.is_wide))
        if fixed and (also_of_floats or pointwise_chain(program, source)[0] in program.quantizer_of):
            found[node.result] = fixed
        elif source in found:
            found[node.result] = found[source]
    return found
