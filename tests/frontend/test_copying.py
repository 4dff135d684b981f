import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import qat_plugin as qat
from qat_plugin.frontend.copying import Copier
from tests.shapes import chain
from tests.support import assert_same, error, inputs_for, outputs, wrappers


class Encoder(keras.Layer):
    def __init__(self):
        super().__init__(name="encoder")
        self._self_attention_layer = layers.Dense(4, name="inner")
        self._self_weight = 0.5
        self.attend = functools.partial(self._self_attention_layer)

    def call(self, x):
        return self._self_attention_layer(x) * self._self_weight + self.attend(x)


class Scaled(keras.Model):
    def __init__(self, factor):
        x = keras.Input((6,))
        super().__init__(x, layers.Dense(4)(x), name="scaled")
        self.factor = factor

    def call(self, x):
        return super().call(x) * self.factor


@pytest.mark.parametrize("rules", [[], [qat.Rule("encoder", skip=True)]], ids=["opened", "skipped"])
def test_attributes_named_like_tensorflows_own_are_kept(rules):
    model = chain((6,), Encoder(), layers.Dense(2))
    x = inputs_for(model)
    qmodel = qat.quantize(model, "w8", rules=rules)
    assert ("encoder.inner" in wrappers(qmodel)) == (not rules)
    assert error(outputs(model, x), outputs(qmodel, x)) < 0.03


@pytest.mark.parametrize("make", [Encoder, lambda: Scaled(3.0)], ids=["layer", "functional subclass"])
def test_a_copy_computes_the_same_and_shares_nothing(make):
    original, x = make(), np.ones((2, 6), "float32")
    expected = outputs(original, x)
    tf.train.Checkpoint(original)
    twin = Copier()(original)
    original.set_weights([weight * 0 for weight in original.get_weights()])
    assert_same(expected, outputs(twin, x))
    tracked = {id(child) for child in tf.train.TrackableView(twin).descendants()}
    assert not tracked.intersection(map(id, original._flatten_layers()))
