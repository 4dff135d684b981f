"""Calls without a row in the table reach LiteRT in integers where their own trace is made of known ops."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import qat_plugin as qat
from tests.blocks import functional, register
from tests.exporting.shipping import shipped, side_by_side
from tests.support import assert_same, calibrated, error, inputs_for, outputs, randomize, reloaded, wrappers

IMAGE = (4, 4, 4)
KERNEL = np.linspace(-1, 2, 32, dtype="float32").reshape(2, 2, 4, 2)


@register
class Mish(keras.Layer):
    def call(self, x):
        return x * tf.tanh(tf.nn.softplus(x))


@register
class DropPath(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.seeds = keras.random.SeedGenerator(0)

    def call(self, x, training=None):
        return 2 * x * ops.round(keras.random.uniform((ops.shape(x)[0], 1, 1, 1), seed=self.seeds)) if training else x


@register
class LayerScale(keras.Layer):
    def build(self, shape):
        self.factor = self.add_weight((shape[-1],), keras.initializers.RandomUniform(0.5, 2))

    def call(self, x):
        return x * self.factor


@register
class Shuffling(keras.Layer):
    """It stays a block, with unknown calls inside."""

    def build(self, shape):
        self.dense, self.mish, self.shift = layers.Dense(8), Mish(), self.add_weight((4,), "ones")

    def call(self, x):
        return ops.glu(self.mish(self.dense(x))) + self.shift


USUAL = {
    "lambda": lambda x: layers.Lambda(lambda y: tf.split(y, 2, axis=-1)[1] * 0.5, output_shape=(4, 4, 2))(x),
    "mish": lambda x: Mish()(x),
    "drop path": lambda x: DropPath()(x),
    "layer scale": lambda x: LayerScale()(x),
    "constant kernel": lambda x: ops.conv(x, KERNEL),
    "in a block": lambda x: Shuffling()(x),
}
OTHERS = {
    "pipeline": lambda x: layers.Pipeline([layers.Rescaling(0.5), layers.RandomFlip()])(x),
    "spectral norm": lambda x: layers.SpectralNormalization(layers.Dense(4))(x),
    "grouped queries": lambda x: layers.GroupQueryAttention(4, 2, 1)(x[:, 0], x[:, 1]),
    "additive attention": lambda x: layers.AdditiveAttention()([x[:, 0], x[:, 1]]),
    "attention": lambda x: ops.dot_product_attention(x, x, x),
    "depthwise": lambda x: ops.depthwise_conv(x, KERNEL),
    "tensordot": lambda x: ops.tensordot(x, KERNEL[0, 0], 1),
    "patches": lambda x: ops.image.extract_patches(x, 2),
    "difference": lambda x: ops.diff(x),
    "product": lambda x: ops.prod(ops.tanh(x), -1),
    "quotient": lambda x: ops.divide_no_nan(x, ops.sigmoid(x) + 1),
}


def between_kernels(calls):
    branches = {name: lambda x, f=f: layers.Dense(4)(f(layers.Dense(4)(x))) for name, f in calls.items()}
    return randomize(side_by_side({name.replace(" ", "_"): f for name, f in branches.items()}, IMAGE))


@pytest.mark.parametrize("calls", [USUAL, pytest.param(OTHERS, marks=pytest.mark.slow)], ids=["usual", "others"])
def test_they_are_integer(calls, tmp_path):
    model = between_kernels(calls)
    x = inputs_for(model, 64)
    qmodel, report = shipped(model, "litert", tmp_path, x, limit=0.08)
    assert not report.float_layers
    assert_same(outputs(qmodel, x), outputs(reloaded(qmodel, tmp_path), x))
    assert error(outputs(model, x), outputs(qat.strip(qmodel), x)) < 1e-5


def test_what_works_only_in_training_still_does():
    qmodel, x = calibrated(functional(IMAGE, layers.Dense(4), DropPath(name="drop"), layers.Dense(4)), target="litert")
    assert error(outputs(qmodel, x), outputs(qmodel, x, training=True)) > 0.5
    assert type(qat.strip(qmodel).get_layer("drop")) is DropPath


def test_a_constant_is_rounded_only_between_kernels_and_does_not_train():
    x = keras.Input(IMAGE)
    y = ops.conv(layers.Dense(4, name="a")(ops.matmul(x, np.eye(4, dtype="float32"))), KERNEL)
    qmodel, _ = calibrated(keras.Model(x, layers.Dense(2, name="b")(y)), target="litert")
    assert [wrapper.trainable for wrapper in wrappers(qmodel).values()] == [True, False, True]


def test_they_are_opened_on_the_move_to_litert(tmp_path):
    qmodel, x = calibrated(functional(IMAGE, layers.Dense(4), Mish(), LayerScale(), layers.Dense(4)))
    moved = qat.quantize(qmodel, target="litert", calibration_data=x)
    assert not qat.export(moved, tmp_path / "file", format="litert").float_layers


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("target", ["tensorrt", "onnxruntime"])
def test_kernels_inside_a_stock_layer_are_quantized_for_every_target(target, tmp_path):
    model = between_kernels({name: OTHERS[name] for name in ("spectral norm", "grouped queries")})
    assert len(shipped(model, target, tmp_path)[1].integer_layers) == 4 + 1 + 4
