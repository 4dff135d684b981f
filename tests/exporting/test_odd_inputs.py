"""Inputs that are not plain floats, and values that a file could get wrong without a word."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import qat_plugin as qat
from qat_plugin.exporting.litert.runtime import Runner
from tests.blocks import IMAGE, TokensAndPositions, functional
from tests.exporting.shipping import shipped
from tests.support import error

pytestmark = pytest.mark.once
RNG = np.random.default_rng(0)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("dtype", "first"),
    [
        ("uint8", lambda: [layers.RandomFlip(), layers.Rescaling(1 / 255)]),
        ("uint8", lambda: [layers.RandomFlip()]),
        ("int32", lambda: [layers.RandomFlip(), layers.Rescaling(1 / 255)]),
        ("uint8", lambda: [layers.Dropout(0.1), layers.Rescaling(1 / 255)]),
        ("uint8", lambda: [layers.Cropping2D(1), layers.Rescaling(1 / 255)]),
        ("uint8", lambda: [layers.UpSampling2D(), layers.Rescaling(1 / 255)]),
    ],
)
def test_integer_pixels_behind_a_layer_that_declares_floats(dtype, first, tmp_path):
    model, x = functional(IMAGE, *first(), layers.Conv2D(4, 3), dtype=dtype), RNG.integers(0, 256, (8, *IMAGE), dtype)
    qat.export(qat.quantize(model, calibration_data=x, target="litert"), tmp_path / "file", format="litert")
    assert error([model.predict(x)], Runner((tmp_path / "file").read_bytes()).run([x])) < 0.03


@pytest.mark.slow
@pytest.mark.parametrize("target", ["litert", "onnxruntime"])
def test_resized_bytes_pass_the_layer_check(target, tmp_path):
    model = functional(IMAGE, layers.Resizing(5, 6), layers.Rescaling(1 / 255), layers.Conv2D(4, 3), dtype="uint8")
    shipped(model, target, tmp_path, RNG.integers(0, 256, (8, *IMAGE), "uint8"))


def test_ids_beside_features_in_one_float_input(tmp_path):
    x = keras.Input((4,))
    y = layers.Embedding(900, 4, "he_normal")(ops.cast(x[:, 0], "int32")) + layers.Dense(4)(x[:, 1:])
    data = np.float32(np.c_[RNG.integers(0, 900, 32), RNG.normal(size=(32, 3))])
    shipped(keras.Model(x, layers.Dense(2)(y)), "litert", tmp_path, data)


@pytest.mark.slow
def test_a_mean_that_is_only_rounding_error_passes_the_layer_check(tmp_path):
    def standardized(x):
        mean, variance = ops.moments(x, [1, 2], keepdims=True)
        return (x - mean) * ops.rsqrt(variance + 1e-3)

    shipped(functional(IMAGE, layers.Conv2D(4, 3), standardized, layers.Conv2D(2, 1)), "litert", tmp_path)


@pytest.mark.slow
def test_blocks_that_hand_on_a_mask_are_integer(tmp_path):
    class Residual(keras.Layer):
        def __init__(self):
            super().__init__()
            self.dense, self.supports_masking = layers.Dense(8), True

        def call(self, x):
            return x + self.dense(x)

    stack = TokensAndPositions(), Residual(), layers.GlobalAveragePooling1D(), layers.Dense(2)
    assert len(shipped(functional((6,), *stack, dtype="int32"), "litert", tmp_path)[1].integer_layers) == 4
