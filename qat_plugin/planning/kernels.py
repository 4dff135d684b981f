"""The number format of each kernel, and where the scale of its batch norm goes.

`freeze` folds a norm's scale into per-channel scales. A per-tensor kernel can absorb the norm's scale only if
training multiplies the kernel by it before rounding, and only if all of the layer's calls have the same norm.
"""

from collections.abc import Container, Mapping
from dataclasses import replace

from qat_plugin.errors import QATError
from qat_plugin.ir.ops import BatchNorm, SelfContained, Weighted
from qat_plugin.ir.patterns import norm_after
from qat_plugin.ir.program import Instruction, Program
from qat_plugin.numerics.formats import NumberFormat
from qat_plugin.numerics.qtype import QType
from qat_plugin.planning.plan import KernelPlan
from qat_plugin.planning.schemes import DefaultScheme, NormScale, TrainedRule
from qat_plugin.planning.settings import Choice
from qat_plugin.planning.structure import Structure
from qat_plugin.planning.support import Target
from qat_plugin.planning.widths import weight_bits


class KernelPlanner:
    def __init__(
        self, program: Program, choices: Mapping[Instruction, Choice], target: Target, structure: Structure
    ) -> None:
        self.plans: dict[str, KernelPlan] = {}
        # For each per-tensor kernel that a norm could be folded into, the norm after each of its calls.
        self._norms: dict[str, list[Instruction | None]] = {}
        self._already_trained: set[str] = set()
        for node, choice in choices.items():
            if isinstance(node.op, Weighted):
                own = _plan(node, choice, weight_bits(structure, node, choice), target)
                first = self.plans.setdefault(node.name, own)
                # An embedding table gets adaptive rounding if its tied head does.
                self.plans[node.name] = replace(first, adaptive=first.adaptive or own.adaptive)
        for node in program.nodes:
            row = target.support(node)
            is_per_tensor = node.name in self.plans and not self.plans[node.name].format.block
            if is_per_tensor and row and BatchNorm in row.fuses:
                self._norms.setdefault(node.name, []).append(norm_after(program, node))
                if node in choices and isinstance(choices[node].rule, TrainedRule):
                    self._already_trained.add(node.name)

    def fold_norms(self) -> set[str]:
        """Plan to fold each norm into its per-tensor kernel. Returns the names of the kernels where that cannot be."""
        unfoldable = set()
        for name, norms in self._norms.items():
            if not any(norms):
                continue
            norm_names = {norm.name if norm else None for norm in norms}
            if name not in self._already_trained and len(norm_names) == 1:
                self.plans[name] = replace(self.plans[name], norm_scale=NormScale.IN_KERNEL)
            elif self.plans[name].norm_scale is NormScale.APART:
                unfoldable.add(name)
        return unfoldable

    def unfold_norms(self, fused: Container[Instruction | None]) -> None:
        """Undo `fold_norms` for the norms that the runtime will not fuse after all."""
        for name, norms in self._norms.items():
            if name not in self._already_trained and not all(norm in fused for norm in norms):
                self.plans[name] = replace(self.plans[name], norm_scale=NormScale.APART)


def _gives_up_a_bit(node: Instruction, choice: Choice, target: Target) -> bool:
    """Whether nobody chose the kernel's width, and its products of bytes are added in pairs, which can overflow."""
    op, scheme = node.op, choice.scheme
    if not (target.may_overflow and isinstance(scheme, DefaultScheme)) or choice.sets("weight_bits"):
        return False
    reads_bytes = scheme.activation_bits is not None and not QType(scheme.activation_bits).is_wide
    is_a_table = isinstance(op, SelfContained) or op.layout.attribute == "embeddings"
    return reads_bytes and not (is_a_table or op.is_one_to_one)


def _plan(node: Instruction, choice: Choice, bits: int, target: Target) -> KernelPlan:
    scheme = choice.scheme
    layout = node.op.layout
    qtype = target.kernel_qtype(bits, scheme.narrow_range)
    asked = target.kernel_qtype(scheme.weight_bits, scheme.narrow_range)
    if qtype.low < target.lowest_weight_qvalue and not qtype.is_float:
        raise QATError(
            f"The target {target.name} has no integer weight value {qtype.low}, but {node.name!r} has "
            "narrow_range=False. Leave narrow_range at True."
        )
    if _gives_up_a_bit(node, choice, target):
        qtype = asked = qtype.with_reduced(True)
    per_channel = NumberFormat.per_channel(qtype, len(layout.shape), layout.channel_axes, scheme.block_size)
    # A tied head's inputs have outliers that smoothing cannot move, so it needs adaptive rounding even at 8 bits.
    needs_care = qtype.has_few_bits or (layout.attribute == "embeddings" and not qtype.is_float)
    norm_scale = NormScale.APART
    if isinstance(choice.rule, TrainedRule) and not scheme.per_channel:
        norm_scale = choice.rule.norm_scale
    return KernelPlan(
        layout,
        per_channel if scheme.per_channel else NumberFormat(qtype),
        widened_from=asked if asked != qtype else None,
        adaptive=scheme.adaptive_rounding and needs_care and not isinstance(node.op, SelfContained),
        norm_scale=norm_scale,
    )
