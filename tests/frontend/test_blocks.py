import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import qat_plugin as qat
from tests.shapes import Residual, backbone, chain
from tests.support import error, inputs_for, outputs, wrappers


class Block(keras.Layer):
    def __init__(self, compute, own_weight=False):
        super().__init__(name="block")
        self.compute, self.dense, self.dropout = compute, layers.Dense(4), layers.Dropout(0.5)
        self.seeds = keras.random.SeedGenerator(1)
        self.scale = self.add_weight(shape=(4,), initializer="ones") if own_weight else 1

    def call(self, x, training=None):
        return self.compute(self, self.dense(x), training)


def with_loss(self, x, _):
    self.add_loss(ops.sum(x))
    return x


UNFAITHFUL = {
    "raw tf op": (lambda self, x, _: tf.nn.relu(x), "more than layers and keras.ops"),
    "add_loss": (with_loss, "add_loss"),
    "branch on the mode": (lambda self, x, training: x * 2 if training else x, "different calls"),
    "constant from the mode": (lambda self, x, training: x * (2 if training else 1), "other results in training"),
    "inverted mode": (lambda self, x, training: self.dropout(x, training=not training), "own making|other results"),
    "global noise": (lambda self, x, _: x + keras.random.normal((4,)), "random numbers"),
    "seeded noise": (lambda self, x, _: x + keras.random.normal((4,), seed=self.seeds), "random numbers"),
    "a layer's weight": (lambda self, x, _: ops.matmul(x, self.dense.kernel), "weights directly|other results"),
    "a weight baked in": (lambda self, x, _: x + self.dense.bias * 2, "other results"),
    "own weight": (lambda self, x, _: x * self.scale, "weights of its own"),
}


@pytest.mark.parametrize("case", UNFAITHFUL)
def test_a_block_that_cannot_be_traced_is_named_with_a_way_to_go_on(case):
    compute, reason = UNFAITHFUL[case]
    model = chain((4,), Block(compute, own_weight=case == "own weight"), layers.Dense(2, name="head"))
    state = [variable.numpy() for variable in model.variables]
    with pytest.raises(qat.QATError, match=rf"'block'.*({reason}).*Rule\('block', skip=True\)"):
        qat.quantize(model)
    for variable, before in zip(model.variables, state, strict=True):
        np.testing.assert_array_equal(variable, before)

    with pytest.warns(qat.QATWarning, match="block"):
        qmodel = qat.quantize(model, rules=[qat.Rule("block", skip=True)])
    assert {row.name: row.weight_bits for row in qat.summary(qmodel).rows if row.size_bytes} == {
        "block": None,
        "head": 8,
    }


def test_a_traced_block_follows_the_mode():
    model = chain((6, 6, 4), Residual(4, name="block"))
    qmodel, x = qat.quantize(model, "w8"), inputs_for(model)
    assert list(wrappers(qmodel)) == ["block.conv0", "block.conv1"]
    assert error(outputs(model, x), outputs(model, x, training=True)) > 0.2
    model = chain((6, 6, 4), Residual(4))
    qmodel = qat.quantize(model, "w8")
    for training in (True, False):
        assert error(outputs(model, x, training), outputs(qmodel, x, training)) < 0.02


def test_a_block_that_handles_masks_is_refused():
    class Pool(keras.Layer):
        def __init__(self):
            super().__init__()
            self.dense, self.pool = layers.Dense(2), layers.GlobalAveragePooling1D()

        def call(self, x, mask=None):
            return self.dense(self.pool(x, mask=mask))

    with pytest.raises(qat.QATError, match="handles Keras masks"):
        qat.quantize(chain((5, 3), layers.Masking(), Pool()))
    assert wrappers(qat.quantize(chain((5, 3), Pool())))


class Transfer(keras.Model):
    def __init__(self):
        super().__init__()
        self.base, self.norm, self.head = backbone(), layers.BatchNormalization(name="bn"), layers.Dense(2, name="head")

    def call(self, inputs, training=None):
        features = ops.mean(self.base(inputs["image"], training=False), (1, 2))
        return {"scores": self.head(self.norm(features, training=training))}


@pytest.mark.parametrize("with_data", [True, False])
def test_a_subclassed_model(with_data):
    model, x = Transfer(), {"image": np.random.default_rng(0).normal(size=(8, 6, 6, 3)).astype("float32")}
    expected = outputs(model, x)
    qmodel = qat.quantize(
        model, "w8a8" if with_data else "w8", calibration_data=iter([(x, None)]) if with_data else None
    )
    assert list(wrappers(qmodel)) == ["backbone.conv", "head"]
    assert list(qmodel(x)) == ["scores"]
    assert error(expected, outputs(qmodel, x)) < 0.03


def test_a_subclassed_model_that_cannot_be_traced_is_explained():
    class Raw(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(2)

        def call(self, x):
            return tf.nn.relu(self.dense(x))

        def train_step(self, data):
            raise NotImplementedError

    model = Raw()
    model(np.ones((1, 3), "float32"))
    with pytest.warns(qat.QATWarning, match="train_step"), pytest.raises(qat.QATError, match=r"Raw.*one by one"):
        qat.quantize(model)


def test_dropout_behind_if_training_is_traced():
    model = chain((4,), Block(lambda self, x, training: self.dropout(x) if training else x))
    qmodel, x = qat.quantize(model, "w8"), inputs_for(model)
    for training in (True, False):
        assert error(outputs(model, x, training), outputs(qmodel, x, training)) < 0.02
