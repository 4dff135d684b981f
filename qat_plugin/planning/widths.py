"""Where a narrow scheme keeps more bits.

The first and last layers and the inputs of residual adds lose the most to rounding and cost the least. A scheme may
give them a minimum width. A rule that sets a width overrides that.
"""

from qat_plugin.ir.ops import Role
from qat_plugin.ir.program import Instruction, Value
from qat_plugin.planning.settings import Choice
from qat_plugin.planning.structure import Structure


def weight_bits(structure: Structure, node: Instruction, choice: Choice) -> int:
    is_widened = structure.for_the_ends(node).is_first_or_last(node) and not choice.sets("weight_bits")
    least = choice.scheme.first_last_bits if is_widened else None
    return max(choice.scheme.weight_bits, least or 0)


def activation_bits(structure: Structure, asker: Instruction, value: Value, choice: Choice) -> int:
    """The width of the quantizer that `asker` wants on `value`. It stays narrow if an inner layer needs it too."""
    scheme, structure = choice.scheme, structure.for_the_ends(asker)
    is_outer = structure.kernels_before[value] == 0 or structure.kernels_after.get(value, 0) <= 1
    least = [is_outer and scheme.first_last_bits, asker.op.role is Role.ADD and scheme.residual_bits]
    return max(bits or 0 for bits in [scheme.activation_bits, *([] if choice.sets("activation_bits") else least)])
