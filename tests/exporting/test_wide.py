"""Activations of more than 8 bits."""

import numpy as np
import pytest
from keras import layers

import qat_plugin as qat
from qat_plugin.exporting.litert import pointwise, runtime, tables
from qat_plugin.exporting.litert.flatbuffer import Builder
from qat_plugin.exporting.storage import stored, unstored
from qat_plugin.numerics.qtype import QParams
from tests.exporting.shipping import shipped
from tests.shapes import chain
from tests.support import dense_net, once, quantizers, randomize, residual_net


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("target", "bits"), [("litert", 16), once("onnxruntime", 16), once("litert", 12), once("onnxruntime", 10)]
)
def test_a_whole_model(target, bits, tmp_path):
    model = randomize(residual_net())
    qmodel, report = shipped(model, target, tmp_path, scheme=qat.Scheme(activation_bits=bits), limit=0.02)
    assert {quantizer.qtype.bits for quantizer in quantizers(qmodel).values()} == {bits}
    kernels = ["stem", "depthwise", "project", "logits"]
    assert (report.integer_layers, list(report.float_layers)) == (
        (kernels, []) if target == "litert" else ([], kernels)
    )


@pytest.mark.once
@pytest.mark.slow_after(1)
@pytest.mark.parametrize("target", ["litert", "onnxruntime"])
def test_one_layer_by_rule(target, tmp_path):
    stack = [
        layers.Dense(8, function, name=name)
        for name, function in zip("abcd", ["relu", "gelu", None, "softmax"], strict=True)
    ]
    rules = [qat.Rule("c", activation_bits=16)]
    qmodel, _ = shipped(randomize(chain((6,), *stack)), target, tmp_path, rules=rules)
    assert [row.name for row in qat.summary(qmodel).rows if row.weight_bits and row.activation_bits == 16] == ["c"]


def test_tensorrt_has_none():
    with pytest.raises(qat.QATError, match=r'no activations of 16 bits.*target="litert"'):
        qat.quantize(dense_net(), "w8a16")


@pytest.mark.once
@pytest.mark.parametrize("qparams", [QParams(1e-3, 0, True), QParams(0.1, 30)])
@pytest.mark.parametrize("function", [np.exp, np.floor, lambda x: (abs(x) + 1e-3) ** -0.5])
@pytest.mark.parametrize("in_float", [False, True])
def test_a_table_of_straight_pieces_is_right_for_every_integer_value(function, qparams, in_float):
    source, builder = QParams(1e-4, 0, True), Builder()
    exact = function(pointwise.values_of(source)) / qparams.scale + qparams.zero_point
    wanted, x = np.clip(exact, qparams.storage.low, qparams.storage.high), builder.tensor((1, 2**16), source)
    content = builder.finish({"x": x}, {"y": tables.interpolated(builder, x, wanted, qparams, 0.5, in_float)})
    (found,) = runtime.Runner(content).run_raw([stored(np.arange(-(2**15), 2**15), source)[None]])
    assert np.abs(unstored(found) - wanted).max() < 1
    assert len(content) < 30_000
