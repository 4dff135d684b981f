"""A layer that kept code calls several times has a range for each call."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import qat_plugin as qat
from tests.blocks import register
from tests.exporting.shipping import FORMATS
from tests.support import assert_same, error, once, outputs, reloaded, scales

X = np.random.default_rng(0).normal(size=(64, 8)).astype("float32")
pytestmark = pytest.mark.filterwarnings("ignore:Weights stay in float")


@register
class Twice(keras.Model):
    """`extra` is something that only the model's own code can do."""

    def __init__(self, extra=None, **kwargs):
        super().__init__(**kwargs)
        self.extra, self.shared = extra, keras.Sequential([layers.Dense(8), layers.Dense(8)])

    def call(self, x, training=False):
        if self.extra == "unread call" or (self.extra == "call in training" and training):
            self.add_loss(1e-9 * ops.mean(self.shared(x)))
        small = self.shared(x)
        large = self.shared(100 * x)
        if self.extra == "loss":
            self.add_loss(1e-9 * tf.reduce_mean(small))
        # In another order than they were computed.
        return large, small

    def get_config(self):
        return {**super().get_config(), "extra": self.extra}


def built(model):
    model(X)
    return model


@register
class Block(keras.Layer):
    def build(self, shape):
        self.dense, self.factor = layers.Dense(8), self.add_weight((), "ones")
        self.dense.build(shape)

    def call(self, x):
        return self.dense(x * self.factor)


def with_a_block_called_twice():
    x, block = keras.Input((8,)), Block(name="block")
    return keras.Model(x, [block(100 * x), block(x)])


def quantized(case, **options):
    model = with_a_block_called_twice() if case == "block" else built(Twice(case))
    return model, qat.quantize(model, calibration_data=X, keep_class=case != "block", **options)


def train(qmodel, model):
    qmodel.compile(keras.optimizers.SGD(0.0), "mse")
    qmodel.fit(X, keras.tree.pack_sequence_as(model(X), outputs(model, X)), batch_size=32, epochs=20)


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("case", [None, "block", "loss", once("unread call")])
def test_small_and_large_values_both_stay_accurate(case, tmp_path):
    model, qmodel = quantized(case)
    assert error(outputs(model, X), outputs(qmodel, X)) < 0.04
    if case != "unread call":
        train(qmodel, model)
    trained = outputs(qmodel, X)
    assert error(outputs(model, X), trained) < 0.04
    assert error(trained, outputs(qat.freeze(qmodel), X)) < 1e-3
    assert_same(trained, outputs(reloaded(qmodel, tmp_path), X))
    qmodel.save_weights(path := tmp_path / "q.weights.h5")
    fresh = quantized(case)[1]
    fresh.load_weights(path)
    assert_same(trained, outputs(fresh, X))
    assert error(outputs(model, X), outputs(qat.strip(qmodel), X)) < 1e-5


@pytest.mark.once
@pytest.mark.slow
@pytest.mark.parametrize("case", [None, "block"])
def test_it_ships_for_another_target(case, tmp_path):
    model, qmodel = quantized(case)
    moved = qat.quantize(qmodel, target="litert", calibration_data=X)
    assert error(outputs(model, X), outputs(moved, X)) < 0.04
    report = qat.export(moved, tmp_path / "file", format=FORMATS["litert"], validation_data=X)
    assert len(report.integer_layers) == (2 if case else 4)


def test_a_call_from_elsewhere_is_clipped_by_neither_range(tmp_path):
    model, qmodel = quantized(None)
    for alone in qmodel.shared, qat.freeze(qmodel.shared), reloaded(qmodel.shared, tmp_path):
        assert error(outputs(model.shared, 100 * X), outputs(alone, 100 * X)) < 0.04


