"""Equal ops get equal quantizers, however they are spelled."""

import itertools

import keras
import numpy as np
import pytest
from keras import layers, ops

import qat_plugin as qat
from qat_plugin.planning.placement import plan
from qat_plugin.planning.settings import Settings
from qat_plugin.planning.targets import TARGETS
from qat_plugin.tracing.importing import Imported
from qat_plugin.tracing.tracer import trace

CHANNELS = np.float32([0.5, -1, 2, 0.25])
AROUND = (0, 0), (1, 1), (1, 1), (0, 0)


class Louder(layers.Rescaling):
    pass


def layer(cls, *args, **kwargs):
    """None if this version of Keras lacks the class."""
    cls = getattr(layers, cls, None)
    return cls and (lambda x: cls(*args, **kwargs)(x))


def other(x):
    return layers.Conv2D(4, 1, name="other")(x)


def gate(x):
    return layers.Conv2D(4, 4, name="other")(x)


# Each takes a tensor of the shape (batch, 4, 4, 4).
TWINS = {
    "global average": [
        layer("GlobalAveragePooling2D"),
        lambda x: ops.mean(x, (1, 2)),
        lambda x: ops.mean(x, (-2, 1)),
        layer("AveragePooling2D", 4),
    ],
    "global average, channels first": [
        layer("GlobalAveragePooling2D", data_format="channels_first"),
        lambda x: ops.mean(x, (2, 3)),
    ],
    "average pool": [
        layer("AveragePooling2D", 2),
        lambda x: ops.average_pool(x, 2, 2),
        layer("AdaptiveAveragePooling2D", 2),
    ],
    "global maximum": [layer("GlobalMaxPooling2D"), lambda x: ops.max(x, (1, 2)), lambda x: ops.amax(x, (1, 2))],
    "max pool": [layer("MaxPooling2D", 2), lambda x: ops.max_pool(x, 2, 2), layer("AdaptiveMaxPooling2D", 2)],
    "concatenation": [
        lambda x: layers.Concatenate(1)([x, other(x)]),
        lambda x: ops.concatenate([x, other(x)], 1),
        lambda x: ops.hstack([x, other(x)]),
        lambda x: ops.append(x, other(x), 1),
        lambda x: ops.stack([x, other(x)], 1),
    ],
    "sum": [lambda x: layers.Add()([x, other(x)]), lambda x: x + other(x), lambda x: ops.add(x, other(x))],
    "difference": [lambda x: layers.Subtract()([x, other(x)]), lambda x: x - other(x)],
    "gate": [lambda x: layers.Multiply()([x, gate(x)]), lambda x: x * gate(x)],
    "larger of two": [lambda x: layers.Maximum()([x, other(x)]), lambda x: ops.maximum(x, other(x))],
    "plus a number": [lambda x: x + 2.0, lambda x: x - -2.0, layer("Rescaling", 1.0, 2.0)],
    "times a number": [lambda x: x * 0.5, lambda x: x / 2.0, layer("Rescaling", 0.5), lambda x: Louder(0.5)(x)],
    "scaled branch": [
        lambda x: x + other(x) * CHANNELS,
        lambda x: x + other(x) / (1 / CHANNELS),
        lambda x: x + layers.Rescaling(CHANNELS)(other(x)),
    ],
    "relu": [layer("ReLU"), layer("Activation", "relu"), ops.relu, lambda x: ops.maximum(x, 0.0)],
    "relu6": [layer("ReLU", 6.0), layer("Activation", "relu6"), ops.relu6, lambda x: ops.clip(x, 0.0, 6.0)],
    "leaky relu": [layer("LeakyReLU", 0.2), layer("ReLU", None, 0.2), ops.leaky_relu],
    "sigmoid": [layer("Activation", "sigmoid"), layer("Activation", ops.sigmoid), ops.sigmoid],
    "gelu": [layer("Activation", "gelu"), layer("Activation", lambda x: keras.activations.gelu(x)), ops.gelu],
    "softsign": [layer("Activation", "softsign"), ops.softsign],
    "exponential": [layer("Activation", "exponential"), layer("Activation", ops.exp), ops.exp],
    "sine": [layer("Activation", ops.sin), ops.sin],
    "square": [ops.square, lambda x: x**2],
    "reciprocal": [ops.reciprocal, lambda x: 1 / x],
    "softmax": [layer("Softmax"), layer("Activation", "softmax"), ops.softmax],
    "log softmax": [layer("Activation", "log_softmax"), ops.log_softmax],
    "padding": [layer("ZeroPadding2D", 1), lambda x: ops.pad(x, AROUND), lambda x: ops.image.pad_images(x, 1, 1, 1, 1)],
    "crop": [
        layer("Cropping2D", 1),
        layer("CenterCrop", 2, 2),
        lambda x: x[:, 1:3, 1:3],
        lambda x: ops.image.crop_images(x, 1, 1, 1, 1),
    ],
    "half": [lambda x: x[..., :2], lambda x: ops.split(x, 2, -1)[0]],
    "flip": [lambda x: x[:, ::-1], lambda x: ops.flip(x, 1)],
    "flatten": [layer("Flatten"), layer("Reshape", (64,)), lambda x: ops.reshape(x, (-1, 64))],
    "new axis": [layer("Reshape", (1, 4, 4, 4)), lambda x: ops.expand_dims(x, 1), lambda x: x[:, None]],
    "transpose": [
        layer("Permute", (2, 1, 3)),
        lambda x: ops.transpose(x, (0, 2, 1, 3)),
        lambda x: ops.swapaxes(x, 1, 2),
        lambda x: ops.moveaxis(x, 1, 2),
    ],
    "nearest": [
        layer("UpSampling2D", (2, 1)),
        layer("Resizing", 8, 4, "nearest"),
        lambda x: ops.image.resize(x, (8, 4), "nearest"),
        lambda x: ops.repeat(x, 2, 1),
    ],
    "bilinear": [
        layer("UpSampling2D", 2, interpolation="bilinear"),
        layer("Resizing", 8, 8),
        lambda x: ops.image.resize(x, (8, 8)),
    ],
}
SETTINGS = [Settings("w8a8", []), Settings("w4a4", []), Settings("w8a8", [qat.Rule("stem", quantize_output=True)])]
KERNELS = {"first", "stem", "other", "middle", "head"}


