"""Which instructions of a quantized program an all-integer runtime has to do in float.

It checks the conditions of `integer_ops`, and that the `limit` of the op's row does not object.
"""

from qat_plugin.ir import ops
from qat_plugin.ir.patterns import norm_after, only_returned
from qat_plugin.ir.program import Instruction, Program, Value
from qat_plugin.planning.integer_ops import integer_operands, may_round_after
from qat_plugin.planning.masks import MaskedScores, is_masking
from qat_plugin.planning.support import Result, Support, Target, no_int8_op

BETWEEN_FLOATS = "what it reads or writes stays in float"
_MASKED = "what may be a mask cannot share a range with the scores of a softmax"
_FINE = "its int8 op would round the output too coarsely"


class IntegerFlow:
    def __init__(self, program: Program, target: Target) -> None:
        self._program, self._target = program, target
        suspects = MaskedScores(program).nodes
        self._limits = {node: self._limit(node) for node in program.nodes}
        # Values that go nowhere but into a quantizer.
        self._rounded: set[Value] = set()
        for node in reversed(program.nodes):
            self._rounded.update(value for value in node.outputs if self._is_rounded(node, value))
        # Quantized values and pointwise functions of them, which become lookup tables. uint8 inputs count as quantized.
        self._tables = {*program.quantizer_of, *(value for value in program.inputs if value.dtype == "uint8")}
        # The reason, for each instruction in float.
        self.floats: dict[Instruction, str] = {}
        # Those that are float by design, also between kernels.
        self.masked: set[Instruction] = set()
        for node in program.nodes:
            if reason := self._limits[node] or self._reason(node):
                if is_masking(node, suspects, program):
                    self.masked.add(node)
                self.floats[node] = _MASKED if node in self.masked else reason
            elif isinstance(node.op, ops.Pointwise | ops.Identity) and node.inputs[0] in self._tables:
                self._tables.add(node.result)

    def _limit(self, node: Instruction) -> str:
        """Why the op runs in float whatever its neighbours are, or an empty string."""
        op = node.op
        row = self._target.support(node)
        reads_bytes = isinstance(op, ops.Pointwise) and node.inputs[0].dtype == "uint8" and node.result.is_float
        if isinstance(op, ops.Quantize) or _vanishes(node) or (reads_bytes and op.exact):
            return ""
        if row is None or not (op.exact or row.by_converter) or op.state:
            return no_int8_op(node)
        has_qvalues = op.format if isinstance(op, ops.SelfContained) else self._program.is_integer_kernel(node)
        is_unquantized = isinstance(op, ops.Weighted) and not has_qvalues
        if limit := row.limit(node):
            return limit
        return "its scheme or a rule leaves it in float" if is_unquantized else ""

    def _is_rounded(self, source: Instruction, value: Value) -> bool:
        def rounds(reader: Instruction) -> bool:
            if isinstance(reader.op, ops.Quantize):
                return True
            takes_part = may_round_after(self._program, source, reader) and not self._limits[reader]
            return takes_part and reader.is_float and reader.result in self._rounded

        return all(map(rounds, self._program.consumers[value])) and not self._program.returns(value)

    def _reason(self, node: Instruction) -> str:
        row = self._target.support(node)
        moves_integers = isinstance(node.op, ops.Move) and node.inputs[0] in self._program.quantizer_of
        if isinstance(node.op, ops.Quantize) or _vanishes(node) or moves_integers:
            return ""
        may_write_floats = row is not None and row.result is Result.FLOAT
        if not (self._can_read(node, row) and (may_write_floats or node.result in self._rounded)):
            is_last = self._target.fixed_qparams(node.op) and only_returned(self._program, node.result)
            return _FINE if is_last else BETWEEN_FLOATS
        if row and not self._can_write(node, row):
            return "a rule gives its result a range that the op cannot write"
        return ""

    def _can_read(self, node: Instruction, row: Support | None) -> bool:
        is_table = node.inputs[0] in self._tables
        if node.op.commutes_with_rounding:
            return node.is_float or is_table
        # Of the ops without a row, only a function of bytes comes this far.
        if row is None or isinstance(node.op, ops.Pointwise):
            return is_table
        source = self._program.producer.get(node.inputs[0])
        if source is not None and norm_after(self._program, source) is node:
            return True
        return all(value in self._program.quantizer_of for value in integer_operands(node, row))

    def _can_write(self, node: Instruction, row: Support) -> bool:
        reader = self._program.sole_consumer(node.result)
        read = self._program.quantizer_of.get(node.inputs[0])
        quantizer = reader if reader and isinstance(reader.op, ops.Quantize) else None
        if row.result is Result.ROUNDED_LIKE_INPUT and read:
            # When frozen, each call of a shared quantizer has a name of its own.
            return quantizer is not None and (quantizer.op.qparams or quantizer.name) == (read.op.qparams or read.name)
        if isinstance(node.op, ops.Softmax):
            is_wide = quantizer is not None and quantizer.op.qtype.is_wide
            return quantizer is not None and quantizer.op.qparams == self._target.fixed_qparams(node.op, is_wide)
        return True


def _vanishes(node: Instruction) -> bool:
    """Whether `freeze` removes it."""
    return isinstance(node.op, ops.Identity) and not node.op.training
