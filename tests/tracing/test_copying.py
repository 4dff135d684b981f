import collections
import dataclasses
import functools
import types

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import qat_plugin as qat
from qat_plugin.tracing.copying import Copier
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


@dataclasses.dataclass(frozen=True, slots=True)
class Stem:
    layer: keras.Layer

    def run(self, x):
        return self.layer(x)


class Routed(keras.Model):
    """Reaches its first layer through whatever `hold` makes of it."""

    def __init__(self, hold, reach):
        super().__init__()
        self.stem, self.head = layers.Dense(8), layers.Dense(3)
        self.held, self.reach = hold(self.stem), reach

    def call(self, x):
        return self.head(self.reach(self.held)(x))


def in_a_cycle(layer):
    parts = types.SimpleNamespace(inner=types.SimpleNamespace(stack=[layer]))
    parts.inner.outer = parts
    return parts


def in_a_closure(layer):
    stack = [layer]
    return lambda x: stack[0](x)


ROUTES = {
    "namespaces": (in_a_cycle, lambda parts: parts.inner.outer.inner.stack[0]),
    "dataclass": (Stem, lambda stem: stem.layer),
    "method": (lambda layer: Stem(layer).run, lambda run: run),
    "deque": (lambda layer: collections.deque([layer]), lambda queue: queue[0]),
    "closure": (in_a_closure, lambda function: function),
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_layer_that_a_plain_object_holds_is_the_copys_own(route):
    model, x = Routed(*ROUTES[route]), np.random.default_rng(0).normal(size=(16, 6)).astype("float32")
    expected = outputs(model, x)
    qmodel = qat.quantize(model, calibration_data=x, keep_class=True)
    assert_same(expected, outputs(model, x))
    model.set_weights([weight * 0 for weight in model.get_weights()])
    assert len(wrappers(qmodel)) == 2
    assert 0 < error(expected, outputs(qmodel, x)) < 0.03


def test_a_plain_object_without_layers_is_not_copied():
    layer = Encoder()
    layer.options = types.SimpleNamespace(width=4)
    assert Copier()(layer).options is layer.options


def test_a_layer_that_no_copy_can_reach_is_refused_with_the_cause():
    class Net(Routed):
        def call(self, x):
            return self.head(model.stem(x))

    model, x = Net(lambda _: None, None), np.ones((2, 6), "float32")
    model(x)
    with pytest.raises(qat.QATError, match="reach each layer through `self`"):
        qat.quantize(model, "w8", keep_class=True)
