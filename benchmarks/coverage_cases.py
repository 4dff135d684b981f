"""The cases of coverage.py: each stock layer once, each activation, and the calls of `keras.ops` that models use."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers, ops

VECTOR, SEQUENCE, IMAGE, VOLUME, PICTURE = (8,), (6, 4), (4, 6, 4), (4, 4, 4, 2), (8, 8, 3)
BY_RANK = {"1D": SEQUENCE, "2D": IMAGE, "3D": VOLUME}
# In place of a shape, for a case that reads whole numbers below ten.
IDS = None
# Bases, wrappers of foreign code or of other layers' calls, and layers for strings or boxes. Keras cannot put
# Equalization into a Functional model.
LEFT_OUT = """Equalization FlaxLayer InputLayer JaxLayer Layer MaxNumBoundingBoxes StringLookup TextVectorization
TFSMLayer TorchModuleWrapper Wrapper"""


class Case(NamedTuple):
    group: str
    shape: tuple[int, ...] | None
    # From one tensor to one.
    apply: Callable[[Any], Any]


CASES: dict[str, Case] = {}


def layer(names: str, shape: Any, *args: Any, call: Callable[..., Any] = lambda it, x: it(x), **kwargs: Any) -> None:
    """`{}` in a name stands for each rank. A class that this Keras lacks is left out."""
    for name in names.split():
        for rank, own in BY_RANK.items() if "{}" in name else [("", shape)]:
            if cls := getattr(layers, name.format(rank), None):
                CASES[cls.__name__] = Case("Layers", own, lambda x, cls=cls: call(cls(*args, **kwargs), x))


def calls(names: str, shape: Any, use: Callable[..., Any] = lambda function, x: function(x), source: Any = ops) -> None:
    for name in names.split():
        if function := getattr(source, name, None):
            CASES[f"ops.{name}"] = Case("keras.ops", shape, partial(use, function))


def other(x: Any) -> Any:
    return layers.Dense(x.shape[-1])(x)


def positive(x: Any) -> Any:
    return layers.Dense(x.shape[-1], "sigmoid")(x) + 0.5


def _composed(name: str, shape: Any, make: Callable[[], Any]) -> None:
    CASES[name] = Case("Layers", shape, lambda x: make()(x))


layer("Dense TernaryDense", VECTOR, 4)
layer("EinsumDense", SEQUENCE, "abc,cde->abde", (6, 2, 3), bias_axes="de")
layer("Conv{} Conv{}Transpose SeparableConv{}", None, 4, 2)
layer("DepthwiseConv{}", None, 2)
layer("Embedding ReversibleEmbedding", IDS, 10, 4)
layer("MultiHeadAttention", SEQUENCE, 2, 4, call=lambda it, x: it(x, x))
layer("GroupQueryAttention", SEQUENCE, 4, 2, 1, call=lambda it, x: it(x, x))
layer(
    "Attention AdditiveAttention Add Average Concatenate Maximum Minimum Multiply Subtract",
    SEQUENCE,
    call=lambda it, x: it([x, other(x)]),
)
layer("Dot", SEQUENCE, 2, call=lambda it, x: it([x, other(x)]))
layer("SimpleRNN GRU LSTM", SEQUENCE, 4)
layer("ConvLSTM1D", IMAGE, 2, 2)
layer("ConvLSTM2D", VOLUME, 2, 2)
layer("ConvLSTM3D", (2, *VOLUME), 2, 2)
for _cell in layers.SimpleRNNCell, layers.GRUCell, layers.LSTMCell:
    _composed(_cell.__name__, SEQUENCE, lambda cell=_cell: layers.RNN(cell(4)))
_composed("RNN", SEQUENCE, lambda: layers.RNN(layers.GRUCell(4), return_sequences=True, unroll=True))
_composed("StackedRNNCells", SEQUENCE, lambda: layers.RNN([layers.GRUCell(4), layers.GRUCell(4)]))
_composed("Bidirectional", SEQUENCE, lambda: layers.Bidirectional(layers.LSTM(4)))
_composed("TimeDistributed", SEQUENCE, lambda: layers.TimeDistributed(layers.Dense(4)))
_composed("SpectralNormalization", VECTOR, lambda: layers.SpectralNormalization(layers.Dense(4)))
_composed("Pipeline", PICTURE, lambda: layers.Pipeline([layers.Rescaling(0.5), layers.RandomFlip()]))
layer("BatchNormalization LayerNormalization RMSNormalization UnitNormalization", SEQUENCE)
layer("GroupNormalization", IMAGE, 2)
layer("Normalization", SEQUENCE, mean=[0.5, -1, 0, 0.2], variance=[1, 2, 0.5, 1])
layer("ELU LeakyReLU ReLU Softmax Identity Flatten Masking ActivityRegularization", SEQUENCE)
layer("Activation", SEQUENCE, "relu")
layer("PReLU", IMAGE, keras.initializers.Constant(0.2), shared_axes=[1, 2])
layer("Lambda", SEQUENCE, lambda x: x * 2 + 1)
layer("AveragePooling{} MaxPooling{} AdaptiveAveragePooling{} AdaptiveMaxPooling{} UpSampling{}", None, 2)
layer("GlobalAveragePooling{} GlobalMaxPooling{}", None)
layer("Cropping{} ZeroPadding{}", None, 1)
layer("Dropout AlphaDropout GaussianDropout GaussianNoise SpatialDropout{}", SEQUENCE, 0.1)
layer("Permute", SEQUENCE, (2, 1))
layer("Reshape", SEQUENCE, (3, 8))
layer("RepeatVector", VECTOR, 3)
layer("Rescaling", PICTURE, 0.5, -1.0)
layer("Resizing CenterCrop RandomCrop", PICTURE, 4, 6)
layer("AutoContrast Solarization ContrastLimitedAdaptiveHistogramEqualization", PICTURE, value_range=(-4, 4))
layer("AugMix CutMix MixUp Mosaic RandAugment RandomColorJitter RandomElasticTransform RandomErasing", PICTURE)
layer("RandomFlip RandomGaussianBlur RandomGrayscale RandomInvert RandomPerspective RandomShear", PICTURE)
layer("RandomBrightness RandomColorDegeneration RandomContrast RandomHue RandomRotation", PICTURE, 0.1)
layer("RandomSaturation RandomSharpness RandomZoom", PICTURE, 0.1)
layer("RandomTranslation", PICTURE, 0.1, 0.1)
layer("RandomPosterization", PICTURE, 4)
layer("STFTSpectrogram", (32, 1), "magnitude", 8, 4)
layer("MelSpectrogram", (32,), 8, 4, num_mel_bins=2, power_to_db=False)
layer("Discretization", VECTOR, [-1.0, 0.0, 1.0])
layer("CategoryEncoding", IDS, 10)
layer("Hashing", IDS, 4)
layer("HashedCrossing", IDS, 4, call=lambda it, x: it([x[:, :1], x[:, 1:2]]))
layer("IntegerLookup", IDS, vocabulary=[3, 1, 4])

for _function in vars(keras.activations).values():
    if callable(_function) and _function.__name__ not in ("get", "serialize", "deserialize", "threshold", "glu"):
        CASES[_function.__name__] = Case("Activations", SEQUENCE, lambda x, f=_function: layers.Activation(f)(x))

calls("abs ceil cos erf exp expm1 floor negative round sign sin square arctan cosh sinh stop_gradient", SEQUENCE)
calls("relu relu6 leaky_relu elu selu gelu silu hard_silu sigmoid hard_sigmoid tanh softplus softmax", SEQUENCE)
calls("log_softmax glu normalize layer_normalization rms_normalization tril triu", SEQUENCE)
calls("log log1p log2 log10 reciprocal rsqrt sqrt", SEQUENCE, lambda f, x: f(positive(x)))
calls("add subtract multiply maximum minimum", SEQUENCE, lambda f, x: f(x, other(x)))
calls("divide divide_no_nan mod floor_divide", SEQUENCE, lambda f, x: f(x, positive(x)))
calls("greater less_equal", SEQUENCE, lambda f, x: f(x, other(x)))
calls("where", SEQUENCE, lambda f, x: f(x > 0, x, other(x)))
calls("power", SEQUENCE, lambda f, x: f(x, 2))
calls("clip", SEQUENCE, lambda f, x: f(x, -0.5, 1.0))
calls("cast", SEQUENCE, lambda f, x: f(x, "float32"))
calls("sum mean average max min amax amin prod var std median norm logsumexp", SEQUENCE, lambda f, x: f(x, axis=-1))
calls("argmax argmin argsort sort cumsum cumprod flip diff", SEQUENCE, lambda f, x: f(x, axis=-1))
calls("moments", SEQUENCE, lambda f, x: ops.concatenate(list(f(x, [1])), -1))
calls("top_k", SEQUENCE, lambda f, x: f(x, 2)[0])
calls("matmul", SEQUENCE, lambda f, x: f(x, ops.transpose(other(x), (0, 2, 1))))
calls("einsum", SEQUENCE, lambda f, x: f("btc,bsc->bts", x, other(x)))
calls("dot", SEQUENCE, lambda f, x: f(x, np.linspace(-1, 2, 12, dtype="float32").reshape(4, 3)))
calls("tensordot", SEQUENCE, lambda f, x: f(x, np.linspace(-1, 2, 12, dtype="float32").reshape(4, 3), 1))
calls("conv depthwise_conv", IMAGE, lambda f, x: f(x, np.linspace(-1, 2, 32, dtype="float32").reshape(2, 2, 4, 2)))
calls("dot_product_attention", IMAGE, lambda f, x: f(x, other(x), other(x)))
calls("concatenate stack", SEQUENCE, lambda f, x: f([x, other(x)], axis=1))
calls("hstack", SEQUENCE, lambda f, x: f([x, other(x)]))
calls("append", SEQUENCE, lambda f, x: f(x, other(x), axis=1))
calls("split", SEQUENCE, lambda f, x: ops.add(*f(x, 2, axis=1)))
calls("unstack", SEQUENCE, lambda f, x: f(x, axis=1)[2])
calls("reshape", SEQUENCE, lambda f, x: f(x, (-1, 3, 8)))
calls("transpose", SEQUENCE, lambda f, x: f(x, (0, 2, 1)))
calls("swapaxes moveaxis", SEQUENCE, lambda f, x: f(x, 1, 2))
calls("expand_dims", SEQUENCE, lambda f, x: f(x, 1))
calls("squeeze", (1, 8), lambda f, x: f(x, 1))
calls("repeat roll", SEQUENCE, lambda f, x: f(x, 2, axis=1))
calls("tile", SEQUENCE, lambda f, x: f(x, (1, 2, 1)))
calls("rot90", IMAGE, lambda f, x: f(x, axes=(1, 2)))
calls("get_item", SEQUENCE, lambda f, x: x[:, ::2, 1:])
calls("slice", SEQUENCE, lambda f, x: f(x, (0, 1, 0), (-1, 2, 4)))
calls("take", SEQUENCE, lambda f, x: f(x, np.int32([3, 0]), axis=1))
calls("take_along_axis", SEQUENCE, lambda f, x: f(x, np.int32([[[3, 0]]]), axis=2))
calls("pad", SEQUENCE, lambda f, x: f(x, ((0, 0), (1, 2), (0, 0)), "reflect"))
calls("one_hot", IDS, lambda f, x: f(x, 10))
calls("max_pool average_pool depth_to_space space_to_depth", IMAGE, lambda f, x: f(x, 2))
calls("resize", PICTURE, lambda f, x: f(x, (12, 10)), ops.image)
calls("extract_patches", PICTURE, lambda f, x: f(x, 2), ops.image)
calls("rgb_to_grayscale", PICTURE, source=ops.image)
calls("pad_images crop_images", PICTURE, lambda f, x: f(x, 1, 1, 1, 1), ops.image)


def layers_without_a_case() -> set[str]:
    stock = {
        each.__name__ for each in vars(layers).values() if isinstance(each, type) and issubclass(each, keras.Layer)
    }
    return stock - set(CASES) - set(LEFT_OUT.split())
