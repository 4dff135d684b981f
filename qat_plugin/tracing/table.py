"""From Keras's classes to ops. A class that has no row becomes `Opaque`.

Classes go by name, as those of the operations in `keras.ops` are not public. A layer and an operation of the same name
share a row.
"""

from collections.abc import Callable

import keras
import numpy as np

from qat_plugin.ir import ops
from qat_plugin.tracing.call import Call
from qat_plugin.tracing.rows import arithmetic, kernels, moves, norms, products
from qat_plugin.tracing.rows.arithmetic import named

Row = Callable[[Call], ops.Op]


def _ranks(*stems: str) -> str:
    return " ".join(stem.format(f"{rank}D") for stem in stems for rank in (1, 2, 3))


def _is_layer(call: Call) -> bool:
    return isinstance(call.layer, keras.Layer)


_FUNCTIONS = "Expm1 Log Log1p Log2 Log10 Exp2 Sin Cos Sinh Cosh Arctan Erf Floor Ceil Round Trunc Sign Reciprocal"
_ACTIVATIONS = "Softsign LogSigmoid HardTanh Celu HardShrink SoftShrink TanhShrink Squareplus SparsePlus Threshold"
_REARRANGEMENTS = """Split Unstack Tile Repeat RepeatVector Flip Take DepthToSpace SpaceToDepth Max Min Amax Amin
Slice StopGradient Copy Rot90 TakeAlongAxis TopK CropImages"""
# All of Keras's but RandomCrop, which crops at inference too.
_AUGMENTATIONS = """AugMix CutMix MixUp RandAugment RandomBrightness RandomColorDegeneration RandomColorJitter
RandomContrast RandomElasticTransform RandomErasing RandomFlip RandomGaussianBlur RandomGrayscale RandomHue RandomInvert
RandomPerspective RandomPosterization RandomRotation RandomSaturation RandomSharpness RandomShear RandomTranslation
RandomZoom Mosaic Solarization ActivityRegularization"""

