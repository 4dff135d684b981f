"""Calls of every class in the table of Keras classes, with the uses on which the targets differ."""

from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
from keras import layers, ops

VECTOR, SEQUENCE, IMAGE, VOLUME = (6,), (6, 4), (5, 6, 4), (3, 4, 5, 2)
BY_RANK = {"1D": SEQUENCE, "2D": IMAGE, "3D": VOLUME}
FIRST = {"data_format": "channels_first"}
CHANNELS = np.float32([0.5, -1, 2, 0.25])


class Example(NamedTuple):
    cls: str
    shape: tuple
    # Takes one tensor.
    apply: Callable
    has_channels_first: bool = False

    @property
    def label(self):
        """Its class, and from the second example of that class on also its number."""
        number = [example for example in EXAMPLES if example.cls == self.cls].index(self) + 1
        return self.cls if number == 1 else f"{self.cls} {number}"


EXAMPLES = []
# Today's `ops.amax` and `ops.amin` make a Max and a Min.
LEFT_OUT = {"Amax", "Amin"}
if keras.__version__.startswith("3.12."):
    # Python 3.10 gets Keras 3.12, which lacks these or, in the case of Slice, cannot take a free batch size.
    LEFT_OUT = {"DepthToSpace", "SpaceToDepth", "Slice", "Mosaic"}
    LEFT_OUT |= {f"Adaptive{kind}Pooling{rank}" for kind in ("Average", "Max") for rank in BY_RANK}


def layer(names, shape, *args, **kwargs):
    """`{}` in a name stands for each rank that Keras has it in."""
    for name in names.split():
        for rank, own_shape in BY_RANK.items() if "{}" in name else [("", shape)]:
            if cls := getattr(layers, name.format(rank), None):
                apply = lambda x, cls=cls: cls(*args, **kwargs)(x)  # noqa: E731
                EXAMPLES.append(Example(cls.__name__, own_shape, apply, "data_format" in kwargs))


def calls(cls, shape, *functions):
    EXAMPLES.extend(Example(cls, shape, function) for function in functions if cls not in LEFT_OUT)


def other(x):
    return layers.Dense(x.shape[-1])(x)


def pooled(x):
    return layers.GlobalAveragePooling2D()(x)


layer("Dense", VECTOR, 3)
layer("Dense", IMAGE, 3, "gelu", use_bias=False)
layer("EinsumDense", SEQUENCE, "abc,cde->abde", (6, 2, 3), bias_axes="de")
layer("EinsumDense", IMAGE, "abcd,cde->aeb", (3, 5), "relu", bias_axes="b")
layer("EinsumDense", SEQUENCE, "abc,bcd->abd", (6, 3))
layer("EinsumDense", IMAGE, "...bc,cd->...d", 3)
layer("Conv{}", None, 4, 2, strides=2, padding="same")
layer("Conv{}", None, 4, 2, dilation_rate=2, groups=2, activation="relu6")
layer("Conv1D", SEQUENCE, 3, 3, padding="causal")
layer("DepthwiseConv{}", None, 3, depth_multiplier=2, padding="same")
layer("Conv{}Transpose", None, 3, 3, strides=2, padding="same")
layer("Conv2DTranspose", IMAGE, 3, (1, 2), strides=(2, 3))
layer("Conv2D Conv2DTranspose", IMAGE, 3, 3, strides=2, **FIRST)

calls("Embedding", SEQUENCE, lambda x: layers.Embedding(4, 3)(ops.argmax(x, -1)))
calls("ReversibleEmbedding", SEQUENCE, lambda x: layers.ReversibleEmbedding(5, 4)(x, reverse=True))

layer("BatchNormalization LayerNormalization RMSNormalization UnitNormalization", IMAGE)
layer("BatchNormalization", IMAGE, axis=1)
layer("GroupNormalization", IMAGE, 2)
layer("Normalization", IMAGE, mean=CHANNELS, variance=CHANNELS**2)
layer("Normalization", SEQUENCE, mean=CHANNELS, variance=CHANNELS**2, invert=True)
calls("LayerNorm", SEQUENCE, ops.layer_normalization)
calls("RMSNorm", SEQUENCE, ops.rms_normalization)
calls("Normalize", SEQUENCE, ops.normalize)
calls("Rsqrt", SEQUENCE, lambda x: ops.rsqrt(ops.square(x) + 1))
calls("Sqrt", SEQUENCE, lambda x: ops.sqrt(ops.square(x) + 1))
calls("Norm", SEQUENCE, lambda x: ops.norm(x, axis=-1))

