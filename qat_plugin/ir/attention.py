"""Find attention in a program, whoever wrote it: a product, a softmax of that, and a product with the result."""

from typing import NamedTuple

from qat_plugin.ir import ops
from qat_plugin.ir.patterns import has_kernel
from qat_plugin.ir.program import Instruction, Program, Value

# Between the first product and the softmax there may be scaling, a mask, a bias, casts and transposes.
_MOST_OPS_BETWEEN = 6


class Attention(NamedTuple):
    scores: Instruction
    softmax: Instruction
    result: Instruction

    @property
    def head_size(self) -> int | None:
        first, _, result = self.scores.op.axes
        sizes = [size for axis, size in zip(first, self.scores.inputs[0].shape, strict=True) if axis not in result]
        return sizes[0] if len(sizes) == 1 else None

    @property
    def keys(self) -> int | None:
        return self.softmax.result.shape[-1]


def attentions(program: Program) -> list[Attention]:
    found = []
    for node in program.nodes:
        if isinstance(node.op, ops.Softmax) and node.op.axes == (node.result.rank - 1,):
            scores = _product_before(program, node.inputs[0])
            result = _product_after(program, node.result)
            if scores and result:
                found.append(Attention(scores, node, result))
    return found


def _product_before(program: Program, value: Value, ops_left: int = _MOST_OPS_BETWEEN) -> Instruction | None:
    node = program.producer.get(value)
    if node is None or isinstance(node.op, ops.Product):
        return node
    if not ops_left or has_kernel(node.op):
        return None
    sources = (x for x in node.sources if x.is_float and x.rank == value.rank)
    for source in sources:
        if found := _product_before(program, source, ops_left - 1):
            return found
    return None


def _product_after(program: Program, value: Value) -> Instruction | None:
    for node in program.consumers[value]:
        if isinstance(node.op, ops.Product):
            return node
        if passes_on(node.op) and (found := _product_after(program, node.result)):
            return found
    return None


def passes_on(op: ops.Op) -> bool:
    """Whether each value stays in its place, and is at most rounded."""
    return isinstance(op, ops.Identity | ops.Quantize) or (isinstance(op, ops.Pointwise) and op.function == "cast")
