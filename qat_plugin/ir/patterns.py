"""Questions about a program that planning, freezing and export must answer alike."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from qat_plugin.ir.dataflow import Dataflow, NodeT
from qat_plugin.ir.ops import BatchNorm, Clip, Lookup, Op, Opaque, Pointwise, Position, Quantize, Recurrent, Weighted
from qat_plugin.ir.program import Instruction, Program, Value, keeps_quantization


def has_kernel(op: Op) -> bool:
    return isinstance(op, Weighted) or (isinstance(op, Opaque) and op.holds_kernels)


class KernelDepths(NamedTuple):
    """For each tensor, the number of kernels on the longest path from an input to it, and from it to an output."""

    before: dict[Any, int]
    after: dict[Any, int]


def kernel_depths(graph: Dataflow[NodeT, Any], is_kernel: Callable[[NodeT], bool]) -> KernelDepths:
    """It takes a program, or a graph of Keras calls."""
    kernels = set(filter(is_kernel, graph.nodes))
    tensors = [*graph.inputs, *graph.producer]
    before, after = dict.fromkeys(tensors, 0), dict.fromkeys(tensors, 0)
    for node in graph.nodes:
        depth = max((before.get(tensor, 0) for tensor in _sources(node)), default=0)
        if node in kernels:
            depth += 1
        before.update(dict.fromkeys(node.outputs, depth))
    for node in reversed(graph.nodes):
        depth = max(after[tensor] for tensor in node.outputs)
        if node in kernels:
            depth += 1
        after.update({tensor: max(depth, after.get(tensor, 0)) for tensor in _sources(node)})
    return KernelDepths(before, after)


def _sources(node: Any) -> list[Any]:
    return node.sources if isinstance(node, Instruction) else node.inputs


def between_kernels(graph: Dataflow[NodeT, Any], is_kernel: Callable[[NodeT], bool]) -> set[NodeT]:
    """The nodes that are a kernel, or both follow one and lead to one."""
    before, after = kernel_depths(graph, is_kernel)
    inner = {node for node in graph.nodes if any(before[x] and after[x] for x in node.outputs)}
    return inner.union(filter(is_kernel, graph.nodes))


def norm_after(program: Program, node: Instruction) -> Instruction | None:
    """The batch norm that scales the output channels of this kernel, and nothing else."""
    op = node.op
    norm = program.sole_consumer(node.result)
    if not (isinstance(op, Weighted) and op.has_channel_bias and op.activation is None):
        return None
    if norm is None or not isinstance(norm.op, BatchNorm) or norm.op.training:
        return None
    channel_axis = 1 if op.channels_first else node.result.rank - 1
    return norm if norm.op.axis == channel_axis else None


def keeps_values(op: Op) -> bool:
    """Whether it only moves or casts them."""
    is_linear = isinstance(op, Clip) and op.bounds == (-math.inf, math.inf)
    is_cast = isinstance(op, Pointwise) and op.function == "cast"
    return keeps_quantization(op) or is_cast or is_linear


def computes_nothing(node: Instruction) -> bool:
    """Whether it only moves, ranks or casts values, which floats serve as well as integers."""
    return keeps_values(node.op) or isinstance(node.op, Position)


def only_returned(program: Program, value: Value) -> bool:
    """Whether nothing computes with `value` on its way to an output."""

    def hands_on(node: Instruction) -> bool:
        floats = (output for output in node.outputs if output.is_float)
        return computes_nothing(node) and all(only_returned(program, output) for output in floats)

    return all(map(hands_on, program.consumers[value]))


def before_any_kernel(program: Program) -> set[str]:
    """The layers that work on raw inputs, which 16 bits would spoil: token numbers, or features before scaling."""
    names = set()
    past_a_kernel: set[Value] = set()
    for node in program.nodes:
        if past_a_kernel.intersection(node.inputs) or has_kernel(node.op):
            past_a_kernel.update(node.outputs)
        else:
            names.add(node.name)
    return names


def positions(program: Program, least_rows: int = 0) -> set[Value]:
    """The float values that pick the rows of a table, or on which those depend. Rounding would pick other rows."""
    found: set[Value] = set()
    raw = before_any_kernel(program)
    for node in reversed(program.nodes):
        needed = found.intersection(node.outputs)
        # Stop at integers that the network itself computes, as with an argmax: their inputs may be quantized.
        is_a_table = isinstance(node.op, Lookup) and node.op.layout.shape[0] >= least_rows
        if is_a_table or any(value.is_float or node.name in raw for value in needed):
            found.update(node.inputs)
    return {value for value in found if value.is_float}


def states(program: Program) -> set[Value]:
    """The initial and final states of all recurrent loops."""
    loops = [node for node in program.nodes if isinstance(node.op, Recurrent)]
    return {value for node in loops for value in (*node.operands[1:], *node.outputs[1:])}


def readers_through_moves(program: Program, value: Value) -> Iterator[Instruction]:
    for instruction in program.consumers[value]:
        yield instruction
        if keeps_quantization(instruction.op):
            for output in instruction.outputs:
                yield from readers_through_moves(program, output)


def writers_since_rounding(program: Program, value: Value) -> set[Instruction]:
    """All instructions between the previous quantizers and `value`."""
    found, pending = set(), [value]
    while pending:
        instruction = program.producer.get(pending.pop())
        if instruction and instruction not in found and not isinstance(instruction.op, Quantize):
            found.add(instruction)
            pending += instruction.inputs
    return found
