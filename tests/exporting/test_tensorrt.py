import json

import keras
import pytest

import qat_plugin as qat
from qat_plugin.exporting.onnx import quantized
from qat_plugin.exporting.onnx.weights import _dequantized
from qat_plugin.exporting.tensorrt import cuda
from qat_plugin.exporting.tensorrt.precisions import UNTOLD, from_inspector, from_log
from tests.quantizing.test_freezing import awkward_net
from tests.shapes import free_height_and_width
from tests.support import calibrated, inputs_for, once, quantizers, wrappers

try:
    HAS_GPU = bool(cuda.first_gpu())
except cuda.NoGpu:
    HAS_GPU = False


@pytest.mark.once
@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["w8a8", "w4a8"])
@pytest.mark.parametrize(("name", "kernels"), [("MobileNetV2", 53), ("ResNet50", 54)])
def test_every_conv_and_dense_layer_of_an_application_is_int8(name, kernels, scheme, tmp_path):
    qmodel = qat.quantize(getattr(keras.applications, name)(weights=None), scheme)
    for quantizer in quantizers(qmodel).values():
        quantizer.set_scale(0.05)
    report = qat.export(qmodel, tmp_path / "model.engine", format="tensorrt", batch_size=(1, 4, 8))
    assert len(report.integer_layers) == kernels
    assert not any("INT8" in note for note in report.not_checked)
    assert sorted(report.integer_layers) == sorted(wrappers(qmodel))
    assert not report.float_layers
    assert report.path.read_bytes()[:4] in (b"ftrt", b"vtrt")


@pytest.mark.skipif(HAS_GPU, reason="describes a machine without a GPU")
@pytest.mark.parametrize(
    ("options", "sizes"), [once({"batch_size": 4}, "4"), ({"float16": True}, "1 to 32, tuned for 8")]
)
def test_the_report_names_the_builder_and_what_was_not_run(options, sizes, without_mending, tmp_path):
    qmodel, x = calibrated(awkward_net(), "w4a4")
    report = qat.export(qmodel, tmp_path / "model.engine", format="tensorrt", validation_data=x, **options)
    assert len(report.integer_layers) == 4
    assert report.details["Batch size"] == sizes
    assert report.latency_ms is None
    for words in ("tensorrt_rtx 1.", "compute capability 8.0", "It was not run, as there is no GPU: "):
        assert words in str(report)


@pytest.mark.skipif(not HAS_GPU, reason="running an engine needs an NVIDIA GPU")
@pytest.mark.parametrize("batch_size", [5, (1, 4, 8)])
def test_the_engine_agrees_with_keras_on_a_gpu(batch_size, tmp_path):
    qmodel, x = calibrated()
    report = qat.export(qmodel, tmp_path / "model.engine", format="tensorrt", validation_data=x, batch_size=batch_size)
    if report.not_checked:
        pytest.skip(report.not_checked[0])
    assert report.relative_error < 0.02
    assert report.latency_ms > 0


@pytest.mark.once
def test_a_layer_that_the_builder_makes_in_float_is_an_error_unless_allowed(tmp_path, monkeypatch):
    qmodel, _ = calibrated()
    # Scales along the input axis are valid ONNX, which the builder takes without a word and runs in float.
    weights = quantized.weights

    def on_the_input_axis(builder, node, kernel, order):
        if node.name != "project":
            return weights(builder, node, kernel, order)
        qvalues = kernel.qvalues.transpose(order)
        scales = kernel.scales.max() * (1 + abs(qvalues[0]).astype("float32"))
        return _dequantized(builder, builder.constant(qvalues, qvalues.dtype), kernel, scales, 1)

    monkeypatch.setattr(quantized, "weights", on_the_input_axis)
    with pytest.raises(qat.QATError, match="'project': 'the builder chose Float'"):
        qat.export(qmodel, tmp_path / "model.engine", format="tensorrt")
    assert not list(tmp_path.iterdir())
    with pytest.warns(qat.QATWarning, match="project"):
        report = qat.export(qmodel, tmp_path / "model.engine", format="tensorrt", allow_fallback=True)
    assert list(report.float_layers) == ["project"]


def test_free_axes_need_a_size(tmp_path):
    model = free_height_and_width()
    with pytest.raises(qat.QATError, match="Pass input_shape"):
        qat.export(qat.quantize(model, calibration_data=inputs_for(model)), tmp_path / "e", format="tensorrt")


