"""Smoothing rescales a norm's result, so it must leave those alone that the user's own code can see."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import qat_plugin as qat
from tests.support import assert_same

X = np.random.default_rng(0).normal(size=(32, 6)).astype("float32")


class Plain(keras.Model):
    def __init__(self):
        super().__init__()
        self.stem, self.head = layers.Dense(16), layers.Dense(3)
        self.norm = layers.LayerNormalization(gamma_initializer=keras.initializers.Constant([30] * 2 + [1] * 14))

    def call(self, x):
        return self._classify(self.stem(x))

    def _classify(self, x):
        return self.head(self.norm(x))


class WithEncoder(Plain):
    def __init__(self):
        super().__init__()
        self.encoder = keras.Sequential([self.stem, self.norm])

    def call(self, x):
        return self.head(self.encoder(x))


class WithDecoder(Plain):
    def __init__(self):
        super().__init__()
        self.decoder = keras.Sequential([self.head])

    def call(self, x):
        return self.decoder(self.norm(self.stem(x)))


class WithFeatures(Plain):
    def features(self, x):
        return self._normalized(self.stem(x))

    def _normalized(self, x):
        return self.norm(x)


class WithOtherMethods(Plain):
    def probabilities(self, x):
        return ops.softmax(self(x))

    def first_features(self, x):
        return self.stem(x)


class WithAuxiliaryHead(Plain):
    def __init__(self):
        super().__init__()
        self.auxiliary = layers.Dense(3)

    def call(self, x, training=False):
        x = self.norm(self.stem(x))
        return self.head(x) + self.auxiliary(x) if training else self.head(x)


def stripped_and_original(cls):
    model = cls()
    model(X, training=True)
    return qat.strip(qat.quantize(model, calibration_data=X, keep_class=True)), model


@pytest.mark.parametrize("cls", [WithEncoder, WithDecoder, WithFeatures, WithAuxiliaryHead])
def test_a_norm_whose_result_is_seen_keeps_its_weights(cls):
    stripped, model = stripped_and_original(cls)
    assert_same(model.get_weights(), stripped.get_weights())


@pytest.mark.parametrize("cls", [Plain, WithOtherMethods])
def test_any_other_is_smoothed(cls):
    stripped, model = stripped_and_original(cls)
    assert stripped.norm.gamma.numpy().max() < model.norm.gamma.numpy().max()
