"""What each kind of layer or operation means to quantization. Placement follows from this table alone."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
from keras import layers

from qat_plugin.errors import QATError


class Role(enum.Enum):
    WEIGHTED = "weighted"
    BATCH_NORM = "batch_norm"
    # Has weights that every runtime keeps in float.
    NORMALIZATION = "normalization"
    ACTIVATION = "activation"
    ADD = "add"
    MULTIPLY = "multiply"
    AVERAGE_POOL = "average_pool"
    CONCATENATE = "concatenate"
    # Does nothing at inference.
    IDENTITY = "identity"
    # Keeps every value, and may add zeros.
    RESHAPE = "reshape"
    # Picks or repeats values, so what was on a grid stays on it.
    SELECT = "select"
    OTHER = "other"


KEEPS_GRID = (Role.IDENTITY, Role.RESHAPE, Role.SELECT)


@dataclass(frozen=True)
class Kernel:
    """The attribute of a layer that holds its kernel, and the kernel's output-channel axes."""

    name: str
    channel_axes: tuple[int, ...]


def _ranks(*stems: str) -> str:
    return " ".join(f"{stem}{rank}D" for stem in stems for rank in (1, 2, 3))


# Keras's own layers and `keras.ops` operations, by class name: the operations' classes are not public.
_STOCK = {
    name: role
    for role, names in {
        Role.WEIGHTED: f"Dense EinsumDense DepthwiseConv1D DepthwiseConv2D {_ranks('Conv')} "
        "Conv1DTranspose Conv2DTranspose Conv3DTranspose",
        Role.BATCH_NORM: "BatchNormalization",
        Role.NORMALIZATION: "LayerNormalization GroupNormalization RMSNormalization Normalization",
        Role.ACTIVATION: "Activation ReLU LeakyReLU PReLU ELU Softmax Relu Relu6 LeakyRelu Elu Selu Gelu Silu "
        "HardSilu Sigmoid HardSigmoid Tanh Softplus",
        Role.ADD: "Add",
        Role.MULTIPLY: "Multiply",
        Role.AVERAGE_POOL: f"AveragePool {_ranks('AveragePooling', 'GlobalAveragePooling')}",
        Role.CONCATENATE: "Concatenate",
        Role.IDENTITY: f"Identity Dropout GaussianNoise GaussianDropout AlphaDropout {_ranks('SpatialDropout')}",
        Role.RESHAPE: f"Reshape Flatten Permute Transpose Squeeze ExpandDims {_ranks('ZeroPadding')}",
        Role.SELECT: f"MaxPool {_ranks('MaxPooling', 'GlobalMaxPooling', 'Cropping', 'UpSampling')}",
    }.items()
    for name in names.split()
}
_NEVER_NEGATIVE = {"relu", "relu6", "sigmoid", "hard_sigmoid", "hardsigmoid", "softmax", "softplus"}
# A subclass that overrides one of these computes something else than its parent.
_BEHAVIOUR = {"call", "convolution_op", "kernel"}

_registered: dict[type, tuple[Role, Kernel | None]] = {}


def register_layer(
    cls: type, role: str = "weighted", *, kernel: str = "kernel", channel_axis: int | Sequence[int] = -1
) -> None:
    """Tell `quantize` what a layer class of your own does.

    A `"weighted"` layer feeds its first input and the variable in its attribute `kernel` to one convolution
    or matrix product; `channel_axis` is that variable's output-channel axis, or axes.
    """
    roles = [known.value for known in Role if known is not Role.BATCH_NORM]
    if not (isinstance(cls, type) and issubclass(cls, keras.Layer)):
        raise QATError(f"register_layer takes a subclass of keras.Layer, but got {cls!r}.")
    if role not in roles:
        raise QATError(f"Unknown role {role!r}. Choose from {', '.join(roles)}.")
    axes = (channel_axis,) if isinstance(channel_axis, int) else tuple(channel_axis)
    _registered[cls] = Role(role), Kernel(kernel, axes) if role == "weighted" else None


def known_class(op: Any) -> type | None:
    """The registered or stock class whose behaviour `op` has."""
    for cls in type(op).__mro__:
        if cls in _registered or (cls.__module__.startswith("keras.") and cls.__name__ in _STOCK):
            return cls
        # Our own subclasses keep the arithmetic of their parents.
        if _BEHAVIOUR & vars(cls).keys() and not cls.__module__.startswith("qat_plugin."):
            break
    return None


def is_stock(op: Any) -> bool:
    cls = known_class(op)
    return cls is not None and cls not in _registered


def role_of(op: Any) -> Role:
    cls = known_class(op)
    if cls is None or getattr(op, "interpolation", "nearest") != "nearest":
        return Role.OTHER
    return _registered[cls][0] if cls in _registered else _STOCK[cls.__name__]


def kernel_of(layer: keras.Layer) -> Kernel:
    """The kernel of a layer whose role is WEIGHTED."""
    cls = known_class(layer)
    if cls in _registered:
        return _checked(layer, _registered[cls][1])
    if isinstance(layer, layers.EinsumDense):
        given, kernel, result = layer.equation.replace("->", ",").split(",")
        return Kernel("kernel", tuple(i for i, axis in enumerate(kernel) if axis in result and axis not in given))
    if isinstance(layer, layers.DepthwiseConv1D | layers.DepthwiseConv2D):
        return Kernel("kernel", (-2, -1))
    if isinstance(layer, layers.Conv1DTranspose | layers.Conv2DTranspose | layers.Conv3DTranspose):
        return Kernel("kernel", (-2,))
    return Kernel("kernel", (-1,))


def _checked(layer: keras.Layer, kernel: Any) -> Kernel:
    variable = getattr(layer, kernel.name, None)
    if not isinstance(variable, keras.Variable):
        raise QATError(
            f"Layer {layer.name!r} has no variable in its attribute {kernel.name!r}. "
            "Name the right one in register_layer(..., kernel=...)."
        )
    if any(not -variable.ndim <= axis < variable.ndim for axis in kernel.channel_axes):
        raise QATError(
            f"The kernel of {layer.name!r} has {variable.ndim} axes, so channel_axis={kernel.channel_axes} in "
            "register_layer is out of range."
        )
    return Kernel(kernel.name, tuple(sorted(axis % variable.ndim for axis in kernel.channel_axes)))


def activation_name(op: Any, *, any_package: bool = False) -> str:
    """Of Keras's own functions only, whose arithmetic is known, unless `any_package` will do."""
    function = getattr(op, "activation", type(op))
    stock = str(getattr(function, "__module__", "")).startswith("keras.")
    # The name of tf.nn.softmax is softmax_v2.
    return getattr(function, "__name__", "").lower().removesuffix("_v2") if stock or any_package else ""


def is_softmax(op: Any) -> bool:
    return role_of(op) is not Role.WEIGHTED and activation_name(op) in ("softmax", "log_softmax", "logsoftmax")


def never_negative(op: Any) -> bool:
    """Whether the op's result is at least zero for any input."""
    if not is_stock(op):
        return False
    if isinstance(op, layers.ReLU):
        return op.negative_slope == 0 and op.threshold >= 0
    return activation_name(op) in _NEVER_NEGATIVE
