import dataclasses

import keras
import numpy as np
import onnx
import onnxruntime
import pytest
from keras import layers
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

import qat_plugin as qat
from qat_plugin.exporting.onnx import protos, quantized, runtime
from qat_plugin.exporting.onnx.builder import Builder
from tests.quantizing.test_freezing import awkward_net
from tests.shapes import chain, dicts_in_and_out, free_height_and_width, segmentation_decoder
from tests.support import calibrated, error, inputs_for, once, outputs, randomize, residual_net, wrappers


class File:
    def __init__(self, qmodel, folder, **options):
        self.report = qat.export(qmodel, folder / "model.onnx", format="onnx", **options)
        self.graph = onnx.load(self.report.path).graph
        self.arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in self.graph.initializer}
        self.makers = {node.output[0]: node for node in self.graph.node}
        self.weighted = {
            node.name.split("/")[-1]: node for node in self.graph.node if node.op_type in protos.WEIGHTED_OPS
        }

    def kernel(self, name):
        return [self.arrays[array] for array in self.makers[self.weighted[name].input[1]].input]

    def run(self, feed):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        return onnxruntime.InferenceSession(self.report.path, options).run(None, feed)


@pytest.mark.parametrize("scheme", ["w8a8", once("w4a8"), "w4a4"])
def test_the_trained_integers_feed_each_op_directly(scheme, without_mending, tmp_path):
    qmodel, x = calibrated(awkward_net(), scheme)
    file = File(qmodel, tmp_path, validation_data=x)
    assert list(file.weighted) == file.report.integer_layers == ["stem", "depthwise", "project", "logits"]
    for name, wrapper in wrappers(qat.freeze(qmodel)).items():
        assert [file.makers[tensor].op_type for tensor in file.weighted[name].input[:2]] == ["DequantizeLinear"] * 2
        qvalues, scale, zero = file.kernel(name)
        trained = wrapper.qvalues_and_scales()[0].reshape(-1, wrapper.channels)
        assert qvalues.dtype == zero.dtype == np.int8
        assert not zero.any()
        assert scale.shape == (wrapper.channels,)
        assert (scale > 0).all()
        rows = qvalues.T if name == "logits" else qvalues.reshape(len(qvalues), -1)
        np.testing.assert_array_equal(np.sort(rows), np.sort(trained.T))
    assert error(outputs(qmodel, x), file.run({"images": x})) < 5e-3
    assert [node.op_type for node in file.graph.node].count("Transpose") == 1
    assert "match" in file.report.details["Layer by layer"]


@pytest.mark.once
def test_four_bit_activations_are_clipped_to_their_range(tmp_path):
    qmodel, x = calibrated(scheme="w4a4")
    assert error(outputs(qmodel, x * 5), File(qmodel, tmp_path).run({"images": x * 5})) < 5e-3


def test_float16_keeps_the_interface_in_float32(tmp_path):
    qmodel, x = calibrated(awkward_net())
    file = File(qmodel, tmp_path, validation_data=x, float16=True)
    assert {array.dtype for array in file.arrays.values() if array.dtype.kind == "f"} == {np.dtype("float16")}
    assert all((file.kernel(name)[1] > 0).all() for name in file.weighted)
    if runtime.truncates_float16():
        (result,) = ReferenceEvaluator(str(file.report.path)).run(None, {"images": x})
    else:
        (result,) = file.run({"images": x})
    assert result.dtype == np.float32
    assert error(outputs(qmodel, x), [result]) < 0.01


def test_a_model_trained_in_float16_exports_the_same_file(tmp_path):
    plain, _ = calibrated()
    keras.config.set_dtype_policy("mixed_float16")
    mixed = qat.quantize(residual_net())
    mixed.set_weights(plain.get_weights())
    first, second = (File(model, tmp_path) for model in (plain, mixed))
    assert [node.op_type for node in first.graph.node] == [node.op_type for node in second.graph.node]
    assert sorted(a.tobytes() for a in first.arrays.values()) == sorted(a.tobytes() for a in second.arrays.values())


