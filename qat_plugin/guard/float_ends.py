"""Leave the ops before the first kernel, or after the last, in float if rounding them does harm.

Raw features of unlike sizes share one range there, and so do pixel coordinates and scores. The quantizers of such an
end stand idle. They keep their ranges, for a file with int8 inputs and outputs.
"""

from collections.abc import Iterator, Set

from qat_plugin.frontend.graph import Graph
from qat_plugin.frontend.importing import Imported
from qat_plugin.guard.examples import Examples
from qat_plugin.guard.parts import Parts
from qat_plugin.guard.trials import Rounder, Trials
from qat_plugin.ir.ops import Quantize, Weighted
from qat_plugin.ir.program import Instruction, Program, Value, keeps_grid
from qat_plugin.layers.activation import Quantizer
from qat_plugin.planning.structure import Structure

# An end is harmful if a part of an output has an error above `_NOTICEABLE`, and under `_LEFT` of that with it in float.
_NOTICEABLE, _LEFT = 0.04, 0.6


def harmful_at_the_ends(graph: Graph, examples: Examples, unrounded: Set[Rounder]) -> set[Quantizer]:
    """`graph` is a quantized model in float32, with no idle quantizer. It is judged without the `unrounded`."""
    head, tail = _quantizers_at_the_ends(graph)
    if not head | tail:
        return set()

    def find() -> set[Quantizer]:
        trials = Trials(graph, examples.for_a_close_look())
        parts = Parts(graph, trials.floats())
        if not (parts.errors(trials.without(unrounded)) > _NOTICEABLE).any():
            return set()
        best, harmful = parts.errors(trials.without({*unrounded, *head, *tail})), set()
        for end, other in (head, tail), (tail, head):
            errors = parts.errors(trials.without({*unrounded, *other})) if end else best
            harmful |= end if ((errors > _NOTICEABLE) & (best < _LEFT * errors)).any() else set()
        return harmful

    return examples.tried(find) or set()


def _quantizers_at_the_ends(graph: Graph) -> tuple[set[Quantizer], set[Quantizer]]:
    """The quantizers of the head and of the tail: those that no kernel, and no op between two kernels, needs."""
    imported = Imported(graph)
    program, structure = imported.program, Structure(imported.program)
    head, tail, needed = set[Quantizer](), set[Quantizer](), set[Quantizer]()

    def is_at_an_end(node: Instruction) -> bool:
        is_inner = structure.kernels_before[node.result] and structure.kernels_after.get(node.result)
        return not (isinstance(node.op, Weighted) or is_inner)

    for node, instruction in imported.instruction.items():
        if isinstance(node.op, Quantizer):
            around = instruction, *_readers(program, instruction.result), *_writers(program, instruction.inputs[0])
            is_free = all(map(is_at_an_end, around)) and not node.op.grid.is_coarse
            (needed if not is_free else tail if structure.kernels_before[instruction.result] else head).add(node.op)
    return head - needed - tail, tail - needed - head


def _readers(program: Program, value: Value) -> Iterator[Instruction]:
    for node in program.consumers[value]:
        yield node
        for output in node.outputs if keeps_grid(node.op) else ():
            yield from _readers(program, output)


def _writers(program: Program, value: Value) -> set[Instruction]:
    """All instructions between the previous quantizers and `value`."""
    found, pending = set(), [value]
    while pending:
        node = program.producer.get(pending.pop())
        if node and node not in found and not isinstance(node.op, Quantize):
            found.add(node)
            pending += node.inputs
    return found
