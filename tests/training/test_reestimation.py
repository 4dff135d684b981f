import keras
import numpy as np
import pytest
from keras import layers

import qat_plugin as qat
from qat_plugin.callbacks import QuantizationSchedule
from tests.shapes import chain
from tests.support import assert_same, once, throughout, wrappers

X = np.random.default_rng(0).normal(2, 3, (320, 6)).astype("float32")


def two_norms(scheme):
    stack = layers.Dense(4, name="a"), layers.BatchNormalization(name="first", momentum=0.999), layers.Dropout(0.5)
    model = chain((6,), *stack, layers.Dense(4, name="b"), layers.BatchNormalization(name="second"))
    return qat.quantize(model, throughout(scheme), calibration_data=X)


def test_the_statistics_become_those_of_the_rounded_model_and_nothing_else_moves():
    qmodel = two_norms("w4")
    others = [v for v in qmodel.weights if "moving" not in v.name]
    before = [v.numpy() for v in others]
    qat.reestimate_batch_norm(qmodel, X[np.argsort(X[:, 0])])
    exact = X @ np.multiply(*wrappers(qmodel)["a"].qvalues_and_scales())
    np.testing.assert_allclose(qmodel.get_layer("first").moving_mean, exact.mean(0), rtol=1e-4)
    np.testing.assert_allclose(qmodel.get_layer("first").moving_variance, exact.var(0), rtol=1e-4)
    # Neither dropout nor the sorted data may widen or narrow what the second one saw.
    second = qmodel.get_layer("second")
    np.testing.assert_allclose(
        second.moving_variance, keras.Model(qmodel.input, second.input)(X).numpy().var(0), rtol=0.25
    )
    assert_same(before, [v.numpy() for v in others])


def test_frozen_statistics_stay_and_masked_time_steps_do_not_count():
    stack = layers.Masking(), layers.BatchNormalization(name="live"), layers.Dense(2)
    qmodel = qat.quantize(chain((4, 2), *stack, layers.BatchNormalization(name="frozen", trainable=False)), "w8")
    x = np.zeros((32, 4, 2), "float32")
    x[:, 0] = X[:32, :2]
    qat.reestimate_batch_norm(qmodel, x)
    np.testing.assert_allclose(qmodel.get_layer("live").moving_mean, X[:32, :2].mean(0), rtol=1e-4)
    assert_same([np.zeros(2), np.ones(2)], qmodel.get_layer("frozen").get_weights()[2:])


def test_mistakes_change_nothing():
    with pytest.raises(qat.QATError, match="no batch norm that trains"):
        qat.reestimate_batch_norm(qat.quantize(chain((6,), layers.Dense(2)), "w8"), X)
    qmodel = two_norms("w4")
    before = qmodel.get_weights()
    with pytest.raises(qat.QATError, match="NaN or infinity at 'first'"):
        qat.reestimate_batch_norm(qmodel, [X[:32], X[:32] * 1e30])
    assert_same(before, qmodel.get_weights())


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("scheme", "options", "share"),
    [
        ("w4a4", {}, 1 - 0.9**40),
        once("w4a4", {"freeze_batch_norm": None}, 1 - 0.999**40),
        once("w8a8", {}, 1 - 0.9**40),
        once("w8a8", {"freeze_batch_norm": 0.5}, 1 - 0.9**20),
    ],
)
def test_the_schedule_forgets_old_statistics(scheme, options, share):
    qmodel = two_norms(scheme)
    qmodel.compile(keras.optimizers.SGD(0.0), "mse")
    x = np.tile(X, (40, 1))
    qmodel.fit(x, x[:, :4], batch_size=320, shuffle=False, verbose=0, callbacks=[QuantizationSchedule(**options)])
    mean = np.mean(qmodel.get_layer("a")(qmodel.layers[1](X)), axis=0)
    np.testing.assert_allclose(qmodel.get_layer("first").moving_mean, share * mean, rtol=0.02)
    assert qmodel.get_layer("first").momentum == 0.999
