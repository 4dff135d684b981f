from collections import Counter

import keras
import numpy as np
import onnx
import onnxruntime
import pytest
from keras import layers
from onnx import numpy_helper

import qat_plugin as qat
from qat_plugin.exporting.onnx import writing
from qat_plugin.lowering.quantizers import fuse_quantizers
from tests.exporting import integer_models
from tests.exporting.integer_models import wrappers
from tests.shapes import chain, masked_attention
from tests.support import calibrated, dense_net, error, inputs_for, outputs, quantizers, randomize

pytestmark = pytest.mark.filterwarnings("ignore:Weights stay in float")


def for_onnxruntime(model=None, scheme="w8a8", **options):
    return calibrated(model and randomize(model), scheme, target="onnxruntime", **options)


def export(qmodel, folder, **options):
    return qat.export(qmodel, folder / "model.onnx", format="onnx", **options)


def session(path):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.optimized_model_filepath = str(path.with_suffix(".optimized"))
    return onnxruntime.InferenceSession(path, options)


def run(path, x):
    opened = session(path)
    return opened.run(None, {opened.get_inputs()[0].name: x})


def optimized_ops(path):
    session(path)
    return Counter(node.op_type for node in onnx.load(path.with_suffix(".optimized"), "protobuf").graph.node)


def constants(path):
    return [numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer]


def test_the_runtime_fuses_the_trained_integers_and_scales_into_integer_kernels(tmp_path):
    qmodel, x = for_onnxruntime()
    report = export(qmodel, tmp_path, validation_data=x)
    ops = optimized_ops(report.path)
    assert (ops["QLinearConv"], ops["QGemm"], ops["QLinearAdd"], ops["QuantizeLinear"]) == (3, 1, 1, 1)
    assert not ops["DequantizeLinear"] + ops["Clip"] + ops["Relu"]
    assert report.relative_error < 0.005
    assert min(report.latency_ms, report.float_latency_ms, report.float_size_bytes) > 0

    stored, graph = constants(report.path), onnx.load(report.path).graph
    stem = wrappers(qmodel)["stem"].qvalues_and_scales()[0].transpose(3, 2, 0, 1)
    assert any(np.array_equal(array, stem.astype(int) + 128) for array in stored)
    by_name = {tensor.name: array for tensor, array in zip(graph.initializer, stored, strict=True)}
    all_qparams = {tuple(by_name[i].item() for i in n.input[1:]) for n in graph.node if n.op_type == "QuantizeLinear"}
    assert all_qparams == {(float(q.scale()), int(q.zero_point())) for q in quantizers(qmodel).values()}


@pytest.mark.slow_after(2)
@pytest.mark.once
@pytest.mark.parametrize(
    ("build", "scheme"),
    [
        *((build, "w8a8") for build in (*integer_models.MODELS, masked_attention)),
        (integer_models.unlike_ranges, qat.Scheme(weight_bits=4, activation_bits=4)),
    ],
)
# In `arithmetic`, the positions that come from padding are tiny beside the others.
@pytest.mark.filterwarnings("ignore:Quantization damages the model.* 'map' is .* of 42 positions")
@pytest.mark.usefixtures("without_mending")
def test_no_convolution_or_dense_layer_is_left_in_float(build, scheme, tmp_path, without_float_file):
    qmodel, x = for_onnxruntime(build(), scheme)
    report = export(qmodel, tmp_path, validation_data=x, allow_damage=True)
    assert report.relative_error < 0.01
    assert set(wrappers(qmodel)) <= set(report.integer_layers)
    ops = optimized_ops(report.path)
    assert not {"Conv", "FusedConv", "ConvTranspose", "Gemm", "FusedGemm"} & set(ops)
    # Attention's own two products have no kernel, and are float for this target.
    assert ops["MatMul"] + ops["FusedMatMul"] == 2 * (build is masked_attention)
    if build is integer_models.hard_swish:
        assert (ops["QuantizeLinear"], ops["DequantizeLinear"]) == (1, 0)


@pytest.mark.once
def test_four_bit_kernels_are_packed_and_keep_their_integers(tmp_path):
    qmodel, x = for_onnxruntime(dense_net(255), qat.Scheme(weight_bits=4))
    loose = export(qmodel, tmp_path, int8_weights=True).size_bytes
    report = export(qmodel, tmp_path)
    packed = [array.astype(np.int8) for array in constants(report.path) if array.ndim == 2]
    for stored, wrapper in zip(packed, wrappers(qmodel).values(), strict=True):
        np.testing.assert_array_equal(stored, wrapper.qvalues_and_scales()[0])
    assert report.size_bytes < loose - 900
    assert optimized_ops(report.path)["QGemm"] == 2
    assert error(outputs(qmodel, x), run(report.path, x)) < 0.005


@pytest.mark.once
def test_a_bias_beside_tiny_or_dead_weights_does_not_overflow(tmp_path):
    qmodel, x = integer_models.with_tiny_channels("onnxruntime")
    np.testing.assert_allclose(run(export(qmodel, tmp_path).path, x)[0], outputs(qmodel, x)[0], atol=0.05)


@pytest.mark.once
def test_a_dilated_transposed_convolution_equals_one_with_zeros_in_its_kernel(tmp_path):
    dilated, spaced, x = integer_models.dilated_and_spaced("onnxruntime")
    assert error(outputs(spaced, x), run(export(dilated, tmp_path).path, x)) < 0.01


