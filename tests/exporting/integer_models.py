"""Tiny models that cover the ops of the integer runtimes."""

import keras
import numpy as np
from keras import layers, ops

import qat_plugin as qat
from qat_plugin.layers.wrapper import KernelWrapper
from qat_plugin.tracing.tracer import trace
from tests.shapes import chain
from tests.support import inputs_for, quantizers


def wrappers(qmodel):
    """By the float model's names: in Keras, a last layer hands its name on to the quantizer behind it."""
    return {node.name: node.op for node in trace(qmodel).nodes if isinstance(node.op, KernelWrapper)}


def convolutions():
    return chain(
        (12, 12, 4),
        layers.ZeroPadding2D(((0, 1), (0, 1))),
        layers.Conv2D(8, 3, strides=2, use_bias=False),
        layers.BatchNormalization(),
        layers.ReLU(6.0),
        layers.ZeroPadding2D(2),
        layers.Conv2D(8, 3, groups=2, dilation_rate=2, activation="relu"),
        layers.BatchNormalization(),
        layers.ReLU(0.8),
        layers.SeparableConv2D(6, (3, 2), depth_multiplier=2, padding="same"),
        layers.MaxPooling2D(2, strides=1, padding="same"),
        layers.AveragePooling2D(3, strides=2, padding="same"),
        layers.Dense(5),
        layers.Flatten(),
        layers.Dropout(0.1),
        layers.Dense(4, activation="softmax"),
    )


def sequences():
    return chain(
        (16, 4),
        layers.Conv1D(8, 3, padding="causal", dilation_rate=2, activation="relu"),
        layers.DepthwiseConv1D(3, strides=2, depth_multiplier=2),
        layers.MaxPooling1D(2),
        layers.UpSampling1D(2),
        layers.Conv1DTranspose(4, 3, strides=2),
        layers.Cropping1D((1, 2)),
        layers.AveragePooling1D(2),
        layers.Permute((2, 1)),
        layers.Dense(6, use_bias=False),
        layers.GlobalMaxPooling1D(),
        layers.Dense(1, activation="sigmoid"),
    )


def transposed():
    return chain(
        (3, 4, 3),
        layers.Conv2DTranspose(5, 3, strides=2, padding="same", use_bias=False),
        layers.BatchNormalization(),
        layers.ReLU(),
        layers.Conv2DTranspose(4, (4, 2), strides=(2, 3)),
        layers.Conv2DTranspose(3, 2, padding="same"),
        layers.Conv2DTranspose(2, 4, strides=2, padding="same"),
    )


def unlike_ranges():
    """One part of the concatenation is far smaller than the other, and one has a second reader."""
    images = keras.Input((6, 6, 3))
    small = layers.Conv2D(4, 1, activation="relu", name="small")(images)
    large = layers.Conv2D(4, 1, kernel_initializer=keras.initializers.RandomNormal(0, 5), name="large")(images)
    skip = layers.Conv2D(4, 1, name="skip")(images)
    joined = layers.Concatenate(name="joined")([small, large, skip])
    return keras.Model(images, [layers.Conv2D(3, 3, name="head")(joined), layers.Conv2D(2, 1, name="side")(skip)])


def hard_swish():
    images = keras.Input((8, 8, 3))
    x = layers.Conv2D(8, 3, activation="hard_swish")(layers.Rescaling(2.0, -0.3)(images))
    x = layers.BatchNormalization()(layers.DepthwiseConv2D(3)(x)) * 4.0
    x = layers.Conv2D(8, 1, name="before")(x)
    x = x * ops.relu6(x + 3) / 6
    gate = layers.Conv2D(8, 1)(layers.GlobalAveragePooling2D(keepdims=True)(x))
    x = layers.Multiply()([x, layers.ReLU(6.0)(gate + 3.0) * (1 / 6)])
    return keras.Model(images, layers.Dense(3)(ops.mean(x[:, 1:, ::-1], axis=(1, 2))))


def activations():
    names = "swish", "tanh", "gelu", "sigmoid", "hard_sigmoid", "leaky_relu"
    return chain((6,), *(layers.Dense(8, activation=name) for name in names), layers.Dense(3))


def arithmetic():
    image, extra = keras.Input((4, 4, 3), name="image"), keras.Input((5,), name="extra")
    x = layers.Conv2D(4, 1)(layers.Normalization(mean=[0.1, 0.2, -1], variance=[1, 2, 0.5])(image))
    x = layers.Add()([x, layers.Conv2D(4, 1)(x), layers.Dense(4)(extra)])
    x = x * np.float32([1, -2, 0, 0.01]) + np.linspace(-1, 1, 64, dtype="float32").reshape(4, 4, 4)
    x = layers.Conv2D(4, 1)(1 - x / 2) - x
    x = layers.UpSampling2D(interpolation="bilinear")(ops.pad(x, ((0, 0), (1, 0), (0, 1), (0, 0))))
    x = layers.Conv2D(2, 1)(layers.Resizing(7, 6, interpolation="nearest")(x))
    return keras.Model({"image": image, "extra": extra}, {"map": x, "score": layers.Dense(2)(layers.Reshape((-1,))(x))})


def shared_layer():
    inputs, shared = keras.Input((6,)), layers.Dense(6, activation="relu")
    return keras.Model(inputs, layers.Dense(2)(shared(shared(inputs) * 10.0)))


MODELS = convolutions, sequences, transposed, unlike_ranges, hard_swish, activations, arithmetic, shared_layer


def shared_head():
    """One kernel on three levels, with a batch norm for each, as in a detector."""
    head, levels = layers.Conv2D(64, 3, padding="same"), [keras.Input((4, 4, 64))]
    for _ in range(2):
        levels.append(layers.MaxPooling2D()(layers.Rescaling(3.0)(levels[-1])))
    return keras.Model(levels[0], [layers.BatchNormalization()(head(level)) for level in levels])


def with_tiny_channels(target):
    """Gammas that leave a channel's bias far beyond int32 with the scale of its weights."""
    model = chain((4, 4, 3), layers.Conv2D(5, 3, name="conv"), norm := layers.BatchNormalization())
    norm.gamma.assign([1.0, 1e-9, 0.0, -1e-25, -0.5])
    norm.beta.assign([0.1, 2.0, -1.5, 1.0, 0.3])
    x = inputs_for(model)
    return qat.quantize(model, calibration_data=x, target=target), x


def dilated_and_spaced(target):
    """TensorFlow cannot run the first of these on a CPU. The second computes the same without dilation."""
    dilated = chain((4, 4, 3), layers.Conv2DTranspose(2, 2, dilation_rate=2, padding="same"))
    spaced = chain((4, 4, 3), layers.Conv2DTranspose(2, 3, padding="same", kernel_initializer="zeros"))
    kernel, bias = spaced.get_weights()
    kernel[::2, ::2] = dilated.get_weights()[0]
    spaced.set_weights([kernel, bias])
    x = inputs_for(spaced)
    dilated, spaced = qat.quantize(dilated, target=target), qat.quantize(spaced, calibration_data=x, target=target)
    for ours, theirs in zip(quantizers(dilated).values(), quantizers(spaced).values(), strict=True):
        ours.set_scale(float(theirs.scale()), int(theirs.zero_point()))
    return dilated, spaced, x
