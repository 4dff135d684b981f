"""Which instructions of a quantized program an all-integer runtime has to do in float.

An op runs in integers if the target has a row for it whose `limit` does not object, if its inputs are quantized, and if
its result is rounded. Moves, concatenations and clips may stand between an op and its quantizer, since lowering moves
the quantizer in front of them.
"""

from qat_plugin.ir import ops
from qat_plugin.ir.patterns import norm_after, only_returned
from qat_plugin.ir.program import Instruction, Program, Value
from qat_plugin.planning.support import Result, Support, Target, no_int8_op

BETWEEN_FLOATS = "what it reads or writes stays in float"


class CodeFlow:
    def __init__(self, program: Program, target: Target) -> None:
        self._program, self._target = program, target
        self._limits = {node: self._limit(node) for node in program.nodes}
        # Values that go nowhere but into a quantizer.
        self._rounded: set[Value] = set()
        for node in reversed(program.nodes):
            self._rounded.update(value for value in node.outputs if self._is_rounded(node, value))
        # Quantized values and pointwise functions of them, which become lookup tables. uint8 inputs count as quantized.
        self._tables = {*program.quantizer_of, *(value for value in program.inputs if value.dtype == "uint8")}
        # The reason, for each instruction in float.
        self.floats: dict[Instruction, str] = {}
        for node in program.nodes:
            if reason := self._limits[node] or self._reason(node):
                self.floats[node] = reason
            elif isinstance(node.op, ops.Pointwise | ops.Identity) and node.inputs[0] in self._tables:
                self._tables.add(node.result)

    def _limit(self, node: Instruction) -> str:
        """Why the op runs in float whatever its neighbours are, or an empty string."""
        op, row = node.op, self._target.support(node)
        reads_bytes = isinstance(op, ops.Pointwise) and node.inputs[0].dtype == "uint8" and node.result.is_float
        if isinstance(op, ops.Quantize) or _vanishes(node) or (reads_bytes and op.exact):
            return ""
        if row is None or not (op.exact or row.by_converter) or op.state:
            return no_int8_op(node)
        has_codes = op.format if isinstance(op, ops.SelfContained) else self._program.is_integer_kernel(node)
        is_unquantized = isinstance(op, ops.Weighted) and not has_codes
        return row.limit(node) or ("its scheme or a rule leaves it in float" if is_unquantized else "")

    def _is_rounded(self, source: Instruction, value: Value) -> bool:
        if self._target.fixed_scale(source.op) and only_returned(self._program, value):
            return True

        def passes_on(reader: Instruction) -> bool:
            in_a_chain = isinstance(reader.op, ops.Pointwise) and isinstance(source.op, ops.Pointwise | ops.Identity)
            is_open = isinstance(reader.op, ops.Move | ops.Concatenate | ops.Clip) or in_a_chain
            takes_part = (is_open or norm_after(self._program, source) is reader) and not self._limits[reader]
            return takes_part and reader.is_float and reader.result in self._rounded

        readers = self._program.consumers[value]
        is_read_so = all(isinstance(reader.op, ops.Quantize) or passes_on(reader) for reader in readers)
        return is_read_so and not self._program.returns(value)

    def _reason(self, node: Instruction) -> str:
        op, codes, row = node.op, self._program.quantizer_of, self._target.support(node)
        if isinstance(op, ops.Quantize) or _vanishes(node) or (isinstance(op, ops.Move) and node.inputs[0] in codes):
            return ""
        source = self._program.producer.get(node.inputs[0])
        if isinstance(op, ops.Move | ops.Concatenate | ops.Clip):
            can_read = node.is_float or node.inputs[0] in self._tables
        elif isinstance(op, ops.Pointwise):
            can_read = node.inputs[0] in self._tables
        else:
            is_folded = source is not None and norm_after(self._program, source) is node
            can_read = (
                is_folded
                or isinstance(op, ops.SelfContained)
                or all(value in codes for value in node.inputs if value.is_float)
            )
        if not (can_read and (node.result in self._rounded or (row and row.result is Result.FLOAT))):
            return BETWEEN_FLOATS
        return (
            "" if not row or self._can_write(node, row) else "a rule gives its result a range that the op cannot write"
        )

    def _can_write(self, node: Instruction, row: Support) -> bool:
        reader, read = self._program.sole_consumer(node.result), self._program.quantizer_of.get(node.inputs[0])
        quantizer = reader if reader and isinstance(reader.op, ops.Quantize) else None
        if row.result is Result.ROUNDED_LIKE_INPUT and read:
            # When frozen, each call of a shared quantizer has a name of its own.
            return quantizer is not None and (quantizer.op.scale or quantizer.name) == (read.op.scale or read.name)
        if isinstance(node.op, ops.Softmax) and not only_returned(self._program, node.result):
            is_wide = quantizer is not None and quantizer.op.grid.is_wide
            return quantizer is not None and quantizer.op.scale == self._target.fixed_scale(node.op, is_wide)
        return True


def _vanishes(node: Instruction) -> bool:
    """Whether `freeze` removes it."""
    return isinstance(node.op, ops.Identity) and not node.op.training
