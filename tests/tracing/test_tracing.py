import inspect
import sys

import keras
import numpy as np
import pytest
from keras import layers

import qat_plugin as qat
from tests.shapes import backbone, chain, masked_attention, tied_autoencoder, two_dimensional
from tests.support import assert_same, calibrated, error, inputs_for, outputs, reloaded, residual_net, scales, wrappers

pytestmark = pytest.mark.allow_minor_warnings


def test_the_callers_model_is_untouched():
    model = residual_net()
    config, nodes = model.to_json(), [len(layer._inbound_nodes) for layer in model.layers]
    qmodel, _ = calibrated(model)
    assert model.to_json() == config
    assert [len(layer._inbound_nodes) for layer in model.layers] == nodes
    assert not {id(v) for v in model.variables} & {id(v) for v in qmodel.variables}
    assert isinstance(qmodel, type(model))


@pytest.mark.parametrize("through_a_file", [False, True])
def test_training_false_holds_for_the_backbone_and_for_nothing_after_it(through_a_file, tmp_path):
    images = keras.Input((6, 6, 3))
    x = layers.BatchNormalization(name="bn")(layers.Conv2D(4, 1)(backbone()(images, training=False)))
    qmodel, x = calibrated(keras.Model(images, layers.Dense(2)(x)))
    qmodel = reloaded(qmodel, tmp_path) if through_a_file else qmodel
    before = scales(qmodel)
    qmodel(x * 2, training=True)
    assert not qmodel.get_layer("backbone.bn").layer.moving_mean.numpy().any()
    assert qmodel.get_layer("bn").moving_mean.numpy().any()
    assert (scales(qmodel) != before).all()


def test_dropout_follows_the_mode():
    qmodel, x = calibrated(chain((8,), layers.Dense(8), layers.Dropout(0.5), layers.Dense(2)))
    assert error(outputs(qmodel, x), outputs(qmodel, x, training=True)) > 0.3


def test_losses_keyed_by_output_name_survive_nesting_and_output_quantizers(tmp_path):
    inputs = keras.Input((4,))
    head = keras.Sequential([layers.Dense(2)], name="kind")
    model = keras.Model(inputs, [head(inputs), layers.Dense(3, name="box")(inputs)])
    qmodel, x = calibrated(model, qat.Scheme(quantize_output=True))
    qmodel = reloaded(qmodel, tmp_path)
    qmodel.compile("sgd", {"kind": "mse", "box": "mae"})
    logs = qmodel.evaluate(x, [np.zeros((16, 2)), np.zeros((16, 3))], return_dict=True, verbose=0)
    assert {"kind_loss", "box_loss"} <= set(logs)
    assert qat.freeze(qmodel).output_names == ["kind", "box"]
    assert isinstance(qat.strip(qmodel).get_layer("box"), layers.Dense)


def test_tied_weights_stay_tied(tmp_path):
    qmodel, _ = calibrated(tied_autoencoder(), rules=[qat.Rule("decoder", skip=True)])
    for model in (qmodel, reloaded(qmodel, tmp_path)):
        assert model.get_layer("decoder").tied.kernel is model.get_layer("encoder").kernel


def test_state_that_no_config_holds_is_copied():
    class Closing(keras.Layer):
        def __init__(self, unsaved):
            super().__init__()
            self.gain = self.add_weight(shape=(), initializer="ones")
            self.apply = lambda x: x * self.gain + unsaved.sum()

        def call(self, x):
            return self.apply(x)

    normalization, offset = layers.Normalization(), 3.0
    normalization.adapt(np.random.default_rng(0).normal(5, 2, (50, 4)))
    model = chain((4,), normalization, layers.Lambda(lambda x: x + offset), Closing(np.ones(2)), layers.Dense(2))
    qmodel, x = calibrated(model, "w8")
    expected = outputs(model, x)
    model.layers[3].gain.assign(100.0)
    assert error(expected, outputs(qmodel, x)) < 0.02


def test_a_nested_model_still_converts_its_inputs():
    pixels = keras.Input((6, 6), dtype="uint8")
    model = keras.Model(pixels, chain((6, 6, 1), layers.Conv2D(2, 3))(pixels[..., None]))
    qmodel, x = calibrated(model)
    assert error(outputs(model, x), outputs(qmodel, x)) < 0.02


@pytest.mark.parametrize("build", [residual_net, two_dimensional, masked_attention])
def test_strip_gives_back_the_same_architecture(build):
    model = build()
    stripped = qat.strip(qat.quantize(model))
    assert [(type(a), a.name) for a in stripped.layers] == [(type(a), a.name) for a in model.layers]
    assert_same(model.get_weights(), stripped.get_weights())


def test_a_quantized_model_can_be_cut_and_nested():
    qmodel, x = calibrated()
    assert keras.Model(qmodel.input, qmodel.get_layer("pool").output)(x).shape == (16, 8)
    served = keras.Sequential([keras.Input((8, 8, 3)), layers.Rescaling(0.5), qmodel])
    assert error(outputs(qmodel, x), outputs(qat.freeze(served), x * 2)) < 0.01


def test_depth_needs_no_stack():
    model = chain((2,), *(layers.Dense(2) for _ in range(120)))
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(tight := len(inspect.stack()) + 100)
    try:
        qmodel = qat.quantize(model)
        assert sys.getrecursionlimit() == tight
    finally:
        sys.setrecursionlimit(limit)
    assert len(wrappers(qmodel)) == 120


def test_a_sequential_model_built_by_a_call_takes_any_batch(tmp_path):
    model = keras.Sequential([layers.Dense(4), layers.Dense(2)])
    model(np.ones((5, 3), "float32"))
    x = inputs_for(model, 7)
    qmodel = qat.quantize(model, calibration_data=x)
    assert qat.export(qmodel, tmp_path / "m.onnx", format="onnx", validation_data=x).samples == 7


def test_defaults_that_keras_3_12_recorded_fix_no_mode():
    inputs = keras.Input((4, 4, 3))
    x = layers.Dropout(0.5, name="drop")(layers.RandomFlip()(inputs, training=True), training=False)
    qmodel, x = calibrated(keras.Model(inputs, layers.Dense(2)(x)))
    assert isinstance(qmodel.get_layer("drop"), layers.Dropout)
    assert_same(outputs(qmodel, x), outputs(qmodel, x))
    assert '"training"' not in qmodel.to_json()


def test_a_lambda_that_uses_a_global_layer_is_tied_to_its_copy():
    scope = {"ops": keras.ops, "encoder": layers.Dense(3, name="encoder")}
    decode = eval("lambda x: ops.matmul(x, ops.transpose(encoder.kernel))", scope)
    qmodel, x = calibrated(chain((4,), scope["encoder"], layers.Lambda(decode)))
    expected = outputs(qmodel, x)
    scope["encoder"].kernel.assign(np.zeros((4, 3)))
    assert_same(expected, outputs(qmodel, x))


def test_a_stateful_model_with_a_fixed_batch(tmp_path):
    inputs = keras.Input((3, 2), batch_size=4)
    qmodel, _ = calibrated(keras.Model(inputs, layers.Dense(2)(layers.GRU(2, stateful=True, name="gru")(inputs))))
    assert_same(qmodel.get_weights(), reloaded(qmodel, tmp_path).get_weights())
    assert qat.export(qmodel, tmp_path / "m", format="saved_model", batch_size=4).integer_layers


def test_strip_keeps_attention_frozen():
    model = masked_attention()
    model.trainable = False
    assert not qat.strip(qat.quantize(model)).trainable_weights
