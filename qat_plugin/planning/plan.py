"""What the planner decides.

A plan has a number format for each kernel, and a `Site` for each activation quantizer. A site stands either on a value,
for all of its readers, or on the edges to some of them. The plan holds no layers and no ranges.
"""

from dataclasses import dataclass, field

from qat_plugin.ir.ops import KernelLayout
from qat_plugin.ir.program import Instruction, Value
from qat_plugin.numerics.formats import NumberFormat
from qat_plugin.numerics.qtype import QParams, QType
from qat_plugin.planning.schemes import NormScale
from qat_plugin.planning.support import Target


@dataclass(frozen=True)
class KernelPlan:
    layout: KernelLayout
    format: NumberFormat
    # The scheme's own type, where a first or last layer got a wider one.
    widened_from: QType | None = None
    adaptive: bool = False
    norm_scale: NormScale = NormScale.APART


@dataclass(frozen=True, eq=False)
class Site:
    value: Value
    qtype: QType
    reason: str
    widened_from: QType | None = None
    # For a widened residual skip: the narrower quantizer on the same value, which it would otherwise share.
    beside: "Site | None" = None
    # The scale and zero point, if the runtime prescribes them.
    fixed: QParams | None = None
    # A shared quantization spec: the site whose quantizer, with its scale and zero point, rounds this value too.
    shared_with: "Site | None" = None


@dataclass
class Plan:
    target: Target
    # By layer name, as all calls of a layer share its kernel.
    kernels: dict[str, KernelPlan] = field(default_factory=dict)
    # Quantizers that only some readers of a value use.
    inputs: dict[tuple[Instruction, Value], Site] = field(default_factory=dict)
    # Quantizers that replace a value for all of its readers.
    outputs: dict[Value, Site] = field(default_factory=dict)
