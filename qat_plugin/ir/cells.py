"""One time step of a recurrent layer. Training and each writer run this one definition on tensors of their own."""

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
    x = math.with_bias(x, 0)
    h = states[0]
    every = slice(None)
    if cell is Cell.SIMPLE:
        return [math.activation(math.add(x, math.product(h, every)))]
    if cell is Cell.LSTM:
        gates = math.add(x, math.product(h, every))
        input_gate, forget_gate, candidate, output_gate = math.split(gates, 4)
        kept = math.multiply(math.gate(forget_gate), states[1])
        added = math.multiply(math.gate(input_gate), math.activation(candidate))
        carry = math.add(kept, added)
        return [math.multiply(math.gate(output_gate), math.activation(carry)), carry]
    x_update, x_reset, x_candidate = math.split(x, 3)
    if cell is Cell.GRU:
        from_state = math.with_bias(math.product(h, every), 1)
        h_update, h_reset, h_candidate = math.split(from_state, 3)
        reset = math.gate(math.add(x_reset, h_reset))
        h_candidate = math.multiply(reset, h_candidate)
    else:
        h_update, h_reset = math.split(math.product(h, slice(2 * units)), 2)
        reset = math.gate(math.add(x_reset, h_reset))
        h_candidate = math.product(math.multiply(reset, h), slice(2 * units, None))
    candidate = math.activation(math.add(x_candidate, h_candidate))
    update = math.gate(math.add(x_update, h_update))
    kept = math.multiply(update, math.subtract(h, candidate))
    return [math.add(candidate, kept)]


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
    if_masked = math.constant(0.0) if op.zeros_where_masked else carried[0]
    output = math.where(mask, new[0], if_masked)
    return [output, *(math.where(mask, *pair) for pair in zip(new, old, strict=True))]
