"""An attribute that is set after `quantize` means what it means in the float model."""

import types

import keras
import numpy as np
import pytest
from keras import layers, ops

import qat_plugin as qat
from tests.support import error, outputs

X = np.random.default_rng(0).normal(size=(32, 6)).astype("float32")


class Net(keras.Model):
    shift = 0.0

    def __init__(self):
        super().__init__()
        self.stem, self.branch, self.head = layers.Dense(8, "relu"), layers.Dense(8), layers.Dense(3)
        self.norm = layers.BatchNormalization()
        self.temperature, self.options, self.factors = 1.0, types.SimpleNamespace(gain=1.0), [1.0]
        self.has_branch, self.gives_probabilities = True, False

    def call(self, x):
        x = self.norm(self.stem(x))
        x = self._scaled(self.head(x + self.branch(x) if self.has_branch else x))
        return ops.softmax(x) if self.gives_probabilities else x

    def _scaled(self, x):
        return x / self.temperature * self.options.gain * self.factors[0] + self.shift


@pytest.fixture
def pair():
    model = Net()
    model(X)
    return model, qat.quantize(model, calibration_data=X, keep_class=True)


CHANGES = {
    "number": lambda model: setattr(model, "temperature", 4.0),
    "of the class": lambda model: setattr(model, "shift", 4.0),
    "in an object": lambda model: setattr(model.options, "gain", 4.0),
    "in a list": lambda model: model.factors.__setitem__(0, 4.0),
    "another op": lambda model: setattr(model, "gives_probabilities", True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_model_and_what_is_made_of_it_follow(pair, change):
    for each in pair:
        CHANGES[change](each)
    model, qmodel = pair
    assert qat.compare(model, qmodel, X).output_error < 0.05
    assert error(outputs(model, X), outputs(qmodel, X)) < 0.05


def test_a_traced_step_follows(pair):
    model, qmodel = pair
    model.temperature = qmodel.temperature = 4.0
    assert error(outputs(model, X), [qmodel.predict(X)]) < 0.05
    model.temperature = qmodel.temperature = 0.5
    losses = []
    for each in pair:
        each.compile(keras.optimizers.SGD(0.0), "mse")
        each.norm.trainable = False
        losses.append(each.train_on_batch(X, X[:, :3]))
    np.testing.assert_allclose(*losses, rtol=0.05)


def test_a_number_reaches_a_stock_layer(pair):
    for each in pair:
        each.norm.momentum = 0.0
        each(X, training=True)
    assert error(*([each.norm.moving_mean.numpy()] for each in pair)) < 0.05


@pytest.mark.parametrize(("name", "value"), [("has_branch", False), ("activation", keras.activations.linear)])
def test_one_that_needs_other_quantizers_is_refused_until_it_is_set_back(pair, name, value):
    model, qmodel = pair
    owner = qmodel.stem if name == "activation" else qmodel
    before = getattr(owner, name)
    setattr(owner, name, value)
    for use in qat.summary, lambda qmodel: qmodel(X):
        with pytest.raises(qat.QATError, match=rf"{name} of .* changed after quantize.*strip\(qmodel\)"):
            use(qmodel)
    setattr(owner, name, before)
    assert error(outputs(model, X), outputs(qmodel, X)) < 0.05
