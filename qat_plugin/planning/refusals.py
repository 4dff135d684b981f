"""What no file of a target can hold.

`quantize` warns of it and `export` raises it, and both ask here about the same quantized program. An instruction is
refused for state that it keeps, or for the limit in its row. Where all is integer, it is also refused if it has no row,
or if a rule has left it to read or to return a float value.
"""

from qat_plugin.errors import some
from qat_plugin.ir import ops
from qat_plugin.ir.patterns import norm_after, only_returned
from qat_plugin.ir.program import Instruction, Program, Value
from qat_plugin.planning.support import Result, Support, Target

_NO_FLOATS = 'Change that layer, or use target="onnxruntime", which allows float layers.'
_LEFT_IN_FLOAT = "a rule leaves it, or the layer before it, in float"


def refusals(program: Program, target: Target) -> dict[str, str]:
    """By the name of a layer, the message of the error that `export` gives."""
    if target.integer_only:
        reasons = _CodeFlow(program, target).reasons
        opening = f"A {target.name} file is all integer, but"
        return {name: f"{opening} {name!r} cannot be: {reason}. {_NO_FLOATS}" for name, reason in reasons.items()}
    found = {}
    for node in program.nodes:
        row = target.support(node)
        if node.op.state:
            found[node.name] = cannot_be_frozen(node.name, node.op.state)
        elif row and program.is_integer_kernel(node) and (limit := row.limit(node)):
            found[node.name] = f"The target {target.name} has no integer kernel for {node.name!r}: {limit}."
    return found


def message_of(refused: dict[str, str]) -> str:
    first, *others = refused
    return refused[first] + (f" Also refused: {some(list(map(repr, others)))}." if others else "")


def cannot_be_frozen(name: str, state: str) -> str:
    return (
        f"Layer {name!r} {state} at inference, which a frozen graph cannot hold. Export the model without that "
        "layer, or call freeze(qmodel).export(path) for Keras's own SavedModel."
    )


class _CodeFlow:
    """Follows the codes through a program. Behind a refused instruction it goes on as if that one gave codes."""

    def __init__(self, program: Program, target: Target) -> None:
        self._program, self._target = program, target
        self.reasons: dict[str, str] = {}
        self._codes = set(program.quantizer_of)
        # Pointwise functions of codes.
        self._tables: set[Value] = set()
        for node in program.nodes:
            if isinstance(node.op, ops.Quantize):
                continue
            if reason := self._reason(node):
                self.reasons.setdefault(node.name, reason)
            source = node.inputs[0]
            if reason or (isinstance(node.op, ops.Move) and source in self._codes):
                self._codes.update(node.outputs)
            elif isinstance(node.op, ops.Pointwise | ops.Identity) and self._is_a_function_of_codes(source):
                self._tables.add(node.result)
            if target.fixed_scale(node.op) and only_returned(program, node.result):
                self._codes.add(node.result)
        for value in program.outputs:
            if value not in program.producer:
                self.reasons[value.name] = "the model returns this input as it is"
            elif value not in self._codes:
                self.reasons.setdefault(program.producer[value].name, _LEFT_IN_FLOAT)

    def _is_a_function_of_codes(self, value: Value) -> bool:
        return value in self._codes or value in self._tables

    def _reason(self, node: Instruction) -> str:
        op, row = node.op, self._target.support(node)
        if row is None or not op.exact or op.state:
            return f"there is no int8 op for this {op.origin}"
        if limit := row.limit(node):
            return limit
        if isinstance(op, ops.Weighted) and (op.format is None or node.inputs[0] not in self._codes):
            return "its scheme or a rule leaves it in float"
        if not self._can_read(node):
            return _LEFT_IN_FLOAT
        return "" if self._can_write(node, row) else "a rule gives its result a grid that the op cannot write"

    def _can_read(self, node: Instruction) -> bool:
        # Lowering moves the quantizer behind these in front of them.
        if isinstance(node.op, ops.Move | ops.Concatenate | ops.Clip):
            return True
        source = self._program.producer.get(node.inputs[0])
        if isinstance(node.op, ops.Pointwise):
            return self._is_a_function_of_codes(node.inputs[0])
        return self._codes.issuperset(node.inputs) or bool(source and norm_after(self._program, source) is node)

    def _can_write(self, node: Instruction, row: Support) -> bool:
        reader, read = self._program.sole_consumer(node.result), self._program.quantizer_of.get(node.inputs[0])
        quantizer = reader if reader and isinstance(reader.op, ops.Quantize) else None
        if row.result is Result.ROUNDED_LIKE_INPUT and read:
            return quantizer is not None and quantizer.name == read.name
        if isinstance(node.op, ops.Softmax) and not only_returned(self._program, node.result):
            return quantizer is not None and quantizer.op.scale == self._target.fixed_scale(node.op)
        return True
