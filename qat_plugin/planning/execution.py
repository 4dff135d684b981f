"""How the target's runtime will execute a program.

Going through the program in order, an op runs in integers if the target has a row for it and the row's conditions
hold. The batch norm and the clip that follow it may be fused into it. On the targets that round results, the output of
a kernel, of a chain of pointwise ops or of a concatenation is then rounded once.
"""

from collections.abc import Container, Mapping

from qat_plugin.ir import ops
from qat_plugin.ir.attention import attentions
from qat_plugin.ir.patterns import computes_nothing, norm_after, positions
from qat_plugin.ir.program import Instruction, Program, Value
from qat_plugin.planning.integer_ops import are_one_table, integer_operands
from qat_plugin.planning.masks import MaskedScores
from qat_plugin.planning.settings import Choice
from qat_plugin.planning.streams import FloatStreams
from qat_plugin.planning.structure import Structure
from qat_plugin.planning.support import Operands, Result, Support, Target


class Execution:
    """`unfoldable` names the kernels into which their batch norm cannot be folded."""

    def __init__(
        self,
        program: Program,
        choices: Mapping[Instruction, Choice],
        target: Target,
        structure: Structure,
        streams: FloatStreams,
        unfoldable: Container[str],
    ) -> None:
        fuses = target.fuses_attention
        fused = [each for each in attentions(program) if fuses and fuses(each.head_size, each.keys)]
        # One kernel does all three ops, so a rule that keeps one in float does so for all.
        fused = [each for each in fused if all(x in choices and choices[x].scheme.activation_bits for x in each)]
        self._attending = {node for each in fused for node in (each.scores, each.result)}
        self._program = program
        self._target = target
        self._structure = structure
        self._streams = streams
        # The instructions that run in integers, with their rows.
        self.rows: dict[Instruction, Support] = {}
        # Those of them that are fused into the instruction before.
        self.fused: set[Instruction] = set()
        exact = positions(program)
        masked = MaskedScores(program).nodes
        for node in program.nodes:
            row = None if node in masked else target.support(node)
            choice = choices.get(node)
            # If a tensor holds both ids and features, the features are rounded only after they are sliced out.
            picks_from_ids = row and row.result is Result.MOVED and node.inputs[0] in exact
            if row is None or node.result in exact or picks_from_ids or not self._is_integer(node, row, choice):
                continue
            self.rows[node] = row
            if self._clips_a_result(node):
                self.fused.add(node)
            # A negative gamma negates the integer weights, and the lowest one of a full range has no negative.
            folds = choice and choice.scheme.narrow_range and node.name not in unfoldable
            if folds and ops.BatchNorm in row.fuses and (norm := norm_after(program, node)):
                self.fused.add(norm)
        # The scale that a runtime prescribes for a softmax, 1/256, is too coarse for a loss and for a rare event.
        self._unrounded: set[Instruction] = set()
        for node in [node for node in self.rows if target.fixed_qparams(node.op)]:
            if (between := self._up_to_floats(node.result)) is not None:
                self._unrounded.add(node)
                self.rows = {other: row for other, row in self.rows.items() if other not in between}

    def _up_to_floats(self, value: Value) -> set[Instruction] | None:
        """If only float ops or the caller compute with `value`, the ops that hand it to them. Otherwise None."""
        found = set()
        for reader in self._program.consumers[value]:
            row = self.rows.get(reader)
            if row is None or row.limit(reader):
                continue
            if not computes_nothing(reader):
                return None
            found.add(reader)
            for output in reader.outputs:
                further = self._up_to_floats(output) if output.is_float else set()
                if further is None:
                    return None
                found |= further
        return found

    def operands(self, node: Instruction) -> list[Value]:
        """The inputs that `node` needs quantized."""
        kind = self.rows[node].operands
        if kind is Operands.SKIPS:
            wanted = self._structure.skips(node)
        elif kind is Operands.GATED:
            wanted = self._structure.gated(node)
        elif kind is Operands.ATTENDED:
            wanted = node.inputs if node in self._attending else []
        else:
            wanted = integer_operands(node, self.rows[node])
        return [value for value in wanted if value.is_float]

    def is_integer_result(self, value: Value) -> bool:
        """Whether an op that writes integers computes it. It need not be rounded itself: see `rounds`."""
        node = self._program.producer.get(value)
        row = self.rows.get(node) if node else None
        return row is not None and (row.operands is Operands.ALL or row.result is Result.ROUNDED)

    def rounds(self, node: Instruction) -> bool:
        """Whether its result needs a quantizer."""
        row = self.rows[node]
        reader = self._program.sole_consumer(node.result)
        if row.result in (Result.FLOAT, Result.MOVED) or reader in self.fused:
            return False
        next_op = reader.op if reader and reader in self.rows else None
        if reader and next_op and node not in self.fused and are_one_table(node, reader):
            return False
        if self._target.fixed_qparams(node.op):
            return node not in self._unrounded
        is_needed = self._leads_to_a_kernel(node.result)
        goes_into_a_loop = isinstance(next_op, ops.Recurrent)
        is_unread = not self._is_read_as_qvalues(node.result)
        may_write_floats = self.rows[self._host(node)].result is Result.ROUNDED_IF_NEEDED
        if may_write_floats and (goes_into_a_loop or is_unread or not is_needed):
            return False
        # An integer kernel cannot write floats, so round its result even before a concatenation, which may be float.
        if self._target.integer_only and not is_needed and isinstance(self._host(node).op, ops.Weighted):
            return True
        # Rounding after a concatenation is rounding each part with one shared scale and zero point.
        return row.result is Result.ROUNDED_LIKE_INPUT or not isinstance(next_op, ops.Concatenate)

    def _is_read_as_qvalues(self, value: Value) -> bool:
        """Whether an op that benefits from a quantized input reads `value`.

        A GELU does not count: no runtime whose kernels can write floats has an integer one.
        """
        for reader in filter(self.rows.get, self._program.consumers[value]):
            if self.rows[reader].result is Result.MOVED:
                if any(map(self._is_read_as_qvalues, reader.outputs)):
                    return True
            elif not (getattr(reader.op, "function", "").startswith("gelu") or self._scales_for_attention(reader)):
                return True
        return False

    def _scales_for_attention(self, node: Instruction) -> bool:
        return isinstance(node.op, ops.Line) and not self._is_read_as_qvalues(node.result)

    def _is_integer(self, node: Instruction, row: Support, choice: Choice | None) -> bool:
        if isinstance(node.op, ops.SelfContained):
            return bool(choice and choice.scheme.activation_bits)
        is_kernel = isinstance(node.op, ops.Weighted)
        gets_qvalues = all(map(self.is_integer_result, node.operands))
        comes_free = gets_qvalues and (row.result is Result.MOVED or self._clips_a_result(node))
        if comes_free or node in self.fused or row.operands is Operands.NONE:
            return True
        if choice is None or not choice.scheme.activation_bits:
            # With quantized weights and an input that is already quantized, it is an integer kernel anyway.
            return choice is not None and is_kernel and gets_qvalues
        if node in self._streams.nodes:
            return False
        if not row.between_kernels:
            return True
        return gets_qvalues and self._leads_to_a_kernel(node.result) and node.result not in self._structure.scores

    def _leads_to_a_kernel(self, value: Value) -> bool:
        """Other than through a stream that stays in float."""
        return self._structure.kernels_after[value] > 0 and value not in self._streams.values

    def _clips_a_result(self, node: Instruction) -> bool:
        source = self._program.producer.get(node.inputs[0])
        if not (isinstance(node.op, ops.Clip) and node.op.is_activation and source in self.rows):
            return False
        return ops.Clip in self.rows[source].fuses and self._program.sole_consumer(node.inputs[0]) is node

    def _host(self, node: Instruction) -> Instruction:
        """The instruction that `node` is fused into, or else `node` itself."""
        while node in self.fused:
            node = self._program.producer[node.inputs[0]]
        return node