for function in [
    "relu",
    "linear",
    "sigmoid",
    "tanh",
    "silu",
    "hard_silu",
    "hard_sigmoid",
    "gelu",
    "leaky_relu",
    "mish",
]:
    layer("Activation", IMAGE, function)
for function in ["softmax", "log_softmax", ops.gelu, ops.sin, ops.normalize]:
    layer("Activation", SEQUENCE, function)
layer("ReLU LeakyReLU ELU Softmax", IMAGE)
layer("ReLU", IMAGE, 0.5)
layer("ReLU", IMAGE, 1.0, 0.25)
layer("PReLU", IMAGE, keras.initializers.RandomUniform(0, 1), shared_axes=[1, 2])
layer("Softmax", IMAGE, axis=1)
layer("Softmax", IMAGE, axis=[1, 2])
for name in ["Relu", "Relu6", "Elu", "Selu", "Gelu", "Silu", "Sigmoid", "Tanh", "Softplus", "Softmax", "Square", "Exp"]:
    calls(name, IMAGE, getattr(ops, name.lower()))
calls("LeakyRelu", IMAGE, lambda x: ops.leaky_relu(x, 0.1))
calls("HardSilu", IMAGE, ops.hard_silu)
calls("HardSigmoid", IMAGE, ops.hard_sigmoid)
calls("LogSoftmax", IMAGE, ops.log_softmax)

calls("Add", IMAGE, lambda x: x + other(x), lambda x: x + 3, lambda x: ops.add(CHANNELS, x), lambda x: x + x)
calls("Add", IMAGE, lambda x: layers.Add()([x, other(x), pooled(x)]))
calls("Subtract", IMAGE, lambda x: layers.Subtract()([pooled(x), x]), lambda x: 1 - x, lambda x: x - CHANNELS)
calls("Multiply", IMAGE, lambda x: layers.Multiply()([x, pooled(x)]), lambda x: x * -2.0, lambda x: x * CHANNELS)
calls("TrueDivide", IMAGE, lambda x: x / 6, lambda x: 2 / (abs(x) + 1), lambda x: x / (abs(other(x)) + 1))
calls("Divide", IMAGE, lambda x: ops.divide(x, CHANNELS))
layer("Rescaling", IMAGE, 0.5, -1.0)
layer("Rescaling", IMAGE, CHANNELS, 1.0)
calls("Negative", IMAGE, lambda x: -x)
calls("Clip", IMAGE, lambda x: ops.clip(x, -0.5, 1.0))
calls("Maximum", IMAGE, lambda x: ops.maximum(x, 0.25), lambda x: layers.Maximum()([x, other(x)]))
calls("Minimum", IMAGE, lambda x: ops.minimum(0.25, x), lambda x: ops.minimum(x, CHANNELS))
calls("Absolute", IMAGE, abs)

layer("AveragePooling{} MaxPooling{}", None, 2, 1, "same")
layer("AveragePooling2D MaxPooling2D", IMAGE, (5, 6))
layer("AveragePooling2D MaxPooling2D", IMAGE, 2, **FIRST)
calls("AveragePool", IMAGE, lambda x: ops.average_pool(x, 3, 2, "same"))
calls("MaxPool", IMAGE, lambda x: ops.max_pool(x, 2))
layer("GlobalAveragePooling{} GlobalMaxPooling{}", None)
layer("GlobalAveragePooling2D GlobalMaxPooling2D", IMAGE, keepdims=True, **FIRST)
calls("Mean", IMAGE, lambda x: ops.mean(x, 2), lambda x: ops.mean(x, (1, 3), keepdims=True))

