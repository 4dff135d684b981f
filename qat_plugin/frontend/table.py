"""From Keras's classes to ops. A class that has no row becomes `Opaque`.

Classes go by name, as those of the operations in `keras.ops` are not public. A layer and an operation of the same name
share a row. Weights files list quantizers by position, so a row's role and op must not move a released model's.
"""

from collections.abc import Callable

import keras

from qat_plugin.frontend.call import Call
from qat_plugin.frontend.rows import arithmetic, kernels, moves
from qat_plugin.frontend.rows.arithmetic import named
from qat_plugin.ir import ops
from qat_plugin.ir.ops import Role

Row = Callable[[Call], ops.Op]


def _ranks(*stems: str) -> str:
    return " ".join(stem.format(f"{rank}D") for stem in stems for rank in (1, 2, 3))


def _is_layer(call: Call) -> bool:
    return isinstance(call.layer, keras.Layer)


_ROWS: dict[str, Row] = {
    "Dense": kernels.dense,
    "EinsumDense": kernels.einsum,
    _ranks("Conv{}"): kernels.convolution,
    "DepthwiseConv1D DepthwiseConv2D": kernels.depthwise,
    _ranks("Conv{}Transpose"): kernels.transposed,
    # Normalizations.
    "BatchNormalization": lambda call: ops.BatchNorm(axis=call.axes(call.layer.axis)[0]),
    "Normalization": arithmetic.normalization,
    "LayerNormalization RMSNormalization": lambda _: ops.Opaque(role=Role.NORMALIZATION, may_normalize=True),
    "GroupNormalization": lambda call: ops.Opaque(role=Role.NORMALIZATION, may_normalize=call.layer.groups == 1),
    "UnitNormalization LayerNorm RMSNorm Normalize Rsqrt Sqrt Norm": lambda _: ops.Opaque(may_normalize=True),
    # Activations.
    "Activation": lambda call: arithmetic.activation_of(call.layer.activation, len(call.shape)),
    "ReLU": arithmetic.relu,
    "Relu": lambda _: named("relu"),
    "Relu6": lambda _: named("relu6"),
    "LeakyReLU LeakyRelu": lambda call: ops.LeakyRelu(slope=float(call.layer.negative_slope)),
    "PReLU": lambda call: ops.PRelu(slopes=call.read(call.layer.alpha)),
    "ELU Elu": lambda call: named("elu" if call.layer.alpha == 1 else ""),
    "Selu": lambda _: named("selu"),
    "Gelu": lambda call: named("gelu_tanh" if call.layer.approximate else "gelu"),
    "Silu": lambda _: named("silu"),
    "HardSilu": lambda _: named("hard_silu"),
    "Sigmoid": lambda _: named("sigmoid"),
    "HardSigmoid": lambda _: named("hard_sigmoid"),
    "Tanh": lambda _: named("tanh"),
    "Softplus": lambda _: named("softplus"),
    "Softmax": lambda call: ops.Softmax(axes=call.axes(call.layer.axis), never_negative=True),
    "LogSoftmax": lambda call: ops.Softmax(axes=call.axes(call.layer.axis), function="log_softmax", role=Role.OTHER),
    # Arithmetic.
    "Add": arithmetic.merge(ops.Add),
    "Subtract": arithmetic.merge(ops.Subtract),
    "Multiply": arithmetic.merge(ops.Multiply),
    "Divide TrueDivide": arithmetic.merge(None),
    "Rescaling": arithmetic.rescaling,
    "Negative": lambda _: ops.Line(factor=-1.0),
    "Clip": lambda call: arithmetic.clip(call, call.layer.x_min, call.layer.x_max),
    "Maximum": lambda call: arithmetic.extreme(call, larger=True),
    "Minimum": lambda call: arithmetic.extreme(call, larger=False),
    "Absolute": lambda _: ops.Pointwise(function="abs"),
    "Square": lambda _: ops.Pointwise(function="square"),
    "Exp": lambda _: ops.Pointwise(function="exponential"),
    # Averages.
    f"AveragePool {_ranks('AveragePooling{}')}": moves.average_pool,
    _ranks("GlobalAveragePooling{}"): lambda call: ops.Mean(axes=call.spatial_axes, role=Role.AVERAGE_POOL),
    "Mean": lambda call: ops.Mean(axes=call.axes(call.layer.axis)),
    # Moves.
    "Concatenate": lambda call: ops.Concatenate(
        axis=call.axes(call.layer.axis)[0],
        exact=len(keras.tree.flatten((call.node.args, call.node.kwargs))) == len(call.node.inputs),
    ),
    f"Identity Dropout GaussianNoise GaussianDropout AlphaDropout {_ranks('SpatialDropout{}')}": lambda _: ops.Identity(
        role=Role.IDENTITY
    ),
    "Reshape": lambda call: ops.Reshape(kept=int(_is_layer(call)), role=Role.RESHAPE),
    "Flatten": lambda call: ops.Reshape(kept=1, role=Role.RESHAPE, exact=not call.channels_first),
    "Squeeze ExpandDims": moves.unit_axes,
    "Permute": lambda call: ops.Transpose(order=(0, *call.layer.dims), role=Role.RESHAPE),
    "Transpose": lambda call: ops.Transpose(
        order=call.axes(call.layer.axes or list(range(len(call.shape)))[::-1]), role=Role.RESHAPE
    ),
    _ranks("ZeroPadding{}"): moves.zero_padding,
    "Pad": moves.pad,
    _ranks("Cropping{}"): moves.cropping,
    "GetItem": moves.index,
    f"MaxPool {_ranks('MaxPooling{}')}": moves.max_pool,
    _ranks("GlobalMaxPooling{}"): lambda call: ops.Max(axes=call.spatial_axes, role=Role.SELECT),
    _ranks("UpSampling{}"): lambda call: moves.resize(call, repeats=True),
    "Resizing Resize": lambda call: moves.resize(call, repeats=False),
}
ROWS = {name: row for names, row in _ROWS.items() for name in names.split()}
# The names of the classes whose rows make an op with a kernel, or that `composites` splits into such.
KERNEL_CLASSES = {name for name, row in ROWS.items() if row.__module__ == kernels.__name__} | {
    "SeparableConv1D",
    "SeparableConv2D",
}
