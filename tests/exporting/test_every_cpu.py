"""A file is right in a session with no options. What overflows on other CPUs is seen in the optimized graph."""

import keras
import numpy as np
import onnx
import onnxruntime
import pytest
from keras import layers
from onnx import numpy_helper

import qat_plugin as qat
from qat_plugin.exporting.onnx import runtime, runtime_file
from tests.exporting import integer_models
from tests.shapes import chain
from tests.support import assert_same, calibrated, error, inputs_for, outputs, randomize, wrappers

pytestmark = pytest.mark.once
# For each integer kernel, the places of its input's zero point and of its weights.
OPERANDS = {"QLinearConv": (2, 3), "QGemm": (2, 3), "QLinearMatMul": (2, 3), "MatMulIntegerToFloat": (4, 1)}


def network():
    return randomize(
        chain(
            (6, 6, 4),
            layers.Conv2D(8, 3, name="conv"),
            layers.DepthwiseConv2D(2, name="depthwise", activation="relu6"),
            layers.DepthwiseConv2D(2, depth_multiplier=2, name="doubling"),
            layers.Conv2D(8, 1, groups=2, name="grouped", activation="relu"),
            layers.Dense(8, name="rows"),
            layers.Flatten(),
            layers.Dense(4, use_bias=False, name="last"),
        )
    )


def tied():
    table = layers.ReversibleEmbedding(50, 16, name="table")
    ids = keras.Input((4,), dtype="int32")
    return keras.Model(ids, table(layers.Dense(16)(table(ids)), reverse=True))


def export(qmodel, folder, **options):
    return qat.export(qmodel, folder / "model.onnx", format="onnx", **options)


def in_a_plain_session(path, x):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {session.get_inputs()[0].name: x})


