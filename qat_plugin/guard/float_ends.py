"""Leave the ops before the first kernel, or after the last, in float if rounding them does harm.

Raw features of unlike sizes share one range there, and so do pixel coordinates and scores. The quantizers of such an
end stand idle. They keep their ranges, for a file with int8 inputs and outputs.
"""

from collections.abc import Set

import numpy as np

from qat_plugin.guard.examples import Examples
from qat_plugin.guard.parts import OutputSlices
from qat_plugin.guard.simulation import Rounder
from qat_plugin.guard.trials import Trials
from qat_plugin.ir.ops import Weighted
from qat_plugin.ir.patterns import readers_through_moves, writers_since_rounding
from qat_plugin.ir.program import Instruction
from qat_plugin.layers.activation import Quantizer
from qat_plugin.planning.structure import Structure
from qat_plugin.tracing.graph import Graph
from qat_plugin.tracing.importing import Imported

# An end is harmful if a part of an output has an error above `_NOTICEABLE`, and under `_LEFT` of that with it in float.
_NOTICEABLE, _LEFT = 0.04, 0.6


def harmful_at_the_ends(graph: Graph, examples: Examples, unrounded: Set[Rounder]) -> set[Quantizer]:
    """`graph` is a quantized model in float32, with no idle quantizer. It is judged without the `unrounded`."""
    head, tail = _quantizers_at_the_ends(graph)
    if not head | tail:
        return set()

    def find() -> set[Quantizer]:
        trials = Trials(graph, examples.large_sample())
        parts = OutputSlices(graph, trials.floats())

        def errors_without(quantizers: Set[Quantizer]) -> np.ndarray:
            return parts.errors(trials.without({*unrounded, *quantizers}))

        harmful: set[Quantizer] = set()
        if not (errors_without(set()) > _NOTICEABLE).any():
            return harmful
        best = errors_without(head | tail)
        for end, other in (head, tail), (tail, head):
            errors = errors_without(other) if end else best
            is_harmed = (errors > _NOTICEABLE) & (best < _LEFT * errors)
            if is_harmed.any():
                harmful |= end
        return harmful

    return examples.tried(find)


def _quantizers_at_the_ends(graph: Graph) -> tuple[set[Quantizer], set[Quantizer]]:
    """The quantizers of the head and of the tail: those that no kernel, and no op between two kernels, needs."""
    imported = Imported(graph)
    program = imported.program
    structure = Structure(program)

    def is_at_an_end(instruction: Instruction) -> bool:
        result = instruction.result
        is_inner = structure.kernels_before[result] and structure.kernels_after.get(result)
        return not (isinstance(instruction.op, Weighted) or is_inner)

    head, tail, needed = set[Quantizer](), set[Quantizer](), set[Quantizer]()
    for node, instruction in imported.instruction.items():
        if not isinstance(node.op, Quantizer):
            continue
        around = (
            instruction,
            *readers_through_moves(program, instruction.result),
            *writers_since_rounding(program, instruction.inputs[0]),
        )
        if node.op.qtype.is_coarse or not all(map(is_at_an_end, around)):
            needed.add(node.op)
        elif structure.kernels_before[instruction.result]:
            tail.add(node.op)
        else:
            head.add(node.op)
    return head - needed - tail, tail - needed - head