calls("Concatenate", IMAGE, lambda x: layers.Concatenate(1)([x, other(x)]), lambda x: ops.concatenate([x, x], -1))
layer("Identity", IMAGE)
layer("Dropout GaussianNoise GaussianDropout AlphaDropout SpatialDropout{}", IMAGE, 0.1)
calls("Dropout", IMAGE, lambda x: layers.Dropout(0.5)(x, training=True))
layer("Reshape", IMAGE, (-1, 8))
calls("Reshape", IMAGE, lambda x: ops.reshape(x, (-1, 2, 3, 5, 2, 2)))
layer("Flatten", IMAGE)
layer("Flatten", IMAGE, **FIRST)
calls("Squeeze", IMAGE, lambda x: ops.squeeze(x[:, :1], 1))
calls("ExpandDims", IMAGE, lambda x: ops.expand_dims(x, 2))
layer("Permute", IMAGE, (3, 1, 2))
calls("Transpose", VOLUME, lambda x: ops.transpose(x, (0, -1, 2, 1, 3)))
layer("ZeroPadding{} Cropping{}", None, 1)
layer("ZeroPadding2D Cropping2D", IMAGE, ((0, 1), (2, 0)), **FIRST)
WIDTHS = (0, 0), (1, 0), (0, 2), (1, 1)
calls("Pad", IMAGE, lambda x: ops.pad(x, WIDTHS), lambda x: ops.pad(x, WIDTHS, "reflect"))
calls("GetItem", IMAGE, lambda x: x[:, -1, ::-2], lambda x: x[..., None, 1:3], lambda x: x[:, 3:0:-1, :, 0])
layer("UpSampling{}", None, 2)
layer("UpSampling2D", IMAGE, (2, 3), interpolation="bilinear")
layer("UpSampling2D", IMAGE, 2, **FIRST)
layer("Resizing", IMAGE, 7, 4)
layer("Resizing", IMAGE, 7, 4, "nearest")
calls("Resize", IMAGE, lambda x: ops.image.resize(x, (3, 9)))

for name in ["Sin", "Cos", "Erf", "Floor", "Ceil", "Round", "Sign", "Softsign", "Celu", "Copy"]:
    calls(name, SEQUENCE, getattr(ops, name.lower()))
for name in ["Log", "Log1p", "Reciprocal"]:
    calls(name, SEQUENCE, lambda x, name=name: getattr(ops, name.lower())(abs(x) + 0.5))
calls("LogSigmoid", SEQUENCE, ops.log_sigmoid)
calls("HardTanh", SEQUENCE, ops.hard_tanh)
calls("Power", SEQUENCE, lambda x: x**2)
calls("Cast", SEQUENCE, lambda x: ops.cast(x, "float32"))
calls("Average", IMAGE, lambda x: layers.Average()([x, other(x)]))
calls("Matmul", IMAGE, lambda x: ops.matmul(x, ops.swapaxes(other(x), 2, 3)))
calls("Einsum", IMAGE, lambda x: ops.einsum("bthd,bshd->bhst", x, other(x)))
calls("Dot", VECTOR, lambda x: layers.Dot(1)([x, other(x)]))
calls("Dot", SEQUENCE, lambda x: layers.Dot((1, 1))([x, other(x)]))
calls("Sum", IMAGE, lambda x: ops.sum(x, 1), lambda x: ops.sum(x, (1, -1), keepdims=True))
calls("Argmax", SEQUENCE, lambda x: ops.take(x, ops.argmax(x, 1)[0], axis=1))
calls("Argmin", SEQUENCE, lambda x: ops.cast(ops.argmin(x, -1), "float32"))
calls("Split", IMAGE, lambda x: ops.split(x, [1, 3], -1)[1], lambda x: ops.multiply(*ops.split(x, 2, 2)))
calls("Unstack", SEQUENCE, lambda x: ops.unstack(x, axis=1)[2])
calls("Stack", SEQUENCE, lambda x: ops.stack([x, other(x)], -2))
calls("Tile", SEQUENCE, lambda x: ops.tile(x, (1, 2, 3)))
calls("Repeat", SEQUENCE, lambda x: ops.repeat(x, 2, 1))
layer("RepeatVector", VECTOR, 3)
calls("Flip", SEQUENCE, lambda x: ops.flip(x, 1))
calls("Take", SEQUENCE, lambda x: ops.take(x, np.int32([3, 0, -1]), 1))
calls("Swapaxes", IMAGE, lambda x: ops.swapaxes(x, 1, 3))
calls("Moveaxis", IMAGE, lambda x: ops.moveaxis(x, 1, 3))
calls("DepthToSpace", IMAGE, lambda x: ops.depth_to_space(x, 2))
calls("SpaceToDepth", IMAGE, lambda x: ops.space_to_depth(x[:, 1:], 2))
calls("Max", IMAGE, lambda x: ops.max(x, 2))
calls("Amax", IMAGE, lambda x: ops.amax(x, (1, 2)))
calls("Amin", IMAGE, lambda x: ops.amin(x, 1))
calls("Min", IMAGE, lambda x: ops.min(x, -1, keepdims=True))
calls("Slice", SEQUENCE, lambda x: ops.slice(x, (0, 1, 0), (-1, 2, 4)))
calls("StopGradient", SEQUENCE, ops.stop_gradient)
calls("Pad", IMAGE, lambda x: ops.pad(x, WIDTHS, "symmetric"), lambda x: ops.pad(x, WIDTHS, constant_values=3.0))
RGB = 5, 6, 3
layer("AugMix CutMix MixUp RandAugment RandomColorJitter RandomFlip RandomElasticTransform RandomErasing", RGB)
layer("RandomGaussianBlur RandomGrayscale RandomInvert RandomPerspective RandomShear ActivityRegularization", RGB)
layer("RandomBrightness RandomColorDegeneration RandomContrast RandomHue RandomRotation RandomSaturation", RGB, 0.1)
layer("RandomSharpness RandomZoom", RGB, 0.1)
layer("RandomTranslation", RGB, 0.1, 0.1)
layer("RandomPosterization", RGB, 4)
layer("Mosaic Solarization", RGB)

