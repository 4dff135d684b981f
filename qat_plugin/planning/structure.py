"""What the shape of a network says about its values, whatever the target.

A value's depth is the number of kernels on the longest path from an input to it, or from it to an output. It identifies
the first and last layers, and distinguishes a residual skip from a constant. `never_negative` is propagated forward
from ReLUs and the like, and `scores` backward from softmaxes.
"""

from functools import cached_property

from qat_plugin.ir.ops import MOVING_ROLES, Lookup, Role, Softmax, Weighted
from qat_plugin.ir.program import Instruction, Program, Value

_ARITHMETIC = Role.ADD, Role.MULTIPLY


class Structure:
    def __init__(self, program: Program, *, counts_later_kernels: bool = True) -> None:
        def is_counted(node: Instruction) -> bool:
            return isinstance(node.op, Weighted) and (counts_later_kernels or not node.op.is_later)

        self._program = program
        self.kernels_before: dict[Value, int] = dict.fromkeys(program.inputs, 0)
        self.kernels_after: dict[Value, int] = {}
        self.never_negative: set[Value] = set()
        # Values on their way into a softmax. What is added to those may be a mask of -1e9.
        self.scores: set[Value] = set()
        # Values downstream of a kernel other than an embedding. A sum of embeddings is not a residual add.
        self._multiplied: set[Value] = set()
        for node in program.nodes:
            count = max((self.kernels_before[value] for value in node.sources), default=0)
            self.kernels_before.update(dict.fromkeys(node.outputs, count + is_counted(node)))
            if (is_counted(node) and not isinstance(node.op, Lookup)) or self._multiplied.intersection(node.sources):
                self._multiplied.update(node.outputs)
            if node.op.never_negative or self._keeps_sign(node):
                self.never_negative.update(node.outputs)
        after = self.kernels_after
        for node in reversed(program.nodes):
            count = max(after.get(value, 0) for value in node.outputs) + is_counted(node)
            after.update({value: max(count, after.get(value, 0)) for value in node.sources})
            passes_on = node.op.role in (*MOVING_ROLES, *_ARITHMETIC) and self.scores.intersection(node.outputs)
            if passes_on or isinstance(node.op, Softmax):
                self.scores.update(node.inputs)

    def is_first_or_last(self, node: Instruction) -> bool:
        is_last = not any(self.kernels_after.get(value) for value in node.outputs)
        return self.kernels_before[node.result] == 1 or is_last

    def for_the_ends(self, node: Instruction) -> "Structure":
        """The structure by which to decide whether `node` is a first or last layer.

        Ops that file format 2 knew ignore the kernels that it did not, so that its first and last layers stay so.
        """
        return self if node.op.is_later else self._without_later_kernels

    @cached_property
    def _without_later_kernels(self) -> "Structure":
        return Structure(self._program, counts_later_kernels=False)

    def skips(self, add: Instruction) -> list[Value]:
        """The operands of a residual add, less the one whose kernel can do the add too. Other adds have none."""
        # A broadcast operand is a bias, a position encoding or a mask, whose magnitude would swamp a shared range.
        if add.result in self.scores or _broadcasts(add) or self._multiplied.isdisjoint(add.inputs):
            return []
        fused = max(filter(self._comes_from_a_kernel, add.inputs), key=self.kernels_before.__getitem__, default=None)
        return [value for value in add.inputs if value is not fused and len(add.inputs) > 1]

    def gated(self, product: Instruction) -> list[Value]:
        """A feature map and its gate, if those are what is multiplied."""
        inputs = product.inputs
        return inputs if len(inputs) == 2 and _broadcasts(product) and all(map(self.kernels_before.get, inputs)) else []

    def _comes_from_a_kernel(self, value: Value) -> bool:
        """Directly, or through ops that fold into the kernel. A multiply with one input is a constant scale."""
        while (node := self._program.producer.get(value)) and self._program.sole_consumer(value):
            if isinstance(node.op, Weighted):
                return True
            if len(node.inputs) > 1 or node.op.role not in (Role.BATCH_NORM, Role.IDENTITY, Role.MULTIPLY):
                break
            value = node.inputs[0]
        return False

    def _keeps_sign(self, node: Instruction) -> bool:
        role = node.op.role
        if role in _ARITHMETIC and len(node.inputs) < 2:
            return False  # The other operand is a constant of unknown sign.
        keeps = role in (*MOVING_ROLES, *_ARITHMETIC, Role.AVERAGE_POOL, Role.CONCATENATE)
        return keeps and self.never_negative.issuperset(node.inputs)


def _broadcasts(node: Instruction) -> bool:
    return len({value.shape[1:] for value in node.inputs}) > 1