def kernels(path):
    """For each integer kernel but the depthwise ones: the zero point of its input, and its weights."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.optimized_model_filepath = str(path.with_name("optimized.onnx"))
    onnxruntime.InferenceSession(path, options)
    graph = onnx.load(options.optimized_model_filepath).graph
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    found = []
    for node in (node for node in graph.node if node.op_type in OPERANDS):
        zero_point, weights = (constants[node.input[index]] for index in OPERANDS[node.op_type])
        groups = next((each.i for each in node.attribute if each.name == "group"), 1)
        if weights.shape[:2] != (groups, 1):
            found.append((zero_point, weights))
    return found


def overflows(zero_point, weights):
    """x86 without VNNI adds two products of an unsigned input and signed weights in 16 bits."""
    is_mixed = (zero_point.dtype, weights.dtype) == (np.uint8, np.int8)
    return is_mixed and 2 * 255 * np.abs(weights.astype(int)).max() >= 2**15


@pytest.mark.parametrize(
    ("scheme", "assume_vnni", "dtype", "peak"),
    [(None, False, np.int8, 63), ("w8a8", False, np.uint8, 255), ("w8a8", True, np.int8, 127)],
)
def test_only_a_file_that_assumes_vnni_can_overflow(scheme, assume_vnni, dtype, peak, tmp_path):
    qmodel, x = calibrated(network(), scheme, target="onnxruntime")
    report = export(qmodel, tmp_path, assume_vnni=assume_vnni)
    found = kernels(report.path)
    assert [weights.dtype for _, weights in found] == [dtype] * 5
    assert max(weights.max() for _, weights in found) == peak
    assert any(overflows(*kernel) for kernel in found) == assume_vnni == ("Runs on" in report.details)
    if not (assume_vnni and runtime.saturates()):
        assert error(outputs(qmodel, x), in_a_plain_session(report.path, x)) < 0.005


@pytest.mark.parametrize(("build", "scheme"), [(tied, None), (network, "w4a8")])
def test_the_kernels_that_keep_eight_bits_cannot_overflow(build, scheme, tmp_path):
    qmodel, x = calibrated(build(), scheme, target="onnxruntime")
    found = kernels(path := export(qmodel, tmp_path).path)
    assert {weights.dtype.name for _, weights in found} == {"int8", "uint8"}
    assert not any(overflows(*kernel) for kernel in found)
    assert error(outputs(qmodel, x), in_a_plain_session(path, x)) < 0.01


def test_beside_eight_bit_weights_alone_the_inputs_have_seven(tmp_path):
    path = export(qat.quantize(network(), "w8", target="onnxruntime"), tmp_path).path
    assert {(int(zero_point), weights.dtype.name) for zero_point, weights in kernels(path)} == {(64, "int8")}


@pytest.mark.parametrize("scheme", ["w8a8", "fp8", qat.Scheme(weight_bits=3, activation_bits=4)])
@pytest.mark.allow_minor_warnings
@pytest.mark.filterwarnings("ignore:Quantization damages")
def test_the_optimizer_leaves_a_file_for_tensorrt_as_it_is(scheme, tmp_path):
    qmodel, x = calibrated(network(), scheme, rules=[qat.Rule("grouped", skip=True)])
    path = export(qmodel, tmp_path).path
    assert not any(overflows(*kernel) for kernel in kernels(path))
    assert error(outputs(qmodel, x), in_a_plain_session(path, x)) < 0.001


def test_it_does_not_round_a_bias_that_int32_cannot_hold(tmp_path):
    source, x = integer_models.with_tiny_channels("tensorrt")
    qmodel = qat.quantize(chain((4, 4, 3), qat.strip(source), layers.Conv2D(2, 1)), calibration_data=x)
    assert error(outputs(qmodel, x), in_a_plain_session(export(qmodel, tmp_path).path, x)) < 0.001


def test_without_vnni_a_file_that_assumes_it_is_checked_in_its_other_form(tmp_path, monkeypatch):
    monkeypatch.setattr(runtime_file, "saturates", (1).__bool__)
    qmodel, x = calibrated(network(), target="onnxruntime")
    report = export(qmodel, tmp_path, assume_vnni=True, validation_data=x)
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]
    assert report.relative_error < 0.005
    assert report.latency_ms is None
    assert "lacks VNNI" in report.not_checked[0]
    assert all(overflows(*kernel) for kernel in kernels(report.path))
    with pytest.raises(qat.QATError, match="assume_vnni applies to"):
        export(calibrated()[0], tmp_path, assume_vnni=True)


def test_the_default_gives_up_a_bit_only_where_sums_can_overflow_and_no_rule_says_otherwise():
    rules = [qat.Rule("rows", weight_bits=8), qat.Rule("last", activation_bits=16)]
    qmodel = qat.quantize(network(), target="onnxruntime", rules=rules)
    bits = {row.name: row.weight_bits for row in qat.summary(qmodel).rows if row.weight_bits}
    assert bits == {"conv": 7, "depthwise": 8, "doubling": 7, "grouped": 7, "rows": 8, "last": 8}
    assert not any(wrapper.learned or wrapper.adaptive for wrapper in wrappers(qmodel).values())
    assert {wrapper.qtype.bits for wrapper in wrappers(qat.quantize(network(), target="litert")).values()} == {8}


@pytest.mark.parametrize(
    ("saved", "own", "name", "keep_class"),
    [
        ("w8a8", None, "q.weights.h5", False),
        ("w8a8", None, "q.weights.h5", True),
        ("w8a8", None, "q.keras", False),
        ("w8a8", None, "q.h5", False),
        (None, "w8a8", "q.weights.h5", False),
    ],
)
def test_loading_gives_the_saved_model_whichever_of_the_two_widths_it_has(saved, own, name, keep_class, tmp_path):
    options = {"target": "onnxruntime", "keep_class": keep_class}
    source, x = calibrated(network(), saved, **options)
    (source.save_weights if "weights" in name else source.save)(tmp_path / name)
    qmodel = qat.quantize(network(), own, calibration_data=inputs_for(source, seed=1), **options)
    qmodel.predict(x)
    qmodel.load_weights(tmp_path / name)
    assert_same([source.predict(x)], [qmodel.predict(x)])