for name in "Log2", "Log10":
    calls(name, SEQUENCE, lambda x, name=name: getattr(ops, name.lower())(abs(x) + 0.5))
for name in "Expm1", "Exp2", "Sinh", "Cosh", "Arctan", "Trunc", "Squareplus":
    calls(name, SEQUENCE, getattr(ops, name.lower()))
calls("HardShrink", SEQUENCE, ops.hard_shrink)
calls("SoftShrink", SEQUENCE, ops.soft_shrink)
calls("TanhShrink", SEQUENCE, ops.tanh_shrink)
calls("SparsePlus", SEQUENCE, ops.sparse_plus)
calls("Threshold", SEQUENCE, lambda x: ops.threshold(x, 0.5, -1.0))
calls("Average", IMAGE, lambda x: ops.average(x, 2))
calls("Tril", IMAGE, ops.tril)
calls("Triu", SEQUENCE, lambda x: ops.triu(x, 1))
calls("Hstack", SEQUENCE, lambda x: ops.hstack([x, other(x)]))
calls("Append", SEQUENCE, lambda x: ops.append(x, other(x), -1))
calls("Roll", IMAGE, lambda x: ops.roll(x, (-2, 1), (1, 2)))
calls("Rot90", IMAGE, lambda x: ops.rot90(x, axes=(1, 2)))
calls("TakeAlongAxis", SEQUENCE, lambda x: ops.take_along_axis(x, ops.argmax(x, 1, keepdims=True), 1))
calls("TopK", SEQUENCE, lambda x: ops.top_k(x, 2)[0], lambda x: ops.take_along_axis(x, ops.top_k(x, 2)[1], -1))
calls("CropImages", IMAGE, lambda x: ops.image.crop_images(x, 1, 2, target_height=3, target_width=3))
calls("PadImages", IMAGE, lambda x: ops.image.pad_images(x, 1, 2, 0, 1))
layer("CenterCrop", IMAGE, 2, 3)
layer("CenterCrop", IMAGE, 3, 4, **FIRST)
layer("UpSampling3D", VOLUME, (1, 2, 3), **FIRST)
layer("AdaptiveAveragePooling{} AdaptiveMaxPooling{}", None, 2)
layer("AdaptiveAveragePooling2D AdaptiveMaxPooling2D", (3, 6, 4), (3, 2), **FIRST)
