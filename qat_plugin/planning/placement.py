"""The planner: where quantizers go.

It follows the integer values through the program. Each op that runs in integers reads its operands. An operand whose
number format already suits the op is taken as it is, and any other gets a quantizer, which readers of the same width
share. Then the op writes its result as the target's row says: in float, with the scale and zero point that it read, or
through a new quantizer as wide as its readers need.
"""

from collections.abc import Mapping
from dataclasses import replace

from qat_plugin.errors import QATError
from qat_plugin.ir import ops
from qat_plugin.ir.program import Instruction, Program, Value, multiplies_input
from qat_plugin.numerics.qtype import BYTE_BITS, WORD_BITS
from qat_plugin.planning.execution import Execution
from qat_plugin.planning.formats import fitted
from qat_plugin.planning.kernels import KernelPlanner
from qat_plugin.planning.plan import Plan, Site
from qat_plugin.planning.settings import Choice
from qat_plugin.planning.streams import FloatStreams
from qat_plugin.planning.structure import Structure
from qat_plugin.planning.support import Operands, Result, Target
from qat_plugin.planning.widths import activation_bits


def plan(program: Program, choices: Mapping[Instruction, Choice], target: Target) -> Plan:
    """`choices` lacks the instructions that a rule skips."""
    for node, choice in choices.items():
        bits = max(choice.scheme.activation_bits or 0, choice.scheme.residual_bits or 0)
        if bits > target.widest_activation_bits:
            raise QATError(
                f"The target {target.name} has no activations of {bits} bits, as {node.name!r} would get. Pass "
                'target="litert" or "onnxruntime", or leave them in float with activation_bits=None.'
            )
    choices, target = fitted(program, choices, target)
    return _Planner(program, choices, target).run()


def _is_widened_by_all(program: Program, add: Instruction) -> bool:
    """Whether all readers of this sum have wide results, as the first ops of a norm do.

    Such a sum has a transformer's outliers, and 8 bits would save nothing there.
    """
    readers = program.consumers[add.result]
    return bool(readers) and all(reader.op.needs_wide_result for reader in readers)