_ROWS: dict[str, Row] = {
    "Dense": kernels.dense,
    "EinsumDense": kernels.einsum,
    _ranks("Conv{}"): kernels.convolution,
    "DepthwiseConv1D DepthwiseConv2D": kernels.depthwise,
    _ranks("Conv{}Transpose"): kernels.transposed,
    "Embedding": kernels.embedding,
    "ReversibleEmbedding": kernels.reversible_embedding,
    # Normalizations.
    "BatchNormalization": lambda call: ops.BatchNorm(axis=call.axes(call.layer.axis)[0]),
    "Normalization": arithmetic.normalization,
    "LayerNormalization RMSNormalization": norms.norm,
    "GroupNormalization": lambda call: ops.Opaque(is_normalization=True, may_normalize=call.layer.groups == 1),
    "UnitNormalization LayerNorm RMSNorm Normalize Norm": lambda _: ops.Opaque(may_normalize=True),
    "Rsqrt Sqrt": lambda _: ops.Pointwise(may_normalize=True),
    # Activations.
    "Activation": lambda call: arithmetic.activation_of(call.layer.activation, len(call.shape)),
    "ReLU": arithmetic.relu,
    "Relu": lambda _: named("relu"),
    "Relu6": lambda _: named("relu6"),
    "LeakyReLU LeakyRelu": lambda call: ops.LeakyRelu(slope=float(call.layer.negative_slope)),
    "PReLU": lambda call: ops.PRelu(slopes=call.read(call.layer.alpha)),
    "ELU Elu": arithmetic.elu,
    "Selu": lambda _: named("selu"),
    "Gelu": lambda call: named("gelu_tanh" if call.layer.approximate else "gelu"),
    "Silu": lambda _: named("silu"),
    "HardSilu": lambda _: named("hard_silu"),
    "Sigmoid": lambda _: named("sigmoid"),
    "HardSigmoid": lambda _: named("hard_sigmoid"),
    "Tanh": lambda _: named("tanh"),
    "Softplus": lambda _: named("softplus"),
    _ACTIVATIONS: lambda _: ops.Pointwise(is_activation=True),
    "Softmax": arithmetic.softmax,
    "LogSoftmax": lambda call: ops.Softmax(axes=call.axes(call.layer.axis), function="log_softmax"),
    # Arithmetic.
    "Add": arithmetic.merge(ops.Add),
    "Subtract": arithmetic.merge(ops.Subtract),
    "Multiply": arithmetic.merge(ops.Multiply),
    "Divide TrueDivide": arithmetic.merge(None),
    "Rescaling": arithmetic.rescaling,
    "Negative": lambda _: ops.Line(factor=-1.0),
    "Clip": lambda call: arithmetic.clip(call, call.layer.x_min, call.layer.x_max),
    "Maximum": lambda call: arithmetic.extreme(call, kind=ops.Maximum),
    "Minimum": lambda call: arithmetic.extreme(call, kind=ops.Minimum),
    "Absolute": lambda _: ops.Pointwise(function="abs"),
    "Square": lambda _: ops.Pointwise(function="square"),
    "Exp": lambda _: named("exponential"),
    _FUNCTIONS: lambda _: ops.Pointwise(),
    "Power": arithmetic.power,
    "Cast": arithmetic.cast,
    "Average": arithmetic.average,
    "Tril": arithmetic.triangle(np.tril),
    "Triu": arithmetic.triangle(np.triu),
    "Matmul": products.matmul,
    "Einsum": products.einsum,
    "Dot": products.dot,
    "Sum": lambda call: ops.Sum(axes=call.axes(call.layer.axis)),
    "Argmax Argmin": lambda _: ops.Position(),
    # Averages.
    f"AveragePool {_ranks('AveragePooling{}')}": moves.average_pool,
    _ranks("GlobalAveragePooling{}"): lambda call: moves.mean(call, call.spatial_axes, masked=call.has_given_mask),
    "Mean": lambda call: moves.mean(call, call.axes(call.layer.axis)),
    # Moves.
    "Concatenate": lambda call: ops.Concatenate(
        axis=call.axes(call.layer.axis)[0],
        exact=len(keras.tree.flatten((call.node.args, call.node.kwargs))) == len(call.node.inputs),
    ),
    "Identity Dropout GaussianNoise GaussianDropout AlphaDropout": lambda _: ops.Identity(),
    _ranks("SpatialDropout{}"): lambda _: ops.Identity(),
    _AUGMENTATIONS: lambda _: ops.Identity(augments=True),
    _REARRANGEMENTS: moves.rearrangement,
    "Swapaxes Moveaxis PadImages": lambda call: moves.rearrangement(call, keeps_every_value=True),
    "Hstack": lambda call: moves.joining(call, 1),
    "Append": lambda call: moves.joining(call, call.layer.axis),
    "Stack": lambda call: ops.Stack(axis=call.layer.axis % len(call.result_shape)),
    "Reshape": lambda call: ops.Reshape(kept=int(_is_layer(call))),
    "Flatten": lambda call: ops.Reshape(kept=1, exact=not call.channels_first),
    "Squeeze ExpandDims": moves.unit_axes,
    "Permute": lambda call: ops.Transpose(order=(0, *call.layer.dims)),
    "Transpose": lambda call: ops.Transpose(order=call.axes(call.layer.axes or list(range(len(call.shape)))[::-1])),
    _ranks("ZeroPadding{}"): moves.zero_padding,
    "Pad": moves.pad,
    _ranks("Cropping{}"): moves.cropping,
    "Roll": moves.roll,
    "CenterCrop": moves.centre_crop,
    "GetItem": moves.index,
    f"MaxPool {_ranks('MaxPooling{}')}": moves.max_pool,
    _ranks("AdaptiveAveragePooling{}"): lambda call: moves.adaptive_pool(call, ops.AveragePool),
    _ranks("AdaptiveMaxPooling{}"): lambda call: moves.adaptive_pool(call, ops.MaxPool),
    _ranks("GlobalMaxPooling{}"): lambda call: ops.Max(axes=call.spatial_axes),
    _ranks("UpSampling{}"): lambda call: moves.resize(call, repeats=True),
    "Resizing Resize": lambda call: moves.resize(call, repeats=False),
}
ROWS = {name: row for names, row in _ROWS.items() for name in names.split()}
# The classes that are split into layers with a kernel, or whose recurrent layers are.
_SPLIT = "SeparableConv1D SeparableConv2D SimpleRNNCell LSTMCell GRUCell"
KERNEL_CLASSES = {name for name, row in ROWS.items() if row.__module__ == kernels.__name__} | {*_SPLIT.split()}
