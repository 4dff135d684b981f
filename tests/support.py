"""Small models, data and checks that many tests share."""

import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, tree

import qat_plugin as qat
from qat_plugin.layers.activation import Quantizer
from qat_plugin.layers.lookup import layers_of
from qat_plugin.layers.wrapper import KernelWrapper
from qat_plugin.planning.settings import Settings

needs_multi = pytest.mark.skipif(
    not hasattr(keras.optimizers, "MultiOptimizer"), reason="this Keras has no MultiOptimizer"
)


def skip_unless_optimizer_runs(name):
    if not hasattr(keras.optimizers, name):
        pytest.skip(f"this Keras has no {name}")
    if name == "Muon" and not hasattr(keras.optimizers.Muon(), "adam_weight_decay"):
        pytest.skip("this Keras's Muon does not run on TensorFlow, even in float")


def skip_unless_channels_first_runs():
    try:
        layers.Conv2D(1, 1, data_format="channels_first")(np.ones((1, 2, 2, 2), "float32"))
    except tf.errors.UnimplementedError:
        pytest.skip("this Keras cannot run a channels-first convolution on a CPU, even in float")


def residual_net(size=8, classes=4, **conv):
    images = keras.Input((size, size, 3), name="images")
    x = layers.Conv2D(8, 3, padding="same", use_bias=False, name="stem", **conv)(images)
    x = layers.ReLU(name="stem_relu")(layers.BatchNormalization(momentum=0.8, name="stem_bn")(x))
    y = layers.DepthwiseConv2D(3, padding="same", depth_multiplier=2, activation="relu", name="depthwise")(x)
    y = layers.BatchNormalization(momentum=0.8, name="project_bn")(layers.Conv2D(8, 1, name="project")(y))
    x = layers.GlobalAveragePooling2D(name="pool")(layers.ReLU(name="relu")(layers.Add(name="add")([x, y])))
    return keras.Model(images, layers.Dense(classes, name="logits")(x))


def dense_net(width=8):
    return keras.Sequential(
        [keras.Input((6,), name="x"), layers.Dense(width, activation="relu", name="a"), layers.Dense(3, name="b")]
    )


def inputs_for(model, count=16, seed=0, free=12):
    rng = np.random.default_rng(seed)

    def one(tensor):
        shape = (count, *(size or free for size in tensor.shape[1:]))
        values = rng.normal(size=shape) if "float" in tensor.dtype else rng.integers(0, 5, shape)
        return values.astype(tensor.dtype)

    return tree.map_structure(one, model.inputs[0] if isinstance(model, keras.Sequential) else model.input)


def learnable_task(count=256, size=8):
    """Images whose class is the signs of their first two channels' means."""
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 4, count)
    offsets = np.stack([labels % 2 * 2 - 1, labels // 2 * 2 - 1, labels * 0], -1)[:, None, None]
    return (rng.normal(size=(count, size, size, 3)) + offsets).astype("float32"), labels


def crossentropy():
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def randomize(model, seed=0):
    """Fresh biases and batch norms are zeros and ones, which would hide a wrong fold."""
    rng = np.random.default_rng(seed)
    for variable in model.weights:
        if variable.name in ("gamma", "moving_variance"):
            variable.assign(rng.uniform(0.6, 1.4, variable.shape))
        elif variable.name in ("beta", "moving_mean", "bias"):
            variable.assign(rng.normal(0, 0.1, variable.shape))
    return model


def throughout(name):
    """The named widths in every layer, with no other default: first and last layers are most of a tiny model."""
    return dataclasses.replace(
        Settings(name, ()).scheme, first_last_bits=None, residual_bits=None, adaptive_rounding=False
    )


def calibrated(model=None, scheme="w8a8", **options):
    model = randomize(residual_net()) if model is None else model
    x = inputs_for(model)
    return qat.quantize(model, scheme, calibration_data=x, **options), x


def outputs(model, x, training=False):
    result = model(tree.map_structure(keras.ops.convert_to_tensor, x), training=training)
    return [np.asarray(keras.ops.cast(output, "float32")) for output in tree.flatten(result)]


def error(expected, actual):
    pairs = zip(expected, actual, strict=True)
    return max(np.linalg.norm(a - b) / np.linalg.norm(a) for a, b in pairs)


def assert_same(expected, actual):
    for a, b in zip(expected, actual, strict=True):
        np.testing.assert_array_equal(a, b)


def quantizers(qmodel):
    return {layer.name: layer for layer in layers_of(qmodel, Quantizer)}


def wrappers(qmodel):
    return {layer.name: layer for layer in layers_of(qmodel, KernelWrapper)}


def scales(qmodel):
    return np.array([float(quantizer.scale()) for quantizer in quantizers(qmodel).values()])


def traced_ops(model, x, training=False):
    return tf.function(lambda x: model(x, training=training)).get_concrete_function(x).graph.get_operations()


def reloaded(model, folder):
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras")


def once(*values, **options):
    """One case of a test whose other cases stand for it on the old TensorFlow."""
    return pytest.param(*values, marks=pytest.mark.once, **options)
