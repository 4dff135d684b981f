"""Keras declares some dtypes and shapes wrongly. A file must follow what the calls really return."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import qat_plugin as qat
from tests.exporting.runtimes import export_for, run_every_way
from tests.shapes import chain
from tests.support import error, outputs

pytestmark = [pytest.mark.once, pytest.mark.allow_minor_warnings]


class EveryOther(keras.Layer):
    supports_masking = True

    def call(self, x):
        return x[:, ::2]

    def compute_output_shape(self, shape):
        return shape


class Logged(layers.Dense):
    def load_own_variables(self, store):
        super().load_own_variables(store)


def cropped_bytes():
    to_float = layers.Lambda(lambda x: tf.image.convert_image_dtype(tf.cast(x, tf.uint8), tf.float32))
    return chain((4, 4, 3), layers.Cropping2D(1), to_float, layers.Conv2D(2, 1), dtype="uint8")


def joined_positions():
    return chain((3, 4), layers.Dense(4), lambda x: layers.Concatenate()([ops.argmax(x, -1)] * 2))


def fixed_length_behind_attention():
    return chain((6, 4), lambda x: layers.MultiHeadAttention(2, 2)(x, x), layers.LayerNormalization(axis=(1, 2)))


def a_masked_layer_that_misstates_its_shape():
    return chain((6, 4), layers.Masking(), EveryOther(), layers.Conv1D(2, 2, 2, "same"))


def widening_constants():
    return chain((4,), layers.Dense(1), layers.Rescaling(np.float32([1, 2, 3])), layers.Flatten())


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    "build", [cropped_bytes, joined_positions, a_masked_layer_that_misstates_its_shape, widening_constants]
)
def test_the_file_follows_the_trace(build, tmp_path):
    model = build()
    x = np.random.default_rng(0).uniform(0, 200, (8, *model.input_shape[1:])).astype(model.input.dtype)
    qmodel = qat.quantize(model, calibration_data=x)
    export_for("tensorrt", qmodel, tmp_path / "file")
    (found,) = run_every_way("tensorrt", tmp_path / "file", x)[0]
    assert found.dtype == np.asarray(qmodel(x)).dtype
    assert error(outputs(qmodel, x), [found]) < 0.005


def test_a_sequence_keeps_its_length_behind_attention(tmp_path):
    x = np.random.default_rng(0).normal(size=(8, 6, 4)).astype("float32")
    qmodel = qat.quantize(fixed_length_behind_attention(), calibration_data=x)
    assert export_for("tensorrt", qmodel, tmp_path / "file", validation_data=x).relative_error < 0.01


def test_a_subclass_that_computes_the_same_is_integer_in_litert(tmp_path):
    qmodel = qat.quantize(chain((4,), Logged(3, name="own")), target="litert", calibration_data=np.ones((2, 4)))
    assert export_for("litert", qmodel, tmp_path / "file").integer_layers == ["own"]
