"""A recurrent time step in the few float ops that every format has. A writer adds the product, and names the ops."""

from typing import Any

from qat_plugin.ir.ops import Quantize, Recurrent
from qat_plugin.ir.program import Program
from qat_plugin.numerics.formats import QuantizedArray


class LoopArithmetic:
    """Implements `ir.cells.MaskingArithmetic`, given a writer's own ops."""

    def __init__(self, op: Recurrent) -> None:
        self.op = op

    def apply(self, name: str, *inputs: Any) -> Any:
        """An elementwise op by ONNX's name for it."""
        raise NotImplementedError

    def constant(self, values: Any) -> Any:
        raise NotImplementedError

    def split(self, x: Any, count: int) -> list[Any]:
        raise NotImplementedError

    def multiplied(self, state: Any, kernel: QuantizedArray) -> Any:
        raise NotImplementedError

    def add(self, a: Any, b: Any) -> Any:
        return self.apply("Add", a, b)

    def subtract(self, a: Any, b: Any) -> Any:
        return self.apply("Sub", a, b)

    def multiply(self, a: Any, b: Any) -> Any:
        return self.apply("Mul", a, b)

    def where(self, mask: Any, a: Any, b: Any) -> Any:
        return self.apply("Where", mask, a, b)

    def activation(self, x: Any) -> Any:
        return self._function(self.op.functions[0], x)

    def gate(self, x: Any) -> Any:
        return self._function(self.op.functions[1], x)

    def with_bias(self, x: Any, row: int) -> Any:
        bias: Any = self.op.bias
        return x if bias is None else self.add(x, self.constant(bias.reshape(-1, bias.shape[-1])[row]))

    def product(self, state: Any, columns: slice) -> Any:
        whole: Any = self.op.kernel
        scales = whole.channel_scales()[columns]
        return self.multiplied(state, QuantizedArray.along_last_axis(whole.qvalues[:, columns], scales, whole.qtype))

    def _function(self, name: str, x: Any) -> Any:
        if name == "hard_sigmoid":
            line = self.add(self.multiply(x, self.constant(1 / 6)), self.constant(0.5))
            return self.apply("Min", self.apply("Relu", line), self.constant(1.0))
        return x if name == "linear" else self.apply(name.capitalize(), x)


def errors_behind_loops(program: Program) -> dict[str, float]:
    """By quantizer, how far its integer values may be off because a loop before it has rounded its state to 16 bits."""
    inexact = {value for node in program.nodes if isinstance(node.op, Recurrent) for value in node.outputs}
    errors = {}
    for node in program.nodes:
        if not inexact.intersection(node.inputs):
            continue
        if isinstance(node.op, Quantize):
            errors[node.name] = max(1.0, node.op.qtype.levels_in_a_byte_level / 4)
        else:
            inexact.update(node.outputs)
    return errors