def test_the_log_of_full_tensorrt_is_understood():
    log = [
        "Engine Layer Information:\n"
        "Layer(Reformat): qat/QuantizeLinear_3, Tactic: 0x00, x (Float[1,3,8,8]) -> q (Int8[1,3:4,8,8])\n"
        "Layer(CaskConvolution): w + qat/weighted_5/a + relu, Tactic: 0x5f, q (Int8[1,3:4,8,8]) -> y (Float[1,8,8,8])\n"
        "Layer(CaskGemmConvolution): qat/weighted_9/b, Tactic: 0x02, y (Half[1,8,1,1]) -> z (Half[1,4,1,1])"
    ]
    assert from_log(log) == {"qat/weighted_5/": "Int8", "qat/weighted_9/": "Half"}


def inspected(name, kind, *formats, key="Format/Datatype", **more):
    return {"Name": name, "LayerType": kind, "Inputs": [{"Name": "qat/weighted_0/x", key: f} for f in formats], **more}


WIDE = "Thirty-two wide channel vectorized row major Int8 format"
A, B, C = (f"qat/weighted_{number}/" for number in (1, 2, 3))


@pytest.mark.parametrize("separator", ["\x1e", "\x1f", ""])
@pytest.mark.parametrize("spelling", ["Format/Datatype: Int8", f"Format/Datatype: {WIDE}", "Datatype: Int8, Format: x"])
def test_the_log_gives_every_op_of_a_merged_layer(spelling, separator):
    metadata = separator.join(f"[ONNX Layer: {name}]" for name in ("relu", f"{A}a", f"{B}b"))
    log = [
        f"Layers:\nName: n, LayerType: correlation, Inputs: [ {{ Name: x, Dimensions: [1,8], {spelling} }}], "
        f"Outputs: [ {{ Name: y, Format/Datatype: Float }}], TacticName: t, StreamId: 0, Metadata: {metadata}\n"
        f"Name: {C}c, LayerType: gemm, Inputs: [ {{ Name: y, Format/Datatype: Row major linear FP32 }}], Outputs: []"
    ]
    assert from_log(log) == {A: "Int8", B: "Int8", C: "Float"}


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ([inspected(f"{A}a + relu || {B}b + relu", "CaskConvolution", WIDE)], {A: "Int8", B: "Int8"}),
        ([inspected("k", "gemm", "Int8", Metadata=f"[ONNX Layer: q]\x1e[ONNX Layer: {A}a]")], {A: "Int8"}),
        ([inspected(f"{A}a", "correlation", "Int8", key="Datatype")], {A: "Int8"}),
        # The second input is a residual.
        ([inspected(f"{A}a + add", "CaskConvolution", WIDE, "Row major linear FP32")], {A: "Int8"}),
        (
            [
                inspected(f"Reformatting CopyNode for Input Tensor 0 to {A}a", "Reformat", "Row major linear FP32"),
                inspected(f"{A}a", "CaskGemmConvolution", "Row major Int8 format"),
                inspected("PWN(bias)", "PointWiseV2", "Row major linear FP32", Metadata=f"[ONNX Layer: {A}a]"),
            ],
            {A: "Int8"},
        ),
        (
            [
                inspected(f"to {A}a", "Reformat", WIDE),
                inspected(f"{A}a", "CaskConvolution", "Channel major FP16 format"),
            ],
            {A: "Half"},
        ),
        ([inspected(f"{A}a", "CaskConvolution", "N/A due to dynamic shapes", Weights={"Type": "Int8"})], {A: "Int8"}),
        ([inspected(f"{{ForeignNode[{A}a...b]}}", "Myelin", "Row major linear FP32")], {A: UNTOLD}),
        ([inspected(f"{A}a", "gemm", "N/A", TacticName="sm80_xmma_gemm_i8i8_i8i32_f32_tn")], {A: "Int8"}),
        ([inspected(f"{A}a", "gemm", "N/A", TacticName="sm80_xmma_gemm_f16f16_f16f32_f32_tn")], {A: "Half"}),
        ([f"{A}a + relu"], {A: UNTOLD}),
    ],
)
def test_the_inspector_is_understood(layers, expected):
    assert from_inspector(json.dumps({"Layers": layers, "Bindings": ["x"]})) == expected
