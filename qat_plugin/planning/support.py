"""The types that describe a target.

A target is a table from the classes of ops to `Support`. A row says when the runtime does such an op in integers, which
of its operands must then be quantized, what becomes of its result, which following ops are fused into it, and which
uses its files cannot hold. An op without a row computes in float, which a target may forbid.
"""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from qat_plugin.ir.ops import Op
from qat_plugin.ir.program import Instruction
from qat_plugin.numerics.qtype import BYTE_BITS, FP4, FP8, INT16, NVFP4, QParams, QType


class Operands(enum.Enum):
    """Which of its inputs the op needs quantized."""

    ALL = enum.auto()
    FIRST = enum.auto()
    # Those of a residual add, less the one whose kernel can do the add too.
    SKIPS = enum.auto()
    # A feature map and the gate that is broadcast over it.
    GATED = enum.auto()
    # Those of attention's two products, where the runtime makes one kernel of them.
    ATTENDED = enum.auto()
    # It asks for none, and takes what it gets.
    NONE = enum.auto()


class Result(enum.Enum):
    FLOAT = enum.auto()
    # Rounded with a scale and zero point of its own.
    ROUNDED = enum.auto()
    # Rounded, but it may stay in float where no kernel follows, or where it goes into a float stream.
    ROUNDED_IF_NEEDED = enum.auto()
    # Rounded with the scale and zero point of its input.
    ROUNDED_LIKE_INPUT = enum.auto()
    # The input's integer values, in other places.
    MOVED = enum.auto()


def no_int8_op(node: Instruction) -> str:
    return f"there is no int8 op for this {node.op.origin}"


@dataclass(frozen=True, kw_only=True)
class Support:
    operands: Operands = Operands.ALL
    result: Result = Result.ROUNDED
    # Whether the row is for this instruction.
    applies: Callable[[Instruction], bool] = lambda _: True
    # In integers only where integers arrive and a kernel follows, as nothing is gained elsewhere.
    between_kernels: bool = False
    # Whether it benefits from inputs of under 8 bits. If not, it reads them as stored, unless a rule sets its width.
    narrow: bool = False
    fuses: tuple[type[Op], ...] = ()
    # Whether a converter writes it. It may then have several results, and tensors that are not float.
    by_converter: bool = False
    # The `reason` of the quantizer on its input. It is saved with the model.
    reason: str = "input of an integer op"
    # Why a file cannot hold this instruction, or an empty string.
    limit: Callable[[Instruction], str] = lambda _: ""


@dataclass(frozen=True, eq=False, kw_only=True)
class Target:
    name: str
    rows: Mapping[type[Op], Support]
    # Activations of up to 8 bits have a zero point.
    asymmetric: bool = False
    # Its files are meant to have no float op between two kernels. The ends are float only where rounding does harm.
    integer_only: bool = False
    widest_activation_bits: int = BYTE_BITS
    lowest_weight_qvalue: int = QType(BYTE_BITS).low
    # On x86 CPUs without VNNI, its fastest kernels overflow on weights of 8 bits.
    may_overflow: bool = False
    # No kernel gets smaller integer blocks, unless `block_size` itself asks for them.
    least_block_size: int = 32
    # The scales and zero points that the runtime prescribes for the results of activation functions, by name.
    qparams_of_functions: Mapping[str, QParams] = field(default_factory=dict)
    # Given a head's size and the number of keys, whether the runtime fuses attention on quantized inputs.
    fuses_attention: Callable[[int | None, int | None], bool] | None = None
    # This target's variant for FP8 and FP4, and whether this one is such a variant.
    with_floats: "Target | None" = None
    has_floats: bool = False

    @property
    def quantizes_results(self) -> bool:
        """Whether its ops hand integers to each other. Its kernels then add an int32 bias."""
        return any(row.result is Result.ROUNDED for row in self.rows.values())

    def support(self, node: Instruction) -> Support | None:
        """The row of the op's class, or of the nearest class above it."""
        row = next((self.rows[cls] for cls in type(node.op).__mro__ if cls in self.rows), None)
        has_its_types = row and (node.is_float or row.by_converter or row.operands is not Operands.ALL)
        return row if row and has_its_types and row.applies(node) else None

    def fixed_qparams(self, op: Op, is_wide: bool = False) -> QParams | None:
        """The scale and zero point that the runtime prescribes for the op's result, if any. Such results lie in ±1."""
        qparams = self.qparams_of_functions.get(getattr(op, "function", "")) if op.is_activation else None
        return QParams(1 / -INT16.low, 0, True) if qparams and is_wide else qparams

    def qtype_of(self, fixed: QParams) -> QType:
        return INT16 if fixed.is_wide else self.activation_qtype()

    def kernel_qtype(self, bits: int, narrow: bool) -> QType:
        if self.has_floats:
            return FP8 if bits == FP8.bits else FP4
        return QType(bits, narrow=narrow)

    def activation_qtype(self, bits: int = BYTE_BITS, never_negative: bool = False) -> QType:
        if self.has_floats:
            return FP8 if bits == FP8.bits else NVFP4
        if QType(bits).is_wide:
            return QType(bits)
        if self.asymmetric:
            return QType(bits, unsigned=True, asymmetric=True)
        # TensorRT has signed 8-bit integers only, and no narrow mode. Fewer bits are stored in those after a clip,
        # so they can be unsigned where no value is negative.
        return QType(bits, unsigned=never_negative and QType(bits).is_coarse)