@pytest.mark.once
def test_a_transposed_convolution_is_in_integer_on_free_sizes_and_under_any_global_policy(tmp_path):
    qmodel, _ = for_onnxruntime(chain((None, None, 3), layers.Conv2DTranspose(2, 3, 2, "same", activation="relu")))
    x = inputs_for(qmodel, free=5)
    expected = outputs(qmodel, x)
    keras.config.set_dtype_policy("mixed_float16")
    path = export(qmodel, tmp_path).path
    assert optimized_ops(path)["QLinearConv"] == 1
    assert error(expected, run(path, x)) < 0.005


@pytest.mark.once
def test_a_skipped_layer_stays_in_float_and_is_reported(tmp_path):
    qmodel, x = for_onnxruntime(rules=[qat.Rule("depthwise", skip=True)])
    report = export(qmodel, tmp_path)
    assert report.float_layers == {"depthwise": "skipped by a rule"}
    assert optimized_ops(report.path)["QLinearConv"] == 2
    assert error(outputs(qmodel, x), run(report.path, x)) < 0.01


@pytest.mark.once
def test_a_layer_of_quantized_weights_that_is_fed_quantized_values_runs_in_integers(tmp_path):
    qmodel, x = for_onnxruntime(rules=[qat.Rule("depthwise", activation_bits=None)])
    report = export(qmodel, tmp_path)
    assert "depthwise" in report.integer_layers
    assert error(outputs(qmodel, x), run(report.path, x)) < 0.005


@pytest.mark.once
@pytest.mark.filterwarnings("ignore:export will refuse")
def test_what_the_runtime_cannot_do_in_integers_is_an_error(tmp_path, monkeypatch):
    stacked = chain((3, 4), layers.EinsumDense("abc,bcd->abd", (3, 2), name="stack"))
    with pytest.raises(qat.QATError, match=r"Rule\('stack', per_channel=False\)"):
        export(for_onnxruntime(stacked)[0], tmp_path)
    qmodel, x = for_onnxruntime(stacked, rules=[qat.Rule("stack", per_channel=False)])
    assert error(outputs(qmodel, x), run(export(qmodel, tmp_path).path, x)) < 0.005

    qmodel, _ = for_onnxruntime(chain((4, 4, 3), layers.Conv2D(4, 1, name="conv"), layers.ReLU(0.5, name="clip")))
    with pytest.raises(qat.QATError, match="Leave out float16"):
        export(qmodel, tmp_path, float16=True)
    # A clip that stays in float between the convolution and its Q.
    quantizers(qmodel)["clip.quant"].set_scale(0.01, 9)
    monkeypatch.setattr(writing, "_INTEGER_PASSES", [p for p in writing._INTEGER_PASSES if p is not fuse_quantizers])
    with pytest.raises(qat.QATError, match=r"no integer kernel for \['conv'\]"):
        export(qmodel, tmp_path)


def test_an_input_that_a_rule_leaves_in_float_is_not_rounded(tmp_path):
    stack = [keras.Input((64,)), layers.Dense(64, name="first"), layers.LayerNormalization(), layers.Dense(8)]
    qmodel, x = for_onnxruntime(keras.Sequential(stack), rules=[qat.Rule("first", activation_bits=None)])
    report = qat.export(qmodel, tmp_path / "model.onnx", format="onnx", validation_data=x)
    assert report.relative_error < 0.002
    assert not optimized_ops(report.path)["MatMulNBits"]


def test_weights_alone_are_multiplied_in_integers_with_a_scale_for_each_token(tmp_path):
    hidden = (layers.Dense(64, use_bias=False, name=name) for name in "abc")
    qmodel = qat.quantize(chain((5, 32), layers.Conv1D(64, 1, use_bias=False), *hidden), "w8", target="onnxruntime")
    x = inputs_for(qmodel) * np.float32([1, 1000, 1, 0, 1e-3])[:, None]
    report = export(qmodel, tmp_path, validation_data=x)
    assert report.integer_layers == ["a", "b", "c"]
    ops = optimized_ops(report.path)
    # The last layer has two. No kernel is made float anew on each run.
    assert (ops["MatMulIntegerToFloat"], ops["DequantizeLinear"], ops["Cast"]) == (4, 1, 0)
    (expected,), (actual,) = outputs(qmodel, x), run(report.path, x)
    assert not actual[:, 3].any()
    assert max(error([expected[:, token]], [actual[:, token]]) for token in (0, 1, 2, 4)) < 0.025


@pytest.mark.once
@pytest.mark.parametrize(("factor", "dtype"), [(1e-4, np.float16), (1, np.float16), (1e8, np.float32)])
def test_the_scales_of_blocks_are_stored_in_float16_if_they_fit(factor, dtype, tmp_path):
    model = chain((128,), *(layers.Dense(128, use_bias=False, name=name) for name in "abc"))
    model.get_layer("b").kernel.assign(model.get_layer("b").kernel * factor)
    qmodel, x = qat.quantize(model, "w4-block", target="onnxruntime"), inputs_for(model)
    path = export(qmodel, tmp_path).path
    assert [each.dtype for each in constants(path) if each.shape == (2, 128)] == [dtype]
    assert optimized_ops(path)["MatMulNBits"] == 3
    assert error(outputs(qmodel, x), run(path, x)) < 0.02


@pytest.mark.once
def test_with_weights_alone_a_small_feature_counts_beside_a_large_one(tmp_path):
    model = dense_net()
    sizes = np.float32([100, 1, 1, 1, 1, 1])
    model.layers[0].kernel.assign(model.layers[0].kernel / sizes[:, None] * 10)
    qmodel, x = qat.quantize(model, "w8", target="onnxruntime"), inputs_for(model) * sizes
    assert error(outputs(qmodel, x), run(export(qmodel, tmp_path).path, x)) < 0.01
