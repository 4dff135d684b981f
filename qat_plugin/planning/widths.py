"""Where a narrow scheme keeps more bits.

The first and last layers and the inputs of residual adds lose the most to rounding and cost the least. A scheme may
give them a minimum width. A rule that sets a width overrides that.
"""

from qat_plugin.ir.ops import Add
from qat_plugin.ir.program import Instruction, Value
from qat_plugin.planning.settings import Choice
from qat_plugin.planning.structure import Structure


def weight_bits(structure: Structure, node: Instruction, choice: Choice) -> int:
    is_at_an_end = (
        structure.is_first_or_last(node) or structure.is_first_product(node) or structure.is_last_product(node)
    )
    is_widened = is_at_an_end and not choice.sets("weight_bits")
    least = choice.scheme.first_last_bits if is_widened else None
    return max(choice.scheme.weight_bits, least or 0)


def activation_bits(structure: Structure, asker: Instruction, value: Value, choice: Choice) -> int:
    """The width of the quantizer that `asker` wants on `value`. It stays narrow if an inner layer needs it too."""
    scheme = choice.scheme
    widths = [scheme.activation_bits]
    if not choice.sets("activation_bits"):
        if structure.products_before[value] == 0 or structure.products_after[value] <= 1:
            widths.append(scheme.first_last_bits)
        if isinstance(asker.op, Add):
            widths.append(scheme.residual_bits)
    return max(bits or 0 for bits in widths)
