"""Scores that a mask is added to on their way into a softmax. They stay in float, for every target.

One range for scores and a mask of -1e9 would round all scores alike. Nor may the mask be rounded before it is scaled:
an error of 0.001 in `1 - mask` becomes a million.

The search goes back from each softmax through elementwise ops and moves. It stops at a quantizer, so in a quantized
program it finds what the planner has left in float.
"""

import numpy as np

from qat_plugin.ir import ops
from qat_plugin.ir.patterns import has_kernel
from qat_plugin.ir.program import Instruction, Program, Value

# A temperature is smaller.
_LARGE_FACTOR = 1e3
_ELEMENTWISE = ops.Pointwise, ops.Affine, ops.Merge, ops.Move, ops.Concatenate, ops.PadWith


class MaskedScores:
    """`nodes` make a mask, apply it, or read the result, the softmax included. `masks` are what a mask is made of."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self.nodes: set[Instruction] = set()
        self.masks: set[Value] = set()
        ends = set(filter(self._ends_scores, program.nodes))
        if not ends:
            return
        self._features = _features(program)
        leading = self._leading_to(ends)
        swamped: set[Value] = set()
        for node in program.nodes:
            masks = self._masks_read_by(node) if node in leading else []
            applies_a_mask = masks or (node in leading and _may_swamp(node.op))
            reads_swamped = swamped.intersection(node.sources) and (node in ends or _is_elementwise(node))
            if applies_a_mask or reads_swamped:
                self.nodes.add(node)
                self.masks.update(masks)
                swamped.update(() if node in ends else node.outputs)
        for node in reversed(program.nodes):
            if self.masks.intersection(node.outputs) and not isinstance(node.op, ops.Quantize):
                self.nodes.add(node)
                self.masks.update(value for value in node.sources if value not in self._features)

    def _ends_scores(self, node: Instruction) -> bool:
        """A softmax, or the exponential of one that is written out."""
        if getattr(node.op, "function", "") == "exponential":
            return self._is_summed(node.result)
        return isinstance(node.op, ops.Softmax)

    def _is_summed(self, value: Value) -> bool:
        return any(
            self._is_summed(node.result) if isinstance(node.op, ops.Quantize) else isinstance(node.op, ops.Sum)
            for node in self._program.consumers[value]
        )

    def _leading_to(self, ends: set[Instruction]) -> set[Instruction]:
        found = set()
        scores: set[Value] = set()
        for node in reversed(self._program.nodes):
            if node in ends or (scores.intersection(node.outputs) and _is_elementwise(node)):
                found.add(node)
                scores.update(value for value in node.sources if value.is_float)
        return found

    def _masks_read_by(self, node: Instruction) -> list[Value]:
        """What it combines with features, if no kernel has made that, and none reads it."""
        operands = [value for value in node.sources if value.is_float]
        if isinstance(node.op, ops.Concatenate | ops.Move) or self._features.isdisjoint(operands):
            return []
        return [value for value in operands if value not in self._features and not self._feeds_a_kernel(value)]

    def _feeds_a_kernel(self, value: Value) -> bool:
        """Directly, or after ops that combine it with nothing, such as padding."""
        for reader in self._program.consumers[value]:
            is_alone = reader.sources == [value]
            if has_kernel(reader.op) or (is_alone and any(map(self._feeds_a_kernel, reader.outputs))):
                return True
        return False


def is_masking(node: Instruction, suspects: set[Instruction], program: Program) -> bool:
    """Whether a float node is so because of a mask. `suspects` are the nodes of `MaskedScores`.

    Those have any unknown call on the way to a softmax, to be safe. Here, one that reads features must prove it.
    """
    if isinstance(node.op, ops.Opaque) and node.op.is_unknown and _features(program).intersection(node.sources):
        masking = ops.Masking.NONE if has_kernel(node.op) else node.op.masking()
        return masking is not ops.Masking.NONE if node in suspects else masking is ops.Masking.WITH_THE_SOFTMAX
    return node in suspects


def _features(program: Program) -> set[Value]:
    """The floats that follow from a kernel or a product, other than through a comparison."""
    found: set[Value] = set()
    for node in program.nodes:
        if has_kernel(node.op) or isinstance(node.op, ops.Product) or found.intersection(node.sources):
            found.update(value for value in node.outputs if value.is_float)
    return found


def _is_elementwise(node: Instruction) -> bool:
    """An unknown call may be, as `where` is."""
    is_unknown = node.op.is_unknown and not has_kernel(node.op)
    return is_unknown or isinstance(node.op, _ELEMENTWISE)


def _may_swamp(op: ops.Op) -> bool:
    """Whether it has a constant that is large, or that nothing is known of."""
    if isinstance(op, ops.Line | ops.Affine) and not op.is_normalization:
        is_buffer = isinstance(op, ops.Affine) and op.is_buffer
        return is_buffer or _reaches(op.offset, ops.LARGE_OFFSET) or _reaches(op.factor, _LARGE_FACTOR)
    if isinstance(op, ops.PadWith):
        return _reaches(op.constant, ops.LARGE_OFFSET)
    return op.is_unknown or (isinstance(op, ops.Merge | ops.Concatenate) and not op.exact)


def _reaches(constant: np.ndarray | float | None, size: float) -> bool:
    return constant is not None and bool(np.abs(constant).max() >= size)