@pytest.mark.once
@pytest.mark.parametrize("case", ["own step", "call in training"])
def test_calls_that_cannot_be_told_apart_give_every_call_a_range(case):
    class OwnStep(Twice):
        def train_step(self, data):
            self.shared(100 * data[0])
            return {}

    model = built(OwnStep() if case == "own step" else Twice(case))
    qmodel = qat.quantize(model, keep_class=True)
    before = scales(qmodel)
    train(qmodel, model)
    assert (scales(qmodel) != before).all()
    assert error(outputs(model, X)[:1], outputs(qmodel, X)[:1]) < 0.2


@pytest.mark.once
def test_a_model_without_a_call_needs_no_range_for_a_call_that_it_never_makes():
    class Trainer(keras.Model):
        def __init__(self):
            super().__init__()
            self.pair = built(Twice())
            self.encoder = self.pair.shared

    model = Trainer()
    qmodel = qat.quantize(model, calibration_data=X)
    assert error(outputs(model.pair, X), outputs(qmodel.pair, X)) < 0.04
    assert error(outputs(model.encoder, 100 * X), outputs(qmodel.encoder, 100 * X)) < 0.04


@pytest.mark.once
def test_the_count_of_a_loop_can_be_set_later():
    class Loop(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense, self.count = layers.Dense(8, "tanh"), 3

        def call(self, x):
            for _ in range(self.count):
                x = self.dense(x)
            return x

    model = built(Loop())
    qmodel = qat.quantize(model, calibration_data=X, keep_class=True)
    for model.count in 2, 4:
        qmodel.count = model.count
        assert error(outputs(model, X), outputs(qmodel, X)) < 0.08
        assert error(outputs(qmodel, X), outputs(qat.freeze(qmodel), X)) < 1e-3


def with_calls_to_tell_apart(inner):
    x = keras.Input((8,))
    small = inner(x)
    # These ops have quantizers, and no layer to hold them.
    large = inner(ops.relu(small) * 100 + small)
    return keras.Model(x, [layers.Dense(2, name="small")(small), layers.Dense(2, name="large")(large)])


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("inner", "target"),
    [
        (lambda: layers.Dense(8), "litert"),
        once(lambda: keras.Sequential([keras.Input((8,)), layers.Dense(8)]), "tensorrt"),
        once(Block, "onnxruntime"),
    ],
)
def test_a_model_that_is_cut_from_a_kept_one_gives_what_that_gives(inner, target, tmp_path):
    model = with_calls_to_tell_apart(inner())
    qmodel = qat.quantize(model, calibration_data=X, keep_class=True, target=target)
    expected = outputs(qmodel, X)
    assert error(outputs(model, X), expected) < 0.04
    for kept in qmodel, reloaded(qmodel, tmp_path):
        for name, own in zip(["small", "large"], expected, strict=True):
            assert_same([own], outputs(keras.Model(kept.input, kept.get_layer(name).output), X))
    cut = keras.Model(qmodel.input, qmodel.output)
    assert error(expected, cut.predict_on_batch(X)) < 1e-3
    assert error(expected, outputs(qat.freeze(cut), X)) < 1e-3
    qat.export(cut, tmp_path / "file", format=FORMATS[target], validation_data=X)
    assert error(outputs(model, X), outputs(qat.strip(cut), X)) < 1e-5
    with pytest.raises(qat.QATError, match="would lose its quantizers"):
        cut.save(tmp_path / "cut.keras")
    qat.strip(cut).save(tmp_path / "cut.keras")
    cut.save_weights(tmp_path / "cut.weights.h5")
    fresh = qat.quantize(model, keep_class=True, target=target)
    keras.Model(fresh.input, fresh.output).load_weights(tmp_path / "cut.weights.h5")
    assert_same(expected, outputs(fresh, X))
    # In training too, each call moves its own range.
    kept(2 * X, training=True), cut(2 * X, training=True)
    assert error(outputs(kept, X), outputs(cut, X)) < 1e-6 < error(expected, outputs(cut, X))
