"""The quantized model is still the user's: each layer and nested model has its name, its output and `trainable`."""

import keras
import numpy as np
import pytest
from keras import layers

import qat_plugin as qat
from tests.support import assert_same, error, once, outputs, randomize, reloaded

X = np.random.default_rng(0).normal(size=(32, 5, 4)).astype("float32")
pytestmark = pytest.mark.filterwarnings("ignore:(Weights stay in float|export will refuse)")


class Residual(keras.Layer):
    def build(self, shape):
        self.dense = layers.Dense(shape[-1], "tanh", name="dense")
        self.dense.build(shape)

    def call(self, x):
        return x + self.dense(x)


def named_model():
    x = keras.Input((5, 4))
    inner = keras.Sequential([layers.Dense(4, "relu", name="a"), layers.BatchNormalization(name="norm")], name="inner")
    given = keras.Input((5, 4))
    backbone = keras.Model(given, layers.Dense(4, "sigmoid", name="last")(inner(given)) + given, name="backbone")
    y = backbone(layers.Conv1D(4, 1, activation="swish", name="swish")(x))
    y = layers.SeparableConv1D(4, 1, activation="relu", name="separable")(Residual(name="block")(y))
    y = layers.LayerNormalization(name="layer_norm")(layers.MultiHeadAttention(1, 4, name="attention")(y, y) + x)
    y = layers.TimeDistributed(layers.Dense(4, "tanh"), name="each")(layers.Activation("hard_silu", name="gated")(y))
    y = layers.Dense(4, "softmax", name="scores")(layers.GRU(4, name="gru")(y))
    return randomize(keras.Model(x, layers.Dense(3, "sigmoid", name="head")(y)))


def cut(model, names):
    """A nested model's `output` is that of its own graph, so the float model is cut at its call."""
    found = [model.get_layer(name) for name in names]
    is_nested = [type(layer).__name__ == "Functional" for layer in found]
    tensors = [
        x._inbound_nodes[-1].outputs[0] if nested else x.output for x, nested in zip(found, is_nested, strict=True)
    ]
    return outputs(keras.Model(model.input, tensors), X)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("target", ["onnxruntime", once("tensorrt"), once("litert")])
def test_a_cut_at_any_name_gives_what_the_float_layer_gave(target, tmp_path):
    model = named_model()
    names = [layer.name for layer in model.layers[1:]]
    expected = cut(model, names)
    qmodel = qat.quantize(model, target=target, calibration_data=X)
    other = "tensorrt" if target == "litert" else "litert"
    for each in qmodel, reloaded(qmodel, tmp_path), qat.quantize(qmodel, target=other, calibration_data=X):
        errors = {name: error([a], [b]) for name, a, b in zip(names, expected, cut(each, names), strict=True)}
        assert max(errors.values()) < 0.1, errors


@pytest.mark.parametrize("target", ["tensorrt", once("litert")])
def test_trainable_means_what_it_meant_for_every_name(target):
    model = named_model()
    qmodel = qat.quantize(model, target=target)

    def trained(each):
        return sum(np.prod(variable.shape) for variable in each.trainable_weights)

    for layer in filter(lambda layer: layer.weights, model.layers):
        for value in False, True:
            layer.trainable = qmodel.get_layer(layer.name).trainable = value
            assert (layer.name, trained(qmodel)) == (layer.name, trained(model))
            assert qmodel.get_layer(layer.name).trainable is value


def test_a_frozen_backbone_is_thawed_as_in_the_guide_to_transfer_learning(tmp_path):
    backbone = keras.Sequential([keras.Input((5, 4)), layers.Dense(4, "relu", name="a"), layers.Dense(4, name="b")])
    backbone.name, backbone.trainable, x = "backbone", False, keras.Input((5, 4))
    model = keras.Model(x, layers.Dense(2)(backbone(x, training=False)))
    qmodel = reloaded(qat.quantize(model, calibration_data=X), tmp_path)
    base = qmodel.get_layer("backbone")
    assert not base.trainable
    assert error(outputs(backbone, X), outputs(base, X)) < 0.04
    base.layers[1].trainable = True
    (base := qmodel.get_layer("backbone")).trainable = True
    assert all(layer.trainable for layer in qmodel.get_layer("backbone").layers)
    base.layers[0].trainable = False
    before = [base.get_layer(name).get_weights() for name in "ab"]
    qmodel.compile("sgd", "mse")
    qmodel.fit(X, X[..., :2])
    assert_same(before[0], base.get_layer("a").get_weights())
    assert not np.array_equal(before[1][0], base.get_layer("b").get_weights()[0])


def test_a_nested_model_lists_its_layers_as_it_did():
    model = named_model()
    base, original = qat.quantize(model, "w8").get_layer("backbone"), model.get_layer("backbone")
    assert [layer.name.removeprefix("backbone.") for layer in base.layers] == [layer.name for layer in original.layers]
    assert base.get_layer("inner").get_layer("norm").gamma.shape == (4,)
    assert base.count_params() == original.count_params()


@pytest.mark.once
def test_keras_distils_the_features_that_it_names():
    model = named_model()
    qmodel = qat.quantize(model, target="onnxruntime", calibration_data=X)
    loss = keras.distillation.FeatureDistillation(teacher_layer_name="scores", student_layer_name="scores")
    distiller = keras.distillation.Distiller(model, qmodel, loss)
    features = [
        extract(X)["scores"] for extract in (distiller._teacher_feature_extractor, distiller._student_feature_extractor)
    ]
    assert error(features[:1], features[1:]) < 0.05


@pytest.mark.once
def test_a_split_layer_can_be_used_again_with_its_activation(tmp_path):
    model = keras.Sequential([keras.Input((5, 4)), layers.Dense(3, "softmax", name="scores"), layers.Dense(2)])
    qmodel = qat.quantize(model, target="onnxruntime", calibration_data=X)
    scores, x = qmodel.get_layer("scores"), keras.Input((5, 4))
    assert scores.kernel is qmodel.layers[2].kernel
    for reused in scores, reloaded(keras.Model(x, scores(x, training=False)), tmp_path):
        assert error(outputs(model.get_layer("scores"), X), outputs(reused, X)) < 0.05


@pytest.mark.once
def test_a_nested_model_keeps_its_keys_through_a_clone_and_an_h5_file(tmp_path):
    given, x = {key: keras.Input((5, 4), name=key) for key in "ba"}, keras.Input((5, 4))
    pair = keras.Model(given, {"q": layers.Dense(2)(given["a"]), "p": layers.Dense(3)(given["b"])}, name="pair")
    model = keras.Model(x, layers.Concatenate()(list(pair({"a": x, "b": layers.ReLU()(x)}).values())))
    qmodel = qat.quantize(model, calibration_data=X)
    qmodel.save(tmp_path / "q.h5")
    for each in qmodel, keras.models.clone_model(qmodel), qat.load_model(tmp_path / "q.h5"):
        assert each.get_layer("pair").output_shape == {"p": (None, 5, 3), "q": (None, 5, 2)}
    x = {"a": X, "b": np.abs(X)}
    assert error(outputs(pair, x), outputs(qmodel.get_layer("pair"), x)) < 0.05
