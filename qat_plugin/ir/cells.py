"""One step of a recurrent layer. Training and each writer run this one definition on tensors of their own."""

from typing import Any, Protocol

from qat_plugin.ir.ops import Cell, Recurrent

# The activation functions that every writer supports.
FUNCTIONS = {"sigmoid", "hard_sigmoid", "tanh", "relu", "linear"}


class Arithmetic(Protocol):
    def add(self, a: Any, b: Any) -> Any: ...

    def subtract(self, a: Any, b: Any) -> Any: ...

    def multiply(self, a: Any, b: Any) -> Any: ...

    def split(self, x: Any, count: int) -> list[Any]:
        """Into equal parts, along the last axis."""

    def activation(self, x: Any) -> Any: ...

    def gate(self, x: Any) -> Any: ...

    def with_bias(self, x: Any, row: int) -> Any:
        """Add this row of the bias. A GRU has a second row, which goes with the product of the state."""

    def product(self, state: Any, columns: slice) -> Any:
        """Multiply the state by these columns of the recurrent kernel."""


class MaskingArithmetic(Arithmetic, Protocol):
    def where(self, mask: Any, a: Any, b: Any) -> Any: ...

    def constant(self, values: Any) -> Any: ...


def next_states(cell: Cell, math: Arithmetic, x: Any, states: list[Any], units: int) -> list[Any]:
    """`x` is the step's input times the input kernel. The first state is also the step's output."""
    x, h, every = math.with_bias(x, 0), states[0], slice(None)
    if cell is Cell.SIMPLE:
        return [math.activation(math.add(x, math.product(h, every)))]
    if cell is Cell.LSTM:
        take, keep, new, show = math.split(math.add(x, math.product(h, every)), 4)
        carry = math.add(
            math.multiply(math.gate(keep), states[1]), math.multiply(math.gate(take), math.activation(new))
        )
        return [math.multiply(math.gate(show), math.activation(carry)), carry]
    keep, reset, new = math.split(x, 3)
    if cell is Cell.GRU:
        h_keep, h_reset, h_new = math.split(math.with_bias(math.product(h, every), 1), 3)
        h_new = math.multiply(math.gate(math.add(reset, h_reset)), h_new)
    else:
        h_keep, h_reset = math.split(math.product(h, slice(2 * units)), 2)
        h_new = math.product(math.multiply(math.gate(math.add(reset, h_reset)), h), slice(2 * units, None))
    new = math.activation(math.add(new, h_new))
    return [math.add(new, math.multiply(math.gate(math.add(keep, h_keep)), math.subtract(h, new)))]


def state_count(op: Recurrent) -> int:
    return 2 if op.cell is Cell.LSTM else 1


def next_carried(op: Recurrent, math: MaskingArithmetic, x: Any, mask: Any, carried: list[Any]) -> list[Any]:
    """The values that an exported loop carries to the next step.

    These are the states. With a mask, the output differs from the first state, and is carried in front of them.
    """
    old = carried[-state_count(op) :]
    new = next_states(op.cell, math, x, old, op.layout.shape[0])
    if not op.masked:
        return new
    output = math.where(mask, new[0], math.constant(0.0) if op.zeros_where_masked else carried[0])
    return [output, *(math.where(mask, *pair) for pair in zip(new, old, strict=True))]
