"""Attention, norms, tied heads, blocks, FP8 and NVFP4, in the files of each runtime."""

from collections import Counter

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
from keras import layers

import qat_plugin as qat
from qat_plugin.exporting.onnx import large
from tests.exporting.runtimes import FUSES_PER_CHANNEL, export_for, in_litert, in_onnx_runtime
from tests.support import calibrated, error, outputs, quantizers, residual_net, wrappers
from tests.transformers import LENGTH, TOKENS, encoder, language_model, token_ids

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("without_float_file")]


def ops_in(path):
    return Counter(node.op_type for node in onnx.load(path).graph.node)


def engine(qmodel, folder, **options):
    return qat.export(qmodel, folder / "model.engine", format="tensorrt", **options)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("scheme", "kind", "gpus"), [("w8a8", "Int8", "8.0, 8.6"), ("fp8", "FP8", "capability 8.9, 12.0")]
)
def test_tensorrt_fuses_attention_on_quantized_values(scheme, kind, gpus, tmp_path):
    qmodel, x = calibrated(encoder(), scheme)
    report = engine(qmodel, tmp_path, validation_data=x)
    assert report.details["Attention"] == f"1 of 1 fused, 1 in {kind}"
    assert gpus in report.details["GPUs"]
    assert sorted(report.integer_layers) == sorted(wrappers(qmodel))
    assert "match" in report.details["Layer by layer"]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("case", ["rule", "head size"])
def test_attention_that_would_not_fuse_stays_in_float(case, tmp_path):
    model, rules = (encoder(), [qat.Rule("*softmax*", activation_bits=None)]) if case == "rule" else (encoder(96), [])
    qmodel, _ = calibrated(model, rules=rules)
    assert not [each for each in quantizers(qmodel).values() if "attention" in each.reason]
    assert engine(qmodel, tmp_path).details["Attention"].startswith("0 of 1 fused")


@pytest.mark.slow
def test_float16_fuses_the_attention_that_is_not_quantized(tmp_path):
    qmodel, x = calibrated(encoder(96))
    assert engine(qmodel, tmp_path, float16=True, validation_data=x).details["Attention"] == "1 of 1 fused, 1 in Half"


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("float16", [False, True])
@pytest.mark.parametrize(
    ("scheme", "kernels", "gpus"),
    [("nvfp4", "6 in FP4", "capability 12.0, 12.1"), ("w4-block", "6 in Int4", "8.0, 8.6")],
)
def test_tensorrt_builds_four_bit_kernels(scheme, kernels, gpus, float16, tmp_path):
    qmodel, x = calibrated(encoder(256, 4), scheme)
    report = engine(qmodel, tmp_path, validation_data=x[:4], float16=float16)
    assert kernels in report.details["Kernels"]
    assert gpus in report.details["GPUs"]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("target", "run"), [("onnxruntime", in_onnx_runtime), ("litert", in_litert)])
def test_a_language_model_in_blocks_is_packed_and_takes_any_length(target, run, tmp_path):
    model = language_model(128, tokens=2000)
    qmodel = qat.quantize(model, "w4-block", target=target, calibration_data=token_ids())
    report = export_for(target, qmodel, tmp_path / "file", validation_data=token_ids())
    # A second copy of the table, or unpacked integers, would add far more.
    assert report.size_bytes < 1.18 * qat.summary(qmodel).size_bytes
    assert (
        f"{7 if FUSES_PER_CHANNEL else 6} MatMulNBits" in report.details["Ops once optimized"]
        if target == "onnxruntime"
        else "7 FULLY_CONNECTED" in report.details["Ops"]
    )
    for ids in token_ids(1, 1), token_ids(3, 40):
        assert error(outputs(qmodel, ids), run(report.path, ids, True)) < 0.03


@pytest.mark.slow
@pytest.mark.parametrize("target", ["tensorrt", "onnxruntime", "litert"])
def test_a_tied_table_is_stored_once(target, tmp_path):
    qmodel = qat.quantize(language_model(tokens=6000), target=target, calibration_data=token_ids())
    report = export_for(target, qmodel, tmp_path / "file", validation_data=token_ids(), input_shape=(LENGTH,))
    assert report.size_bytes < qat.summary(qmodel).size_bytes + 0.6 * 6000 * 64


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("length", [None, 6])
@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt"])
def test_a_causal_mask_is_right_beside_a_padding_mask(target, length, tmp_path):
    ids = keras.Input((length,), dtype="int32")
    x = layers.Embedding(TOKENS, 32, mask_zero=True)(ids)
    model = keras.Model(ids, layers.MultiHeadAttention(2, 16)(x, x, use_causal_mask=True))
    data = token_ids(4, 6) * (np.arange(6) < [[6], [5], [3], [2]])
    qmodel = qat.quantize(model, target=target, calibration_data=data)
    path = export_for(target, qmodel, tmp_path / "file").path
    assert error(outputs(qmodel, data), in_onnx_runtime(path, data, False)) < 0.02


@pytest.mark.slow
def test_an_engine_takes_a_range_of_lengths(tmp_path):
    qmodel = qat.quantize(language_model(), calibration_data=token_ids())
    report = engine(qmodel, tmp_path, input_shape=[(1, 32, 64)], validation_data=token_ids())
    assert report.details["Attention"] == "1 of 1 fused, 1 in Int8"
    for shape, message in ([(1, 8, 16)], "beyond input_shape's"), ([(8, 4, 16)], "rising"), (None, "fixed sizes"):
        with pytest.raises(qat.QATError, match=message):
            engine(qmodel, tmp_path, input_shape=shape, validation_data=token_ids())


