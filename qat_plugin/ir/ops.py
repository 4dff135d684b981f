"""The ops. Each says what one call computes, in attributes that mean the same to every stage.

Tensors have Keras's layout: the batch first, and the channels last unless an op says `channels_first`. An op does not
repeat what the shapes of its tensors tell, such as the size of a reshape or whether a reduction keeps its axes.

Calls that compute the same become ops with the same properties, whether they are layers or operations. The planner
asks only for those and for the op's class, so it treats the calls alike.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from qat_plugin.numerics.formats import NumberFormat, Weights
from qat_plugin.numerics.qtype import QParams, QType

# What is added, or cut off, before and after each axis.
Margins = tuple[tuple[int, int], ...]
CHANGES_STATE = "changes a seed, a state or a metric"
READS_A_TABLE = "reads a vocabulary table"
# Adding this much to scores makes a weight of their softmax vanish, and costs the scores most of their levels.
LARGE_OFFSET = 30.0


@dataclass(frozen=True, eq=False, kw_only=True)
class Op:
    # The name of the class that it was imported from, for messages.
    origin: str = ""
    # Whether the attributes tell all that it computes. If not, only a converter can write it, from `call`.
    exact: bool = True
    # A TensorFlow function from the input tensors to a list of results. Set only when importing for export.
    call: Callable[..., list[Any]] | None = None
    # Whether the model's author fixed this call to training mode.
    training: bool = False
    never_negative: bool = False
    # A phrase for what it does at inference that a frozen graph cannot hold, such as `CHANGES_STATE`.
    state: str = ""
    # Whether it may divide each token by its own magnitude, or is the square root in a norm made of several ops.
    may_normalize: bool = False
    # Whether its last input is a mask, which is true where a value of the first input counts.
    masked: bool = False
    # Whether its result varies too much in size for 8 bits.
    needs_wide_result: bool = False
    # The indices of the inputs that are read only for their shapes, as by a position encoding or a causal mask.
    read_for_sizes: frozenset[int] = frozenset()
    # Whether it is an activation function, as opposed to other arithmetic such as a logarithm or a rescaling.
    is_activation: bool = False
    # Whether its weights are those of a normalization, which every runtime keeps in float. Not for `BatchNorm`.
    is_normalization: bool = False

    @property
    def is_unknown(self) -> bool:
        """Whether nothing is known of what it does."""
        return False

    @property
    def is_addition(self) -> bool:
        """Whether it adds tensors, or a constant to a tensor."""
        return False

    @property
    def is_multiplication(self) -> bool:
        """Whether it multiplies tensors value by value, or a tensor by a constant."""
        return False

    @property
    def is_average_pool(self) -> bool:
        """Whether it averages over the spatial axes, or over windows of them."""
        return False

    @property
    def is_identity(self) -> bool:
        """Whether it does nothing at inference, and in training at most adds noise, as dropout does."""
        return False

    @property
    def keeps_every_value(self) -> bool:
        """Whether its result has all values of its input, and besides them at most zeros."""
        return False

    @property
    def stays_within_range(self) -> bool:
        """Whether its result lies within any range that holds its inputs and zero."""
        return False

    @property
    def commutes_with_rounding(self) -> bool:
        """Whether a quantizer after it can be applied before it instead, at most with narrower bounds."""
        return False


class Masking(enum.Enum):
    """What an unknown call has to do with the mask of a softmax."""

    NONE = enum.auto()
    # It makes one, or applies one to scores.
    BEFORE_A_SOFTMAX = enum.auto()
    WITH_THE_SOFTMAX = enum.auto()


@dataclass(frozen=True, eq=False, kw_only=True)
class Opaque(Op):
    """A call that no other op describes."""

    exact: bool = False
    # Whether there are layers inside it that could be quantized.
    holds_kernels: bool = False
    # A function, because it runs the call.
    masking: Callable[[], Masking] = lambda: Masking.NONE

    @property
    def is_unknown(self) -> bool:
        return not (self.is_activation or self.is_normalization)


@dataclass(frozen=True, eq=False, kw_only=True)
class InFloat(Op):
    """An op that the writer leaves in float, for a converter to write."""

    op: Op
    exact: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class Mask(Op):
    """Makes one of Keras's masks."""

    exact: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class Quantize(Op):
    """Clips to `bounds`, and rounds. Its result stands for quantized values."""

    qtype: QType
    # None until the range is known.
    qparams: QParams | None = None
    bounds: tuple[float, float] = (-np.inf, np.inf)
    # What the input is multiplied by after the clip.
    factor: float = 1.0
    # False for a quantizer that lowering added, which has no counterpart in the Keras model.
    in_model: bool = True


