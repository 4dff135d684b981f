import keras
import numpy as np
import pytest
from keras import layers, optimizers

import qat_plugin as qat
from qat_plugin.guard.simulation import is_trained
from tests.shapes import chain
from tests.support import outputs, quantizers, scales, throughout, wrappers

X = np.random.default_rng(0).normal(size=(256, 4)).astype("float32")


def identity(policy="float32"):
    dense = layers.Dense(4, kernel_initializer="identity", use_bias=False, trainable=False, name="a")
    model = chain((4,), dense, layers.Identity())
    return qat.quantize(model, throughout("w4a4"), calibration_data=X, dtype_policy=policy)


@pytest.mark.parametrize(
    ("optimizer", "policy"),
    [
        (lambda: optimizers.SGD(1.0, momentum=0.5), "float32"),
        (lambda: optimizers.Adam(5e-3), "float32"),
        (lambda: optimizers.Adam(5e-3), "mixed_float16"),
    ],
    ids=["sgd", "adam", "float16"],
)
def test_a_scale_that_clips_too_much_grows_to_the_best_one(optimizer, policy):
    qmodel = identity(policy)
    (quantizer,), (best,) = quantizers(qmodel).values(), scales(qmodel)
    quantizer.set_scale(best / 3)
    qmodel.compile(optimizer(), "mse")
    qmodel.fit(*[np.tile(X, (150, 1))] * 2, batch_size=256, shuffle=False, verbose=0)
    assert scales(qmodel)[0] == pytest.approx(best, rel=0.2)


@pytest.mark.parametrize("gain", [-1e30, 1e30])
def test_no_optimizer_can_make_a_scale_zero_or_infinite(gain):
    qmodel = identity("mixed_float16")
    for layer in (*quantizers(qmodel).values(), *wrappers(qmodel).values()):
        layer.gain.assign(keras.ops.full(layer.gain.shape, gain))
    every = np.append(scales(qmodel), wrappers(qmodel)["a"].qvalues_and_scales()[1])
    assert np.isfinite([*np.log(every), *outputs(qmodel, X)[0].ravel()]).all()


@pytest.mark.parametrize("calibrated", [True, False])
def test_chosen_integers_keep_their_scales_and_other_kernels_learn_theirs(calibrated):
    scheme = qat.Scheme(weight_bits=4, activation_bits=None, adaptive_rounding=True)
    model = chain((4,), layers.Dense(4, name="a"))
    qmodel = qat.quantize(model, scheme, calibration_data=X if calibrated else None)
    before = wrappers(qmodel)["a"].qvalues_and_scales()[1]
    assert not is_trained(wrappers(qmodel)["a"])
    qmodel.compile(optimizers.Lion(5e-3), "mse")
    qmodel.fit(X, X, verbose=0)
    drift = np.abs(wrappers(qmodel)["a"].qvalues_and_scales()[1] / before - 1).max()
    assert drift == 0 if calibrated else drift > 0.05
    assert is_trained(wrappers(qmodel)["a"])
