"""What the shape of a network says about its values, whatever the target.

A value's depth is the number of kernels on the longest path from an input to it, or from it to an output. It identifies
the first and last layers, and distinguishes a residual skip from a constant. `never_negative` is propagated forward
from ReLUs and the like, and `scores` backward from softmaxes.
"""

from qat_plugin.ir.ops import BatchNorm, Lookup, Move, Softmax, Weighted
from qat_plugin.ir.patterns import kernel_depths
from qat_plugin.ir.program import Instruction, Program, Value


class Structure:
    def __init__(self, program: Program) -> None:
        self._program = program
        self.kernels_before, self.kernels_after = kernel_depths(program, _is_kernel)
        # Without the embeddings. What they give is as raw as an input, and a sum of them is not a residual add.
        self.products_before = kernel_depths(program, _is_product).before
        # Nor does a head that is tied to an embedding take the place of the last layer.
        self.products_after = kernel_depths(program, _has_own_matrix).after
        self.never_negative: set[Value] = set()
        for node in program.nodes:
            if node.op.never_negative or self._keeps_sign(node):
                self.never_negative.update(node.outputs)
        # Values on their way into a softmax. What is added to those may be a mask of -1e9.
        self.scores: set[Value] = set()
        for node in reversed(program.nodes):
            passes_on = isinstance(node.op, Move) or _is_arithmetic(node)
            if isinstance(node.op, Softmax) or (passes_on and self.scores.intersection(node.outputs)):
                self.scores.update(node.inputs)

    def is_first_or_last(self, node: Instruction) -> bool:
        is_last = not any(self.kernels_after[value] for value in node.outputs)
        return self.kernels_before[node.result] == 1 or is_last

    def is_first_product(self, node: Instruction) -> bool:
        """Whether it multiplies by a kernel, and no kernel but an embedding comes before it."""
        return _is_product(node) and self.products_before[node.result] == 1

    def is_last_product(self, node: Instruction) -> bool:
        """Whether it multiplies by a kernel, and no kernel but an embedding's comes after it."""
        return _is_product(node) and not any(self.products_after[value] for value in node.outputs)

    def skips(self, add: Instruction) -> list[Value]:
        """The operands of a residual add, less the one whose kernel can do the add too. Other adds have none."""
        # A broadcast operand is a bias, a position encoding or a mask, whose magnitude would swamp a shared range.
        if add.result in self.scores or _broadcasts(add) or not self.products_before[add.result]:
            return []
        fused = max(filter(self._comes_from_a_kernel, add.inputs), key=self.kernels_before.__getitem__, default=None)
        return [value for value in add.inputs if value is not fused and len(add.inputs) > 1]

    def gated(self, product: Instruction) -> list[Value]:
        """A feature map and its gate, if those are what is multiplied."""
        inputs = product.inputs
        follow_kernels = all(map(self.kernels_before.get, inputs))
        is_gating = len(inputs) == 2 and _broadcasts(product) and follow_kernels
        return inputs if is_gating else []

    def _comes_from_a_kernel(self, value: Value) -> bool:
        """Directly, or through ops that fold into the kernel. A multiply with one input is a constant scale."""
        while (node := self._program.producer.get(value)) and self._program.sole_consumer(value):
            if isinstance(node.op, Weighted):
                return True
            folds = isinstance(node.op, BatchNorm) or node.op.is_identity or node.op.is_multiplication
            if len(node.inputs) > 1 or not folds:
                break
            value = node.inputs[0]
        return False

    def _keeps_sign(self, node: Instruction) -> bool:
        # With one input, the other operand is a constant of unknown sign.
        combines_tensors = _is_arithmetic(node) and len(node.inputs) > 1
        keeps_sign = combines_tensors or node.op.stays_within_range
        return keeps_sign and self.never_negative.issuperset(node.inputs)


def _is_kernel(node: Instruction) -> bool:
    return isinstance(node.op, Weighted)


def _is_product(node: Instruction) -> bool:
    return _is_kernel(node) and not isinstance(node.op, Lookup)


def _has_own_matrix(node: Instruction) -> bool:
    return _is_product(node) and node.op.layout.attribute != "embeddings"


def _is_arithmetic(node: Instruction) -> bool:
    return node.op.is_addition or node.op.is_multiplication


def _broadcasts(node: Instruction) -> bool:
    return len({value.shape[1:] for value in node.inputs}) > 1