@dataclass(frozen=True)
class KernelLayout:
    """The attribute of a layer that holds its kernel, and the kernel's shape and output-channel axes."""

    attribute: str
    shape: tuple[int, ...]
    channel_axes: tuple[int, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class Weighted(Op):
    """Feeds its first input and a kernel to one product. Its `call` takes another kernel as `kernel=`."""

    layout: KernelLayout
    # None for float.
    format: NumberFormat | None = None
    # These are read only for export. Lowering puts the kernel's output channels on its last axis.
    kernel: Weights | None = None
    bias: Weights | None = None
    activation: Op | None = None
    # Whether `freeze` can give the layer another bias, with one value per output channel.
    has_channel_bias: bool = False
    channels_first: bool = False

    @property
    def adds_bias(self) -> bool:
        """Whether it is exported as a runtime op that can add the bias itself."""
        return self.exact

    @property
    def is_one_to_one(self) -> bool:
        """Whether each of several channels makes one output channel. Runtimes have kernels of their own for that."""
        return False


@dataclass(frozen=True, eq=False, kw_only=True)
class Conv(Weighted):
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    # "same", or the zeros around the spatial axes.
    padding: str | Margins
    groups: int = 1
    depthwise: bool = False

    @property
    def is_one_to_one(self) -> bool:
        return self.groups > 1 and self.layout.shape[-2] * self.layout.shape[-1] == self.groups


@dataclass(frozen=True, eq=False, kw_only=True)
class ConvTranspose(Weighted):
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    # "same" or "valid".
    padding: str
    # What is cut from the full result. Where it is negative, the result reaches past the last tap.
    crops: Margins


@dataclass(frozen=True, eq=False, kw_only=True)
class MatMul(Weighted):
    """Over the last axis. A kernel of three axes is a stack of matrices, one for each index of the first axis."""

    # Whether it is only the product of an einsum, whose bias is added by a separate op.
    bare: bool = False

    @property
    def adds_bias(self) -> bool:
        return self.exact and not self.bare


@dataclass(frozen=True, eq=False, kw_only=True)
class Einsum(Weighted):
    """Its bias broadcasts against the result."""

    # One letter for each axis of the input, the kernel and the result.
    axes: tuple[str, str, str]
    # The letters of the axes that its bias varies along.
    bias_axes: str = ""

    @property
    def has_bias_by_column(self) -> bool:
        """Whether it has no bias, or one that varies only along axes that come from the kernel."""
        return not set(self.bias_axes) & set(self.axes[0])

    @property
    def stacked_axes(self) -> list[str]:
        """The axes that the input, the kernel and the result all have."""
        given, own, result = self.axes
        return [axis for axis in own if axis in given and axis in result]

    def sizes(self, shape: tuple[int | None, ...]) -> dict[str, int | None]:
        """The size of each axis by its letter, for an input of this shape."""
        return dict(zip(self.axes[0], shape, strict=True)) | dict(zip(self.axes[1], self.layout.shape, strict=True))

    def result_shape(self, shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        """Needed because Keras reports no sequence length for attention's projections, even where it is known."""
        return tuple(map(self.sizes(shape).__getitem__, self.axes[2]))


@dataclass(frozen=True, eq=False, kw_only=True)
class SelfContained(Weighted):
    """An op that does not multiply its input by its kernel, so it works in integers without a quantized input."""

    @property
    def adds_bias(self) -> bool:
        return False


@dataclass(frozen=True, eq=False, kw_only=True)
class Lookup(SelfContained):
    """The kernel's rows at the positions that the input gives, which may be whole numbers in float."""


class Cell(enum.Enum):
    SIMPLE = enum.auto()
    LSTM = enum.auto()
    GRU = enum.auto()
    # Its reset gate acts on the state before the product.
    GRU_RESET_BEFORE = enum.auto()


@dataclass(frozen=True, eq=False, kw_only=True)
class Recurrent(SelfContained):
    """The loop of a recurrent layer, on the sequence times the input kernel. `ir/cells.py` has its time step.

    Initial states, if any, follow the sequence among its inputs, and final states among its results.
    """

    cell: Cell
    # The names of the activation and of the gates' function.
    functions: tuple[str, str]
    backwards: bool = False
    # Whether a backward loop gives its sequence in the input's order.
    keeps_order: bool = False
    # Whether a masked step gives zeros. Otherwise it repeats the step before.
    zeros_where_masked: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class BatchNorm(Op):
    """`freeze` folds it into a kernel, or makes it an `Affine`."""

    axis: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Affine(Op):
    """`(x - centre) * factor + offset`, with constants that vary along some axes. None is a weight not read."""

    factor: Any = 1.0
    offset: Any = 0.0
    centre: Any = 0.0
    # Whether its constants come from weights that were not made to train, as a stored mask is.
    is_buffer: bool = False

    @property
    def is_addition(self) -> bool:
        return not self.is_normalization and bool(np.all(self.factor == 1))

    @property
    def is_multiplication(self) -> bool:
        return not self.is_normalization and bool(np.all(self.offset == 0) and np.all(self.centre == 0))


@dataclass(frozen=True, eq=False, kw_only=True)
class Norm(Op):
    """Divides by the root mean square along the last axis, after taking off the mean if it `centres`."""

    is_normalization: bool = True
    may_normalize: bool = True
    centres: bool
    epsilon: float
    # These are read only for export.
    factor: Any = None
    offset: Any = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Pointwise(Op):
    """The same function of every value. `function` is its name, if it is one of Keras's with its defaults."""

    function: str = ""


@dataclass(frozen=True, eq=False, kw_only=True)
class Clip(Pointwise):
    bounds: tuple[float, float]
    commutes_with_rounding = True


@dataclass(frozen=True, eq=False, kw_only=True)
class Line(Pointwise):
    """`x * factor + offset`."""

    factor: float = 1.0
    offset: float = 0.0

    @property
    def is_addition(self) -> bool:
        return self.factor == 1

    @property
    def is_multiplication(self) -> bool:
        return self.offset == 0


@dataclass(frozen=True, eq=False, kw_only=True)
class LeakyRelu(Pointwise):
    is_activation: bool = True
    slope: float


@dataclass(frozen=True, eq=False, kw_only=True)
class PRelu(Op):
    is_activation: bool = True
    # They broadcast against the input.
    slopes: Any


@dataclass(frozen=True, eq=False, kw_only=True)
class Softmax(Op):
    is_activation: bool = True
    axes: tuple[int, ...]
    # Or "log_softmax".
    function: str = "softmax"
    # What the input is multiplied by first.
    factor: float = 1.0
    # Whether a row that is all masked gives zeros. Otherwise its values are equal.
    zeros_where_masked: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class Merge(Op):
    """Elementwise arithmetic on two or more tensors."""

    # Where an operand of fewer axes gets the missing ones: Keras's layers add them after the batch axis.
    missing_axes_at: int = 0


@dataclass(frozen=True, eq=False, kw_only=True)
class Add(Merge):
    is_addition = True


@dataclass(frozen=True, eq=False, kw_only=True)
class Subtract(Merge):
    pass


@dataclass(frozen=True, eq=False, kw_only=True)
class Multiply(Merge):
    is_multiplication = True


@dataclass(frozen=True, eq=False, kw_only=True)
class Maximum(Merge):
    pass


@dataclass(frozen=True, eq=False, kw_only=True)
class Minimum(Merge):
    pass


@dataclass(frozen=True, eq=False, kw_only=True)
class Average(Merge):
    pass


@dataclass(frozen=True, eq=False, kw_only=True)
class Product(Op):
    """An einsum of two tensors. The batch axis comes first in all three, and no other axis is broadcast."""

    axes: tuple[str, str, str]


@dataclass(frozen=True, eq=False, kw_only=True)
class Position(Op):
    """An argmax or argmin, which can work on the quantized integers directly."""

    exact: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class PadWith(Op):
    widths: Margins
    constant: float


@dataclass(frozen=True, eq=False, kw_only=True)
class Concatenate(Op):
    axis: int
    stays_within_range = True
    commutes_with_rounding = True


@dataclass(frozen=True, eq=False, kw_only=True)
class Stack(Concatenate):
    """Along a new axis."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Reduction(Op):
    axes: tuple[int, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class Pool(Op):
    window: tuple[int, ...]
    strides: tuple[int, ...]
    # "same" or "valid".
    padding: str
    channels_first: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class Resize(Op):
    """Resizes the spatial axes, with half-pixel centres."""

    # The scale factor of each axis, if the layer upsamples by whole factors and not to a fixed size.
    factors: tuple[int, ...] | None = None
    channels_first: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class Mean(Reduction):
    is_average_pool: bool = False
    stays_within_range = True


@dataclass(frozen=True, eq=False, kw_only=True)
class Sum(Reduction):
    pass


@dataclass(frozen=True, eq=False, kw_only=True)
class AveragePool(Pool):
    is_average_pool = True
    stays_within_range = True


@dataclass(frozen=True, eq=False, kw_only=True)
class ResizeBilinear(Resize):
    pass


@dataclass(frozen=True, eq=False, kw_only=True)
class Move(Op):
    """Rearranges, picks or repeats the values of its first input, so a quantized input stays quantized."""

    commutes_with_rounding = True

    @property
    def stays_within_range(self) -> bool:
        return True


@dataclass(frozen=True, eq=False, kw_only=True)
class DeclaredMove(Move):
    """A layer of the user's own that `register_layer` says only moves values. Its code may not work on integers."""

    exact: bool = False
    is_identity: bool = False
    keeps_every_value: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class Rearrange(Move):
    """A move that only its `call` describes. It does no arithmetic, so a converter's ops for it take integers too."""

    exact: bool = False
    keeps_every_value: bool = False
    # Whether it is a reshape to sizes that it computes as it runs.
    is_reshape: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class Identity(Move):
    """Does nothing at inference, so `freeze` removes it."""

    # Whether it changes the values' range in training, as an augmentation of images or stochastic depth does.
    augments: bool = False

    @property
    def is_identity(self) -> bool:
        return not self.augments

    @property
    def keeps_every_value(self) -> bool:
        return not self.augments

    @property
    def stays_within_range(self) -> bool:
        return not self.augments


@dataclass(frozen=True, eq=False, kw_only=True)
class Reshape(Move):
    # How many leading axes take their sizes from the last input. A second input is read only for those sizes.
    kept: int = 0
    keeps_every_value = True


@dataclass(frozen=True, eq=False, kw_only=True)
class Transpose(Move):
    order: tuple[int, ...]
    keeps_every_value = True


@dataclass(frozen=True, eq=False, kw_only=True)
class Pad(Move):
    """With zeros."""

    widths: Margins
    keeps_every_value = True


@dataclass(frozen=True, eq=False, kw_only=True)
class Slice(Move):
    # For each axis of the input. An index drops its axis.
    key: tuple[int | slice, ...]
    # The result's axes of size one that the input does not have.
    new_axes: tuple[int, ...] = ()

    @property
    def keeps_every_value(self) -> bool:
        return all(part == slice(None) for part in self.key)


@dataclass(frozen=True, eq=False, kw_only=True)
class Roll(Move):
    # Pairs of an axis, which is not the batch's, and how far its values move towards the end.
    shifts: tuple[tuple[int, int], ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class DepthToSpace(Move):
    """Moves blocks of channels into the spatial axes, which grow by `factors`."""

    factors: tuple[int, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class Max(Move, Reduction):
    pass


@dataclass(frozen=True, eq=False, kw_only=True)
class MaxPool(Move, Pool):
    pass


@dataclass(frozen=True, eq=False, kw_only=True)
class ResizeNearest(Move, Resize):
    pass
