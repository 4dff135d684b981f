"""Write one instruction as a chain of others."""

from dataclasses import replace

from qat_plugin.ir.ops import Op, Reshape, Transpose
from qat_plugin.ir.program import Instruction, Shape, Value


class Pieces:
    """Each piece reads the result of the one before. The first reads the first input of the instruction `whole`."""

    def __init__(self, whole: Instruction) -> None:
        self._whole = whole
        self.nodes: list[Instruction] = []
        self.value = whole.inputs[0]

    def add(self, op: Op, shape: Shape, *others: Value) -> None:
        self.nodes.append(Instruction(self._whole.name, op, [self.value, *others], [Value(tuple(shape))]))
        self.value = self.nodes[-1].result

    def transpose(self, order: list[int]) -> None:
        if order != sorted(order):
            self.add(Transpose(order=tuple(order)), tuple(self.value.shape[axis] for axis in order))

    def to_channels_last(self) -> None:
        self.transpose([0, *range(2, self.value.rank), 1])

    def to_channels_first(self) -> None:
        self.transpose([0, self.value.rank - 1, *range(1, self.value.rank - 1)])

    def reshape(self, shape: Shape, like: Value | None = None, kept: int = 0) -> None:
        """Where more than one size is free, the first `kept` are those of `like`."""
        if like and shape.count(None) > 1:
            self.add(Reshape(kept=kept), shape, like)
        elif tuple(shape) != self.value.shape:
            self.add(Reshape(), shape)

    def finish(self) -> list[Instruction]:
        """The pieces, with the last one writing the outputs of the original instruction."""
        return [*self.nodes[:-1], replace(self.nodes[-1], outputs=self._whole.outputs)]
