import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import qat_plugin as qat
from tests.shapes import Residual, backbone, chain
from tests.support import assert_same, error, inputs_for, outputs, wrappers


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


# Keras's own trace would get each of these wrong.
UNFAITHFUL = {
    "raw tf op": lambda self, x, _: tf.nn.relu(x),
    "add_loss": with_loss,
    "branch on the mode": lambda self, x, training: x * 2 if training else x,
    "constant from the mode": lambda self, x, training: x * (2 if training else 1),
    "inverted mode": lambda self, x, training: self.dropout(x, training=not training),
    "global noise": lambda self, x, _: x + keras.random.normal((4,)),
    "seeded noise": lambda self, x, _: x + keras.random.normal((4,), seed=self.seeds),
    "a layer's weight": lambda self, x, _: ops.matmul(x, self.dense.kernel),
    "a weight baked in": lambda self, x, _: x + self.dense.bias * 2,
    "own weight": lambda self, x, _: x * self.scale,
}


@pytest.mark.parametrize("case", UNFAITHFUL)
@pytest.mark.filterwarnings("ignore:export will refuse")
def test_a_block_that_cannot_be_taken_apart_computes_what_it_did(case):
    model = chain((4,), Block(UNFAITHFUL[case], own_weight=case == "own weight"), layers.Dense(2, name="head"))
    x, state = inputs_for(model, 2000), [variable.numpy() for variable in model.variables]
    qmodel = qat.quantize(model, "w8")
    assert_same(state, [variable.numpy() for variable in model.variables])
    assert sum(row.weight_bits == 8 for row in qat.summary(qmodel).rows) == 2 + (case == "a layer's weight")
    for each in model, qmodel:
        for variable in each.get_layer("block").weights:
            variable.assign(variable * 1.5 + 0.25)
    for training in (True, False):
        expected, actual = outputs(model, x, training), outputs(qmodel, x, training)
        if error(expected, outputs(model, x, training)):
            expected, actual = [expected[0].std(0)], [actual[0].std(0)]
        assert error(expected, actual) < 0.06
        assert len(qmodel.losses) == len(model.losses)


def test_a_traced_block_follows_the_mode():
    model = chain((6, 6, 4), Residual(4, name="block"))
    qmodel, x = qat.quantize(model, "w8"), inputs_for(model)
    assert list(wrappers(qmodel)) == ["block.conv0", "block.conv1"]
    assert error(outputs(model, x), outputs(model, x, training=True)) > 0.2
    model = chain((6, 6, 4), Residual(4))
    qmodel = qat.quantize(model, "w8")
    for training in (True, False):
        assert error(outputs(model, x, training), outputs(qmodel, x, training)) < 0.02


def test_a_block_that_handles_masks_still_gets_them():
    class Pool(keras.Layer):
        def __init__(self):
            super().__init__()
            self.dense, self.pool = layers.Dense(2), layers.GlobalAveragePooling1D()

        def call(self, x, mask=None):
            return self.dense(self.pool(x, mask=mask))

    model = chain((5, 3), layers.Masking(), Pool())
    x = inputs_for(model) * np.float32([1, 1, 0, 0, 0])[:, None]
    assert 0 < error(outputs(model, x), outputs(qat.quantize(model, calibration_data=x), x)) < 0.03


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


def test_a_subclassed_model_that_cannot_run_in_a_graph_is_explained():
    class Eager(keras.Model):
        def build(self, shape):
            self.dense = layers.Dense(2)

        def call(self, x):
            return self.dense(x.numpy())

    model = Eager()
    model(np.ones((1, 3), "float32"))
    with pytest.raises(qat.QATError, match=r"Eager.*numpy.*one by one"):
        qat.quantize(model)


def test_dropout_behind_if_training_is_traced():
    model = chain((4,), Block(lambda self, x, training: self.dropout(x) if training else x))
    qmodel, x = qat.quantize(model, "w8"), inputs_for(model)
    for training in (True, False):
        assert error(outputs(model, x, training), outputs(qmodel, x, training)) < 0.02
