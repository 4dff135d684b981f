"""The residual stream of a pre-norm network, which stays in float, or has 16 bits where all is integer.

Each block reads the stream through a normalization and adds its result to it, so nothing bounds the stream. In a
trained transformer a few of its values grow hundreds of times larger than the rest, which 8 bits would round to zero.
"""

from qat_plugin.ir.ops import BatchNorm
from qat_plugin.ir.patterns import has_kernel
from qat_plugin.ir.program import Instruction, Program, Value, keeps_quantization


class FloatStreams:
    """`nodes` work on a stream, and `values` go nowhere but into one."""

    def __init__(self, program: Program, wanted: bool = True) -> None:
        self._program = program
        self._order = {node: index for index, node in enumerate(program.nodes)}
        self.nodes: set[Instruction] = set()
        self.values: set[Value] = set()
        if not wanted or not any(map(_may_normalize, program.nodes)):
            return
        stream: set[Value] = set()
        for node in program.nodes:
            skips = node.inputs if node.op.is_addition else []
            norms = {norm for skip in skips for norm in self._norm_between(skip, node)}
            carries_a_stream = node.op.is_addition or node.op.is_average_pool or keeps_quantization(node.op)
            if norms or (carries_a_stream and stream.intersection(node.inputs)):
                self.nodes |= {node, *norms}
                stream.update(node.outputs)
        for node in reversed(program.nodes):
            self.values.update(x for x in node.outputs if program.consumers[x] and self._only_feeds_stream(x))

    def _only_feeds_stream(self, value: Value) -> bool:
        def passes_on(node: Instruction) -> bool:
            if node in self.nodes and not keeps_quantization(node.op):
                return True
            return len(node.inputs) == 1 and not _has_kernel(node) and self.values.issuperset(node.outputs)

        return all(map(passes_on, self._program.consumers[value]))

    def _norm_between(self, skip: Value, add: Instruction) -> set[Instruction]:
        """The calls that normalize `skip` for another operand of `add`, before any kernel has read it."""
        others = [value for value in add.inputs if value is not skip]
        while (
            (source := self._program.producer.get(skip))
            and keeps_quantization(source.op)
            and self._program.sole_consumer(skip)
        ):
            skip = source.inputs[0]
        branch = self._sources(others, after=self._order[source] if source else -1)
        reached = {skip}
        head = set()
        for node in sorted(branch, key=self._order.__getitem__):
            reads = reached.intersection(node.inputs) if _may_normalize(node) else reached.issuperset(node.inputs)
            if reads and not _has_kernel(node) and not isinstance(node.op, BatchNorm):
                head.add(node)
                reached.update(node.outputs)
        return head if any(map(_may_normalize, head)) and any(map(_has_kernel, branch)) else set()

    def _sources(self, values: list[Value], after: int) -> set[Instruction]:
        """The calls behind position `after` that `values` depend on."""
        found = set()
        pending = list(values)
        while pending:
            node = self._program.producer.get(pending.pop())
            if node is not None and node not in found and self._order[node] > after:
                found.add(node)
                pending += node.inputs
        return found


def _has_kernel(node: Instruction) -> bool:
    return has_kernel(node.op)


def _may_normalize(node: Instruction) -> bool:
    return node.op.may_normalize
