"""What it takes for an op to run in integers.

It needs a row in the target's table, quantized operands, and a result that is rounded, at once or after calls that
become part of the same integer op. The planner places quantizers so that this holds (`execution`). Whether it holds in
a given quantized model, which a rule, an older release or the guard may have shaped, is checked by `flow`.
"""

from qat_plugin.ir import ops
from qat_plugin.ir.patterns import norm_after
from qat_plugin.ir.program import Instruction, Program, Value
from qat_plugin.planning.support import Operands, Support


def integer_operands(node: Instruction, row: Support) -> list[Value]:
    """The inputs that it must get as integers. For some rows, the planner narrows these by the network's structure."""
    count = {Operands.FIRST: 1, Operands.NONE: 0}.get(row.operands)
    return [value for value in node.sources[:count] if value.is_float]


def are_one_table(source: Instruction, reader: Instruction) -> bool:
    """A chain of pointwise ops acts as one lookup table, so only its end is rounded."""
    return isinstance(source.op, ops.Pointwise | ops.Identity) and isinstance(reader.op, ops.Pointwise)


def may_round_after(program: Program, source: Instruction, reader: Instruction) -> bool:
    """Whether `source` is still an integer op if only the result of `reader` is rounded."""
    is_folded = norm_after(program, source) is reader
    return is_folded or reader.op.commutes_with_rounding or are_one_table(source, reader)