class _Planner:
    def __init__(self, program: Program, choices: Mapping[Instruction, Choice], target: Target) -> None:
        self.program, self.choices, self.target = program, choices, target
        self.structure = Structure(program)
        streams = FloatStreams(program)
        self._wide = {node.result for node in program.nodes if node.op.needs_wide_result}
        if target.integer_only:
            adds = (node for node in program.nodes if node.op.is_addition)
            self._wide |= {add.result for add in adds if add in streams.nodes or _is_widened_by_all(program, add)}
            streams = FloatStreams(program, wanted=False)
        kernels = KernelPlanner(program, choices, target, self.structure)
        unfoldable = kernels.fold_norms()
        self.execution = Execution(program, choices, target, self.structure, streams, unfoldable)
        kernels.unfold_norms(self.execution.fused)
        self.plan = Plan(target, kernels.plans)
        # The site whose quantizer has rounded each value.
        self._site_of: dict[Value, Site] = {}
        self._shared: dict[tuple[Value, int], Site] = {}

    def run(self) -> Plan:
        rows = self.execution.rows
        for node, choice in self.choices.items():
            self._quantize_output_if_asked(node, choice)
        self._site_of.update(self.plan.outputs)
        # Residual skips come last, so that they can reuse the narrow quantizers that other readers asked for.
        for node in sorted(rows, key=lambda node: rows[node].operands is Operands.SKIPS):
            read = [self._read(node, value) for value in self.execution.operands(node)]
            if node.result not in self._site_of:
                self._write(node, read[0] if read else self._site_of.get(node.inputs[0]))
        return self.plan

    def _quantize_output_if_asked(self, node: Instruction, choice: Choice) -> None:
        """Apply `quantize_output`, after the batch norm and the activation that a runtime fuses with the layer."""
        applies = isinstance(node.op, ops.Weighted) or choice.sets("quantize_output")
        is_asked = choice.scheme.quantize_output and applies
        if not (is_asked and choice.scheme.activation_bits and node.result.is_float):
            return
        last = node
        if (norm := self.program.sole_consumer(last.result)) and isinstance(norm.op, ops.BatchNorm):
            last = norm
        if (activation := self.program.sole_consumer(last.result)) and activation.op.is_activation:
            last = activation
        if not (last in self.execution.rows and self.target.fixed_qparams(last.op)):
            self.plan.outputs.setdefault(last.result, self._widened_site(node, last.result, "output"))

    def _read(self, reader: Instruction, value: Value) -> Site | None:
        """The site whose integer values `reader` gets. None within a kernel or a chain, where nothing is rounded."""
        row = self.execution.rows[reader]
        arriving = self._site_of.get(value)
        if arriving is None and self.execution.is_integer_result(value):
            return None
        bits = self._widest_wanted(value, [reader])
        if arriving and (not row.narrow or arriving.qtype.bits <= bits):
            return arriving
        # Blocks lie along the last axis of what the kernel reads.
        is_in_blocks = self.target.activation_qtype(bits).dynamic_block
        edge = (reader, value) if is_in_blocks else self._above_reshapes(reader, value)
        _, rounded = edge
        site = self._input_site(reader, rounded, bits)
        self.plan.inputs[edge] = self._shared.setdefault((rounded, site.qtype.bits), site)
        return self.plan.inputs[edge]

    def _input_site(self, reader: Instruction, value: Value, bits: int) -> Site:
        row = self.execution.rows[reader]
        if self.target.quantizes_results:
            # Here a tensor has a byte unless a kernel asks for less, so none counts as widened.
            return Site(value, self.target.activation_qtype(bits), row.reason)
        site = self._widened_site(reader, value, row.reason)
        if row.operands is Operands.SKIPS and site.widened_from:
            return replace(site, beside=self._shared.get((value, site.widened_from.bits)))
        return site

    def _own_bits(self, reader: Instruction) -> int | None:
        """The reader's `activation_bits`. Attention's products get 8, as fewer would be stored in a byte anyway."""
        bits = self.choices[reader].scheme.activation_bits
        return BYTE_BITS if bits and isinstance(reader.op, ops.Product) else bits

    def _write(self, node: Instruction, read: Site | None) -> None:
        kind = self.execution.rows[node].result
        value = node.result
        if kind is Result.MOVED and read:
            self._site_of.update(dict.fromkeys(node.outputs, read))
        if not self.execution.rounds(node):
            return
        bits = WORD_BITS if value in self._wide else self._widest_wanted(value)
        qtype = self.target.activation_qtype(bits)
        if fixed := self.target.fixed_qparams(node.op, qtype.is_wide):
            site = Site(value, self.target.qtype_of(fixed), "with the range that the runtime prescribes", fixed=fixed)
        elif kind is Result.ROUNDED_LIKE_INPUT and read:
            site = Site(value, read.qtype, read.reason, shared_with=read.shared_with or read)
        else:
            reason = "shared by a concatenation" if isinstance(node.op, ops.Concatenate) else "result of an integer op"
            site = Site(value, qtype, reason)
        self._site_of[value] = self.plan.outputs[value] = site

    def _widest_wanted(self, value: Value, readers: list[Instruction] | None = None) -> int:
        """The most bits that a reader asks for, looking through the ops that only move values."""
        program = self.program
        if readers is None and (program.returns(value) or not program.consumers[value]):
            return self._stored_bits(program.producer.get(value))
        widths: list[int] = []
        for node in readers or program.consumers[value]:
            row = self.execution.rows.get(node)
            if row and row.result is Result.MOVED:
                used = [output for output in node.outputs if program.consumers[output] or program.returns(output)]
                widths += map(self._widest_wanted, used)
            else:
                widths.append(self._wanted(node, value))
        return max(widths)

    def _wanted(self, node: Instruction, value: Value) -> int:
        """Integers are stored in a byte, so fewer bits go only to an op that gains by them, or that a rule names."""
        choice = self.choices.get(node)
        if choice is None or not choice.scheme.activation_bits:
            return self._stored_bits(self.program.producer.get(value))
        row = self.execution.rows.get(node)
        if row and row.operands is Operands.ATTENDED:
            return BYTE_BITS
        is_named = choice.sets("activation_bits") and not node.op.is_activation
        gains = row.narrow if row else multiplies_input(node.op)
        bits = activation_bits(self.structure, node, value, choice)
        return bits if is_named or gains else max(bits, BYTE_BITS)

    def _stored_bits(self, writer: Instruction | None) -> int:
        """The width that a result is stored in for a reader that takes it in float."""
        choice = self.choices.get(writer) if writer else None
        bits = choice.scheme.activation_bits if choice else None
        return max(bits or 0, BYTE_BITS)

    def _widened_site(self, asker: Instruction, value: Value, reason: str) -> Site:
        choice = self.choices[asker]
        own = self._own_bits(asker) or BYTE_BITS
        widened = max(activation_bits(self.structure, asker, value, choice), own)
        never_negative = value in self.structure.never_negative
        qtype = self.target.activation_qtype(widened, never_negative)
        asked = self.target.activation_qtype(own, never_negative)
        return Site(value, qtype, reason, asked if asked != qtype else None)

    def _above_reshapes(self, reader: Instruction, value: Value) -> tuple[Instruction, Value]:
        """Move the edge for a quantizer up past identities and reshapes.

        In front of dropout, the range seen in training is the one at inference. In front of padding, the padding can
        merge into the convolution.
        """
        while (node := self.program.producer.get(value)) and self.program.sole_consumer(value):
            passes = node.op.keeps_every_value and not node.op.training
            if not passes or value in self.plan.outputs or not node.inputs[0].is_float:
                break
            reader, value = node, node.inputs[0]
        return reader, value
