"""Blocks that Keras's own trace cannot take apart are quantized where they stand."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf

import qat_plugin as qat
from qat_plugin.tracing.glue.fragments import Fragment
from tests import blocks
from tests.exporting.shipping import shipped
from tests.support import assert_same, calibrated, error, inputs_for, outputs, randomize, reloaded, scales, wrappers


def model_of(case):
    return randomize(blocks.MODELS[case][0]())


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("case", blocks.MODELS)
def test_a_block_trains_saves_and_strips(case, tmp_path):
    model = model_of(case)
    x, before = inputs_for(model), [variable.numpy() for variable in model.variables]
    qmodel = qat.quantize(model, calibration_data=x)
    assert len(wrappers(qmodel)) == blocks.MODELS[case][1]
    assert 0 < error(outputs(model, x), outputs(qmodel, x)) < 0.06
    assert error(outputs(model, x), outputs(qat.strip(qmodel), x)) < 1e-5

    kernels, ranges = [wrapper.kernel.numpy() for wrapper in wrappers(qmodel).values()], scales(qmodel)
    qmodel.compile(keras.optimizers.SGD(0.1), "mse")
    qmodel.fit(x, np.ones_like(outputs(model, x)[0]), batch_size=8, callbacks=[qat.callbacks.QuantizationSchedule()])
    assert not any(np.array_equal(a, b.kernel) for a, b in zip(kernels, wrappers(qmodel).values(), strict=True))
    assert (scales(qmodel) != ranges).any()
    assert_same(before, [variable.numpy() for variable in model.variables])

    trained = outputs(qmodel, x)
    assert_same(trained, outputs(reloaded(qmodel, tmp_path), x))
    assert error(trained, outputs(reloaded(qat.freeze(qmodel), tmp_path), x)) < 0.02
    qmodel.save_weights(tmp_path / "model.weights.h5")
    fresh = qat.quantize(model)
    fresh.load_weights(tmp_path / "model.weights.h5")
    assert_same(trained, outputs(fresh, x))


@pytest.mark.slow_after(2)
@pytest.mark.once
@pytest.mark.parametrize("target", ["litert", "onnxruntime", "tensorrt"])
@pytest.mark.parametrize("case", blocks.MODELS)
@pytest.mark.filterwarnings("ignore:export will refuse")
def test_a_block_ships(case, target, tmp_path):
    _, kernels, is_all_integer = blocks.MODELS[case]
    options = {"allow_fallback": True} if target == "litert" and not is_all_integer else {}
    _, report = shipped(model_of(case), target, tmp_path, **options)
    # TensorRT looks up in float, and each call of a layer is listed.
    tables = 2 * ((case, target) == ("masks", "tensorrt"))
    assert len({name.rstrip("_") for name in report.integer_layers}) == kernels - tables


def test_a_block_keeps_its_noise_and_its_loss():
    model = model_of("noise and a loss")
    qmodel, x = calibrated(model)
    assert error(outputs(qmodel, x, True), outputs(qmodel, x, True)) > 0.05
    assert_same(outputs(qmodel, x), outputs(qmodel, x))
    model(x)
    np.testing.assert_allclose(qmodel.losses, model.losses, rtol=0.02)


def test_a_tied_kernel_stays_one_variable():
    qmodel, _ = calibrated(model_of("tied kernel"))
    assert len({id(wrapper.kernel) for wrapper in wrappers(qmodel).values()}) == 2


def test_rules_and_the_summary_name_layers_by_their_paths():
    with pytest.warns(qat.QATWarning, match="block.separable"):
        qmodel, _ = calibrated(model_of("shared layer"), rules=[qat.Rule("block.separable", skip=True)])
    bits = {row.name: row.weight_bits for row in qat.summary(qmodel).rows if row.size_bytes}
    assert bits == {"block.separable": None, "block.shared": 8, "head": 8}


def test_a_block_moves_to_another_target():
    qmodel, x = calibrated(model_of("tf functions"))
    moved = qat.quantize(qmodel, target="litert", calibration_data=x)
    assert error(outputs(qmodel, x), outputs(moved, x)) < 0.06


def test_a_block_that_cannot_run_in_a_graph_stays_in_float_with_its_reason():
    class Eager(keras.Layer):
        def build(self, shape):
            self.dense = keras.layers.Dense(6)
            self.dense.build(shape)

        def compute_output_shape(self, shape):
            return shape

        def call(self, x):
            return self.dense(x) * float(x.numpy().std() > 0)

    with (
        pytest.warns(qat.QATWarning, match="export will refuse this model. The model cannot be traced"),
        pytest.warns(qat.QATWarning, match=r"eager \(Eager cannot be opened, because .*numpy"),
    ):
        qmodel = qat.quantize(blocks.functional((6,), Eager(name="eager"), blocks.head()), "w8")
    assert list(wrappers(qmodel)) == ["head"]


@pytest.mark.once
@pytest.mark.slow_after(1)
@pytest.mark.parametrize("case", blocks.MODELS)
def test_a_block_trains_in_float16_for_litert_and_has_a_report(case):
    model, is_all_integer = model_of(case), blocks.MODELS[case][2]
    with contextlib.nullcontext() if is_all_integer else pytest.warns(qat.QATWarning, match="export will refuse"):
        qmodel, x = calibrated(model, target="litert", dtype_policy="mixed_float16")
    assert error(outputs(model, x), outputs(qmodel, x)) < 0.06
    assert qat.compare(model, qmodel, x).output_error < 0.06
    qmodel.compile("sgd", "mse")
    assert np.isfinite(qmodel.train_on_batch(x, outputs(model, x)[0]))


@pytest.mark.once
def test_frozen_glue_that_could_reach_files_is_not_loaded():
    graph = tf.compat.v1.GraphDef(node=[{"name": "read", "op": "ReadFile"}])
    config = Fragment(graph.SerializeToString(), ["read:0"]).get_config()
    with pytest.raises(qat.QATError, match=r"ReadFile.*safe_mode=False"):
        Fragment.from_config(config)
