import re

import keras
import numpy as np
import pytest
from keras import layers, ops

import qat_plugin as qat
from qat_plugin.exporting.stablehlo import file, table
from qat_plugin.ir import ops as ir
from tests.exporting import integer_models
from tests.shapes import chain
from tests.support import calibrated, dense_net, randomize


def export(qmodel, folder, **options):
    return qat.export(qmodel, folder / "model.mlir", format="stablehlo", **options)


def test_the_text_has_quantized_types_and_the_trained_integers(tmp_path):
    qmodel, _ = calibrated(
        chain((5, 5, 3), layers.Conv2D(4, 3, name="conv")), qat.Scheme(weight_bits=4), target="litert"
    )
    text = export(qmodel, tmp_path).path.read_text()
    qvalues, scales = integer_models.wrappers(qmodel)["conv"].qvalues_and_scales()
    pattern = r'"0x(\w+)"> : tensor<3x3x3x4xi8>.*quant.uniform<i8<-7:7>:f32:3, {(.*)}>'
    stored, stored_steps = re.search(pattern, text).groups()
    np.testing.assert_array_equal(np.frombuffer(bytes.fromhex(stored), np.int8), np.ravel(qvalues))
    np.testing.assert_array_equal(np.float32(stored_steps.split(", ")), np.ravel(scales))
    assert "@main(%arg0: tensor<1x5x5x3xf32>) -> (tensor<1x3x3x4xf32>)" in text
    assert re.search(r'convolution".* -> tensor<1x3x3x4x!quant.uniform<i32:f32:3', text)
    with pytest.raises(qat.QATError, match="verifier of StableHLO refuses"):
        file._verify(text.replace(":f32:3, {", ":f32:2, {"))


def others():
    x = inputs = keras.Input((6, 4))
    x = layers.PReLU(keras.initializers.Constant(0.2))(layers.Conv1D(4, 3, padding="causal", activation="swish")(x))
    x = layers.Permute((2, 1))(layers.Dense(4, "tanh")(layers.LeakyReLU(0.1)(x)))
    x = layers.Maximum()([x, layers.Dense(6)(x) - x])
    return keras.Model(inputs, [ops.sum(x, 1), layers.Dense(2, "sigmoid")(layers.GlobalMaxPooling1D()(x))])


@pytest.mark.once
@pytest.mark.allow_minor_warnings
@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("build", "scheme"),
    [
        (integer_models.convolutions, "w8a8"),
        (integer_models.hard_swish, "w4a4"),
        (integer_models.unlike_ranges, "w8a16"),
        (others, "w8a8"),
    ],
)
def test_iree_computes_the_models_integers(build, scheme, tmp_path):
    qmodel, x = calibrated(randomize(build()), scheme, target="litert")
    report = export(qmodel, tmp_path, validation_data=x, batch_size=2)
    assert report.details["Compared through"].startswith("IREE")
    assert "match" in report.details["Layer by layer"]
    assert report.relative_error < 0.02
    inner = [reason for reason in report.float_layers.values() if "round the output" not in reason]
    assert bool(inner) == (scheme == "w8a16")


@pytest.mark.once
def test_a_wrong_row_fails_the_check_and_a_missing_one_names_the_layer(tmp_path, monkeypatch):
    x = keras.Input((4,))
    qmodel, data = calibrated(keras.Model(x, layers.Dense(2)(layers.Dense(4)(x) + x)), target="litert")
    monkeypatch.setitem(table._ROWS, ir.Add, table._ROWS[ir.Subtract])
    with pytest.raises(qat.QATError, match="computes something else"):
        export(qmodel, tmp_path, validation_data=data)
    qmodel, _ = calibrated(chain((3, 3, 2), layers.Conv2DTranspose(2, 2, name="up")), target="litert")
    with pytest.raises(qat.QATError, match=r"none for 'up' \(Conv2DTranspose\)"):
        export(qmodel, tmp_path)
    with pytest.raises(qat.QATError, match='target="litert"'):
        export(calibrated(dense_net())[0], tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.once
def test_inputs_keep_their_types(tmp_path):
    x, flags = keras.Input((3,), name="x"), keras.Input((3,), dtype="bool", name="flags")
    model = keras.Model([x, flags], [layers.Dense(2)(x), layers.Reshape((3, 1))(flags)])
    data = [np.random.default_rng(0).normal(size=(4, 3)), np.ones((4, 3), bool)]
    report = export(qat.quantize(model, target="litert", calibration_data=data), tmp_path)
    assert "@main(%arg0: tensor<1x3xf32>, %arg1: tensor<1x3xi1>)" in report.path.read_text()
