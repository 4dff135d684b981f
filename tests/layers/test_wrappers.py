import json
import zipfile

import keras
import numpy as np
import pytest
from keras import layers

import qat_plugin as qat
from qat_plugin.versioning import FORMAT_VERSION
from tests.shapes import chain
from tests.support import (
    assert_same,
    calibrated,
    crossentropy,
    dense_net,
    outputs,
    randomize,
    reloaded,
    residual_net,
    throughout,
    traced_ops,
    wrappers,
)


def fake_quant_ops(qmodel, x, training, kind="FakeQuantWithMinMaxVarsPerChannel"):
    return [
        (op.get_attr("num_bits"), op.get_attr("narrow_range"), op.inputs[1].shape.num_elements())
        for op in traced_ops(qmodel, x, training)
        if op.type == kind
    ]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("bits", [8, 4])
def test_the_graph_holds_the_real_op_with_a_range_per_output_channel(bits, training):
    qmodel, x = calibrated(scheme=qat.Scheme(weight_bits=bits))
    # The depthwise layer has 8 channels and a multiplier of 2.
    assert fake_quant_ops(qmodel, x, training) == [(bits, True, channels) for channels in (8, 16, 8, 4)]


def test_rules_reach_the_ops_attributes():
    rules = [qat.Rule("a", narrow_range=False, weight_bits=4), qat.Rule("b", per_channel=False)]
    qmodel, x = calibrated(dense_net(), "w8", rules=rules)
    assert fake_quant_ops(qmodel, x, True) == [(4, False, 8)]
    assert fake_quant_ops(qmodel, x, True, "FakeQuantWithMinMaxVars") == [(8, True, 1)]


@pytest.mark.parametrize("scheme", ["w8", "w4"])
def test_a_wrapper_computes_what_the_stock_layer_does_on_dequantized_integers(scheme):
    model = randomize(residual_net())
    qmodel, x = calibrated(model, scheme)
    for name, wrapper in wrappers(qmodel).items():
        qvalues, scales = wrapper.qvalues_and_scales()
        assert np.abs(qvalues).max() == wrapper.qtype.high
        model.get_layer(name).kernel.assign(qvalues * scales)
    np.testing.assert_allclose(outputs(qmodel, x), outputs(model, x), atol=1e-5)


def test_regularizers_and_constraints_survive():
    traits = {"kernel_regularizer": "l2", "activity_regularizer": "l1", "kernel_constraint": "non_neg"}
    model = chain((6,), layers.Dense(8, name="a", **traits))
    qmodel, x = calibrated(model)
    model(x), qmodel(x)
    assert sorted(map(float, qmodel.losses)) == pytest.approx(sorted(map(float, model.losses)), rel=0.01)
    qmodel.compile("sgd", "mse")
    qmodel.train_on_batch(x, np.ones((16, 8)))
    assert qmodel.get_layer("a").kernel.numpy().min() == 0


@pytest.mark.parametrize("scheme", ["w8a8", "w4a4"])
def test_saving_is_exact_and_training_resumes(scheme, tmp_path):
    qmodel, x = calibrated(dense_net(), throughout(scheme))
    qmodel.compile("adam", crossentropy())
    labels = np.arange(16) % 3
    qmodel.train_on_batch(x, labels)
    twin = reloaded(qmodel, tmp_path)
    assert_same(outputs(qmodel, x), outputs(twin, x))
    qmodel.train_on_batch(x, labels), twin.train_on_batch(x, labels)
    assert_same(qmodel.get_weights(), twin.get_weights())


def test_weights_files_and_clones_carry_the_ranges(tmp_path):
    qmodel, x = calibrated(dense_net(), throughout("w4a4"))
    qmodel.save_weights(tmp_path / "q.weights.h5")
    fresh, clone = qat.quantize(dense_net(), throughout("w4a4")), keras.models.clone_model(qmodel)
    fresh.load_weights(tmp_path / "q.weights.h5")
    clone.set_weights(qmodel.get_weights())
    assert_same(outputs(qmodel, x) * 2, outputs(fresh, x) + outputs(clone, x))


def test_a_file_records_its_format_and_a_newer_one_is_refused(tmp_path):
    calibrated(dense_net())[0].save(tmp_path / "now.keras")
    with zipfile.ZipFile(tmp_path / "now.keras") as now, zipfile.ZipFile(tmp_path / "later.keras", "w") as later:
        config = json.loads(now.read("config.json"))
        for layer in config["config"]["layers"][1:]:
            assert layer["config"]["format_version"] == FORMAT_VERSION
            layer["config"]["format_version"] += 1
        for name in now.namelist():
            later.writestr(name, json.dumps(config) if name == "config.json" else now.read(name))
    with pytest.raises(qat.QATError, match="Upgrade qat-plugin"):
        qat.load_model(tmp_path / "later.keras")
