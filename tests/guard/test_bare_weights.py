"""What calibration changed goes with a model's bare variables too: lists, state trees and TensorFlow checkpoints."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import qat_plugin as qat
from qat_plugin.layers.batch_norm import ScheduledBatchNorm
from qat_plugin.layers.lookup import layers_of
from tests.guard.models import mends, normal, off, outlier_token, quantized, tabular
from tests.guard.test_mending import on_raw_features
from tests.shapes import chain
from tests.support import assert_same, outputs

pytestmark = [pytest.mark.once, pytest.mark.allow_minor_warnings]


def by_list(source, fresh, folder):
    np.savez(folder / "weights.npz", *source.get_weights())
    with np.load(folder / "weights.npz") as arrays:
        fresh.set_weights(list(arrays.values()))


def by_average(source, fresh, folder):
    fresh.set_weights([(weight + weight) / 2 for weight in source.get_weights()])


def by_state_tree(source, fresh, folder):
    for model in source, fresh:
        model.compile("sgd", "mse")
    fresh.set_state_tree(source.get_state_tree("numpy_array"))


def by_checkpoint(source, fresh, folder):
    path = tf.train.Checkpoint(model=source).write(str(folder / "checkpoint"))
    tf.train.Checkpoint(model=fresh).read(path).assert_consumed()


def with_float_ends():
    model, _, x = tabular()
    return model, x


def around(qmodel):
    return keras.Sequential([keras.Input(qmodel.inputs[0].shape[1:]), qmodel])


@pytest.mark.parametrize(
    ("build", "scheme", "options"),
    [
        (outlier_token, "w8a8", {"target": "litert"}),
        (outlier_token, "w8a8", {"keep_class": True}),
        (on_raw_features, "w8", {}),
        (with_float_ends, "w8a8", {"target": "litert"}),
    ],
    ids=["16 bits", "float in a kept class", "a float kernel", "float ends"],
)
def test_a_fresh_model_gets_the_changes(build, scheme, options, tmp_path):
    model, x = build()
    qmodel = quantized(model, x, scheme, **options)[0]
    for copy in by_list, by_average, by_checkpoint, by_state_tree:
        fresh = qat.quantize(model, scheme, **options)
        assert len(qmodel.weights) == len(fresh.weights) + 1
        copy(qmodel, fresh, tmp_path)
        assert mends(fresh) == mends(qmodel)
        assert_same(outputs(qmodel, x), outputs(fresh, x))


def test_a_model_that_has_run_gains_and_loses_them():
    model, x = outlier_token()
    qmodel, other = quantized(model, x)[0], qat.quantize(model)
    other(x, training=True)
    unmended, damaged = other.get_weights(), other.predict(x, verbose=0)
    other.set_weights(qmodel.get_weights())
    np.testing.assert_allclose(other.predict(x, verbose=0), outputs(qmodel, x)[0], atol=1e-4)
    other.set_weights([0 * weight for weight in other.get_weights()])
    assert mends(other)
    other.set_weights(unmended)
    np.testing.assert_array_equal(other.predict(x, verbose=0), damaged)


def test_inside_another_model_a_list_is_refused_unless_it_fits(tmp_path):
    model, x = outlier_token()
    source, fresh = around(quantized(model, x)[0]), around(qat.quantize(model))
    with pytest.raises(ValueError, match="weight list of length"):
        by_list(source, fresh, tmp_path)
    by_checkpoint(source, fresh, tmp_path)
    assert_same(outputs(source, x), outputs(fresh, x))
    fresh.compile("sgd", "mse")
    fresh.fit(x, 2 * model(x), verbose=0)
    by_list(source, fresh, tmp_path)
    assert_same(outputs(source, x), outputs(fresh, x))


def test_weights_of_other_settings_are_refused():
    model, x = on_raw_features()
    weights = quantized(model, x, "w8")[0].get_weights()
    with pytest.raises(qat.QATError, match="rounds in other places"):
        qat.quantize(model, "w8", rules=[qat.Rule("first", skip=True)]).set_weights(weights)
    with pytest.raises(qat.QATError, match="settings that it was saved under"):
        qat.quantize(model).set_weights(weights)


@pytest.mark.parametrize(("saved", "own"), [("w8a8", None), (None, "w8a8")])
def test_seven_and_eight_bits_take_each_others_weights(saved, own):
    """The scales follow the kernel, so the model is the one that its own scheme gives."""
    model, x = chain((6,), layers.Dense(8, activation="relu"), layers.Dense(2)), normal(64, 6)
    fresh = qat.quantize(model, own, target="onnxruntime")
    fresh.set_weights(quantized(model, x, saved, target="onnxruntime")[0].get_weights())
    assert off(outputs(quantized(model, x, own, target="onnxruntime")[0], x)[0], outputs(fresh, x)[0]) < 0.03


def test_a_norm_forgets_the_levels_of_a_quantizer_that_is_mended(tmp_path):
    def levels(qmodel):
        return [norm.rounded_to for norm in layers_of(qmodel, ScheduledBatchNorm)]

    (model, x), scheme = outlier_token(), qat.Scheme(activation_bits=6)
    model.get_layer("gain").trainable = True
    qmodel, fresh = quantized(model, x, scheme)[0], qat.quantize(model, scheme)
    assert levels(fresh) != levels(qmodel) == [None]
    qmodel.save_weights(tmp_path / "m.weights.h5")
    fresh.load_weights(tmp_path / "m.weights.h5")
    assert levels(fresh) == [None]