def imported_around(call, activation):
    inputs = keras.Input((4, 4, 4))
    x = layers.Conv2D(4, 1, activation=activation, name="stem")(layers.Conv2D(4, 1, name="first")(inputs))
    x = layers.Dense(4, name="middle")(call(x))
    return Imported(trace(keras.Model(inputs, layers.Dense(2, name="head")(x))))


def quantizers(imported, settings, target):
    """For each call in order, the number formats of the quantizers on its inputs and on its result."""
    program = imported.program
    decisions = plan(program, settings.choices(imported), target)
    found = []
    for node in program.nodes:
        reads = [decisions.inputs.get((node, value)) for value in node.inputs]
        sites = [*reads, decisions.outputs.get(node.result)]
        found.append((node.name if node.name in KERNELS else "", [site and (site.qtype, site.fixed) for site in sites]))
    return found


@pytest.mark.parametrize("name", TWINS)
@pytest.mark.parametrize("activation", [None, "relu"])
def test_each_spelling_gets_the_same_quantizers(name, activation):
    first, *others = (imported_around(call, activation) for call in TWINS[name] if call)
    for settings, target in itertools.product(SETTINGS, TARGETS.values()):
        expected = quantizers(first, settings, target)
        for index, twin in enumerate(others, 1):
            assert quantizers(twin, settings, target) == expected, (index, target.name, settings.described())


def test_a_mean_over_the_channels_is_no_pool():
    imported = imported_around(lambda x: ops.mean(x, -1, keepdims=True), None)
    assert ("", [None, None]) in quantizers(imported, SETTINGS[0], TARGETS["tensorrt"])


def bits_of_kernels(*stack):
    rows = qat.summary(qat.quantize(keras.Sequential(list(stack)), "w4a4")).rows
    return [(row.weight_bits, row.activation_bits) for row in rows if row.weight_bits]


def test_a_dense_layer_is_the_first_or_last_also_in_time_distributed():
    plain = bits_of_kernels(keras.Input((3, 4)), layers.Dense(4), layers.Dense(4), layers.Dense(4))
    first, last = (layers.TimeDistributed(layers.Dense(4)) for _ in range(2))
    assert bits_of_kernels(keras.Input((3, 4)), first, layers.Dense(4), last) == plain == [(8, 8), (4, 4), (8, 8)]


def test_an_embedding_and_the_layer_after_it_are_both_first():
    stack = keras.Input((3,), dtype="int32"), layers.Embedding(5, 4), layers.Dense(4), layers.Dense(4), layers.Dense(4)
    assert [bits for bits, _ in bits_of_kernels(*stack)] == [8, 8, 4, 8]