def test_names_layout_and_free_axes_are_kept(tmp_path):
    file = File(calibrated(dicts_in_and_out())[0], tmp_path)
    assert sorted(value.name for value in (*file.graph.input, *file.graph.output)) == ["box", "extra", "image", "kind"]

    qmodel, _ = calibrated(randomize(free_height_and_width()))
    file, x = File(qmodel, tmp_path), inputs_for(qmodel, 3, free=21)
    assert error(outputs(qmodel, x), file.run({file.graph.input[0].name: x})) < 5e-3

    file = File(qmodel, tmp_path, batch_size=5, input_shape=(12, 12, 3), validation_data=inputs_for(qmodel, 7))
    assert [size.dim_value for size in file.graph.input[0].type.tensor_type.shape.dim] == [5, 12, 12, 3]
    assert file.report.samples == 7


def test_transposed_convolutions_are_in_integer(tmp_path):
    qmodel, _ = calibrated(segmentation_decoder())
    assert sorted(File(qmodel, tmp_path).report.integer_layers) == sorted(wrappers(qmodel))


def test_padding_merges_into_the_convolution(tmp_path):
    qmodel, x = calibrated(
        chain((6, 6, 3), layers.Conv2D(3, 1), layers.ZeroPadding2D(((0, 1), (2, 1))), layers.DepthwiseConv2D(3, 2))
    )
    assert "Pad" not in [node.op_type for node in File(qmodel, tmp_path, validation_data=x).graph.node]


@pytest.mark.once
@pytest.mark.parametrize("scheme", ["w4", qat.Scheme(per_channel=False, quantize_output=True)])
def test_other_schemes(scheme, tmp_path):
    qmodel, x = calibrated(scheme=scheme)
    file = File(qmodel, tmp_path, validation_data=x)
    if scheme == "w4":
        assert set(file.report.float_layers.values()) == {"integer weights, float arithmetic"}
        assert file.kernel("depthwise")[0].max() == 7
    else:
        assert file.kernel("stem")[1].shape == ()


@pytest.mark.once
def test_a_float_input_is_not_rounded_with_the_scale_from_before_a_bilinear_resize(tmp_path):
    stack = layers.Conv2D(4, 1, name="a"), layers.UpSampling2D(interpolation="bilinear"), layers.Conv2D(2, 1, name="b")
    rules = [qat.Rule("a", quantize_output=True), qat.Rule("b", activation_bits=None)]
    qmodel, x = calibrated(chain((4, 4, 3), *stack), rules=rules)
    file = File(qmodel, tmp_path, validation_data=x)
    assert file.makers[file.weighted["b"].input[0]].op_type != "DequantizeLinear"


@pytest.mark.once
def test_the_layer_check_catches_one_wrong_channel(tmp_path, monkeypatch):
    qmodel, x = calibrated()
    weights = quantized.weights

    def faulty(builder, node, kernel, order):
        if node.name == "depthwise":
            kernel = dataclasses.replace(kernel, scales=kernel.scales * np.float32([1.02] + [1] * 15))
        return weights(builder, node, kernel, order)

    monkeypatch.setattr(quantized, "weights", faulty)
    with pytest.raises(qat.QATError, match=r"at 'depthwise\.quant' its values are"):
        File(qmodel, tmp_path, validation_data=x)


@pytest.mark.once
def test_the_structure_check_catches_a_float_input(tmp_path, monkeypatch):
    monkeypatch.setattr(Builder, "requantized", lambda self, value, name: name)
    with pytest.raises(qat.QATError, match="'line' would run in float"):
        File(calibrated(chain((6, 3), layers.Conv1D(2, 3, name="line")))[0], tmp_path)


def test_an_op_that_onnx_lacks_is_named(tmp_path):
    import tensorflow as tf

    model = chain((4,), layers.Dense(4), layers.Lambda(tf.math.digamma, output_shape=(4,)))
    with pytest.warns(qat.QATWarning, match="export will refuse this model.*Digamma"):
        qmodel, _ = calibrated(model)
    with pytest.raises(qat.QATError, match="Digamma"):
        File(qmodel, tmp_path)


def test_float16_with_a_bilinear_resize_and_an_argmax(tmp_path):
    stack = layers.Conv2D(2, 1), layers.UpSampling2D(interpolation="bilinear"), layers.Conv2D(3, 1)
    qmodel, x = calibrated(chain((4, 4, 3), *stack, lambda x: keras.ops.argmax(x, -1)))
    file = File(qmodel, tmp_path, float16=True)
    assert (file.run({file.graph.input[0].name: x})[0] == outputs(qmodel, x)[0]).mean() > 0.98