def test_norms_and_gelu_are_the_runtimes_own_ops(tmp_path):
    qmodel, x = calibrated(encoder(), target="onnxruntime")
    report = export_for("onnxruntime", qmodel, tmp_path / "file", validation_data=x)
    assert {"LayerNormalization", "Gelu"} <= ops_in(report.path).keys()
    assert not {"Pow", "ReduceMean", "Erf"} & set(report.details["Ops once optimized"].replace(",", "").split())


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["w4-block", "fp8", "nvfp4"])
def test_a_saved_model_simulates_every_format(scheme, tmp_path):
    qmodel, x = calibrated(encoder(), scheme)
    qat.export(qmodel, tmp_path / "model", format="saved_model", validation_data=x)
    assert error(outputs(qmodel, x), [np.asarray(tf.saved_model.load(tmp_path / "model").serve(x))]) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["fp8", "w4-block"])
def test_a_convolutional_net_takes_the_formats_too(scheme, tmp_path):
    if scheme == "w4-block":
        with pytest.raises(qat.QATError, match="No kernel of this model can have blocks"):
            calibrated(residual_net(), scheme)
    else:
        qmodel, x = calibrated(scheme=scheme)
        assert engine(qmodel, tmp_path, validation_data=x).details["Kernels"] == "4 in FP8"


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("target", "format"), [("onnxruntime", "onnx"), ("tensorrt", "onnx"), ("tensorrt", "tensorrt")]
)
def test_weights_beyond_a_protobufs_size_go_into_a_second_file(target, format, tmp_path, monkeypatch):
    monkeypatch.setattr(large, "MOST_BYTES", 20_000)
    qmodel, x = calibrated(encoder(), target=target)
    report = qat.export(qmodel, tmp_path / "model", format=format, validation_data=x)
    files = {path.name: path.stat().st_size for path in tmp_path.iterdir()}
    assert files.keys() == ({"model", "model.data"} if format == "onnx" else {"model"})
    assert report.size_bytes == sum(files.values())
    if format == "onnx":
        assert files["model"] < files["model.data"]
        assert error(outputs(qmodel, x), in_onnx_runtime(report.path, x, False)) < 0.03


@pytest.mark.parametrize(
    ("scheme", "format", "message"),
    [
        ("fp8", "litert", "has no FP8"),
        ("w4-block", "tftrt_graph", "TF-TRT has no"),
        ("w4-block", "litert", 'target="litert"'),
    ],
)
def test_a_format_that_lacks_the_numbers_says_so(scheme, format, message, tmp_path):
    with pytest.raises(qat.QATError, match=message):
        qat.export(qat.quantize(encoder(), scheme), tmp_path / "file", format=format)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("scheme", ["w8", "w4", "w4-block", qat.Scheme(activation_bits=None, per_channel=False)])
def test_litert_takes_weights_alone(scheme, tmp_path):
    stack = layers.Embedding(TOKENS, 128), layers.Dense(128, "relu"), layers.Dense(128), layers.Dense(3, "softmax")
    qmodel = qat.quantize(keras.Sequential([keras.Input((None,), dtype="int32"), *stack]), scheme, target="litert")
    report = export_for("litert", qmodel, tmp_path / "file", validation_data=token_ids())
    assert sorted(report.integer_layers) == sorted(wrappers(qmodel))
    assert report.size_bytes < qat.summary(qmodel).size_bytes + 9000
    assert error(outputs(qmodel, ids := token_ids(3, 5)), in_litert(report.path, ids, True)) < 0.01


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:export will refuse")
def test_convolutions_among_weights_alone_need_consent_in_litert(tmp_path):
    qmodel = qat.quantize(residual_net(), "w8", target="litert")
    with pytest.raises(qat.QATError, match="allow_fallback=True"):
        export_for("litert", qmodel, tmp_path / "file")
    with pytest.warns(qat.QATWarning, match="stored in float"):
        qat.export(qmodel, tmp_path / "file", format="litert", allow_fallback=True)


@pytest.mark.slow
def test_the_sum_before_a_norm_keeps_its_outliers_in_litert(tmp_path):
    x = keras.Input((6, 32))
    total = layers.Add(name="total")([layers.Dense(32)(x), x])
    qmodel, data = calibrated(keras.Model(x, layers.Dense(4)(layers.LayerNormalization()(total))), target="litert")
    assert quantizers(qmodel)["total.quant"].qtype.bits == 16
    assert "match" in export_for("litert", qmodel, tmp_path / "file", validation_data=data).details["Layer by layer"]


@pytest.mark.once
def test_litert_takes_weights_alone_with_nothing_left_for_the_converter(tmp_path):
    model = keras.Sequential([keras.Input((8,)), layers.Dense(4, use_bias=False, name="only")])
    x = np.random.default_rng(0).normal(size=(8, 8)).astype("float32")
    report = qat.export(qat.quantize(model, "w8", target="litert"), tmp_path / "m", format="litert", validation_data=x)
    assert (report.integer_layers, report.relative_error < 0.02) == (["only"], True)
