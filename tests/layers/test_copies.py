"""A clone, a model from JSON and an `.h5` file are the model that they were made from."""

import keras
import pytest
from keras import layers

import qat_plugin as qat
from tests.shapes import chain, nested_twice_and_frozen, one_dimensional
from tests.support import assert_same, calibrated, error, once, outputs, randomize, reloaded, residual_net

pytestmark = pytest.mark.allow_minor_warnings

# At so few bits, a bias that is not rounded flips many integers.
COARSE = qat.Scheme(weight_bits=3, activation_bits=3)


def two_modes():
    stack = layers.Dense(4, name="dense"), layers.BatchNormalization(), layers.Dense(4, "swish", name="second")
    base = chain((4,), *stack)
    a, b = keras.Input((4,)), keras.Input((4,))
    return keras.Model([a, b], layers.Dense(2)(layers.Add()([base(a), base(b, training=False), a])))


def copies_of(qmodel, folder):
    for copy in keras.models.clone_model(qmodel), keras.models.model_from_json(qmodel.to_json()):
        copy.set_weights(qmodel.get_weights())
        yield copy
    qmodel.save(folder / "model.h5")
    yield qat.load_model(folder / "model.h5")


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("build", "scheme", "options"),
    [
        (residual_net, COARSE, {"target": "litert"}),
        once(residual_net, "w4a4", {"dtype_policy": "mixed_float16"}),
        once(nested_twice_and_frozen, COARSE, {"target": "onnxruntime"}),
        (two_modes, qat.Scheme(weight_bits=4, per_channel=False), {"target": "litert"}),
        once(one_dimensional, "w4", {}),
    ],
)
@pytest.mark.filterwarnings("ignore:Quantization damages")
def test_a_copy_computes_freezes_and_strips_the_same(build, scheme, options, tmp_path):
    qmodel, x = calibrated(randomize(build()), scheme, **options)
    expected, stripped = outputs(qmodel, x), sorted(layer.name for layer in qat.strip(qmodel).layers)
    for copy in copies_of(qmodel, tmp_path):
        assert type(copy) is type(qmodel)
        assert len(copy.weights) == len(qmodel.weights)
        assert_same(expected, outputs(copy, x))
        assert sorted(layer.name for layer in qat.strip(copy).layers) == stripped
    assert_same(outputs(qat.freeze(qmodel), x), outputs(qat.freeze(copy), x))


@pytest.mark.once
def test_so_does_a_copy_of_a_cut_or_a_frozen_model(tmp_path):
    qmodel, x = calibrated(scheme=COARSE, target="litert")
    for model in keras.Model(qmodel.input, qmodel.get_layer("relu.quant").output), qat.freeze(qmodel):
        for copy in *copies_of(model, tmp_path), reloaded(model, tmp_path):
            assert_same(outputs(model, x), outputs(copy, x))


@pytest.mark.once
def test_a_clone_reads_its_own_neighbours():
    qmodel, x = calibrated(scheme=COARSE, target="litert")
    clone = keras.models.clone_model(qmodel)
    clone.set_weights(qmodel.get_weights())
    randomize(clone, seed=1)
    assert error(outputs(qat.freeze(clone), x), outputs(clone, x)) < 1e-5
