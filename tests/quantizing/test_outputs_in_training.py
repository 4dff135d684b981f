"""A model that returns other outputs in training keeps them."""

import keras
import numpy as np
import pytest
from keras import layers

import qat_plugin as qat
from tests.support import error, outputs

X = np.random.default_rng(0).normal(size=(32, 6)).astype("float32")
IN_TRAINING = {
    "a head first": lambda model, features, scores: (model.auxiliary(features), scores),
    "features": lambda model, features, scores: (features, scores),
    "a dict": lambda model, features, scores: {"scores": scores},
}


@pytest.mark.allow_minor_warnings
@pytest.mark.parametrize("case", IN_TRAINING)
def test_it_keeps_its_class(case):
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.stem, self.auxiliary, self.head = layers.Dense(8, "relu"), layers.Dense(3), layers.Dense(3)

        def call(self, x, training=False):
            scores = self.head(features := self.stem(x))
            return IN_TRAINING[case](self, features, scores) if training else scores

    (model := Net())(X, training=True)
    flat = qat.quantize(model, calibration_data=X, keep_class=False)
    assert error(outputs(model, X), outputs(flat, X)) < 0.05
    qmodel = qat.quantize(model, calibration_data=X)
    for training in False, True:
        keras.tree.assert_same_structure(model(X, training=training), qmodel(X, training=training))
        assert error(outputs(model, X, training), outputs(qmodel, X, training)) < 0.05
