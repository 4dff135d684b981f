"""Outputs in which damage can hide, outputs that only look damaged, and models that the guard must leave alone."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import qat_plugin as qat
from tests.guard.models import MEANS, SPREADS, alarm_of_int8_ends, alarms, mends, normal, quantized
from tests.shapes import chain

pytestmark = pytest.mark.once


@pytest.mark.parametrize(("activation", "bias"), [("softmax", [4.5, 0]), ("sigmoid", [4.5]), ("sigmoid", [-4.5])])
def test_a_rare_class_is_not_hidden_by_the_certain_one(activation, bias, tmp_path):
    head = layers.Dense(len(bias), activation=activation)
    model = chain((3,), layers.Normalization(mean=MEANS, variance=SPREADS**2), head)
    kernel = np.zeros((3, len(bias)))
    kernel[2, -1] = 1.2
    head.set_weights([kernel, np.float32(bias)])
    alarm = alarm_of_int8_ends(model, normal(512, 3) * SPREADS + MEANS, tmp_path)
    assert "leaves almost no levels for channels 1, 2" in alarm


@pytest.mark.parametrize(
    ("large", "small", "words"),
    [
        (4, {"units": 4, "activation": "relu", "bias_initializer": keras.initializers.Constant(-0.5)}, "channel"),
        (300, {"units": 1}, "in channel 300"),
    ],
)
def test_sparse_or_single_small_channels_count(large, small, words, tmp_path):
    x = keras.Input((8,))
    model = keras.Model(x, layers.Concatenate()([layers.Dense(large)(x) * 3000.0, layers.Dense(**small)(x)]))
    assert words in alarm_of_int8_ends(model, normal(256, 8), tmp_path).partition(". ")[0]


def test_a_ranking_raises_no_alarm(tmp_path):
    inputs, x = keras.Input((16,)), normal(64, 16)
    qmodel, alarm = quantized(keras.Model(inputs, ops.top_k(layers.Dense(1000)(inputs), 100)[1]), x)
    with alarms() as found:
        qat.export(qmodel, tmp_path / "model", format="saved_model", validation_data=x)
        qat.report(qmodel, x[:8])
    assert (alarm, found) == (None, [])


def test_a_model_that_groups_its_examples_gets_the_datas_own_batch(tmp_path):
    inputs, x = keras.Input((6,)), normal(1028, 6)
    model = keras.Model(inputs, layers.Dense(2)(ops.reshape(layers.Dense(4)(inputs), (-1, 16))))
    qmodel, alarm = quantized(model, x)
    assert alarm is None
    assert qat.export(qmodel, tmp_path / "model", format="saved_model", validation_data=x).samples == 1028


@pytest.mark.filterwarnings("ignore:Weights stay in float")
def test_a_stateful_layer_keeps_its_state():
    model = keras.Sequential(
        [keras.Input((5, 3), batch_size=4), layers.GRU(4, stateful=True, name="g"), layers.Dense(2)]
    )
    qmodel, _ = quantized(model, normal(16, 5, 3), "w8")
    assert not np.any(qmodel.get_layer("g").states[0].numpy())


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("activation", "black", "ending"),
    [
        ("tanh", -3.5, layers.Identity),
        ("tanh", 3.5, lambda: layers.Rescaling(127.5, 127.5)),
        ("sigmoid", -6.0, lambda: layers.Rescaling(255.0)),
    ],
)
def test_a_saturated_border_is_no_damage(activation, black, ending, tmp_path):
    last, is_border, x = layers.Dense(256, activation), np.arange(256) < 16, normal(64, 8)
    model = chain((8,), layers.Dense(16, "relu"), last, layers.Reshape((16, 16, 1)), ending())
    last.set_weights([normal(16, 256) * np.where(is_border, 0.06, 0.3), np.where(is_border, black, 0.0)])
    qmodel, alarm = quantized(model, x, target="litert")
    assert (alarm, mends(qmodel)) == (None, {})
    report = qat.export(qmodel, tmp_path / "model.tflite", format="litert", validation_data=x, int8_io=True)
    assert "Damage" not in report.details


class Stretched(keras.Layer):
    def build(self, shape):
        self.dense, self.factor, self.shift = layers.Dense(4, "tanh"), *(self.add_weight((4,), "ones") for _ in "ab")

    def call(self, x):
        return self.dense(x) * self.factor + self.shift


@pytest.mark.filterwarnings("ignore:Weights stay in float")
def test_a_bounded_output_that_weights_scale_and_shift():
    assert quantized(chain((6,), Stretched()), normal(16, 6))[1] is None
