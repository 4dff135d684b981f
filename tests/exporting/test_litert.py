import re

import keras
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from keras import layers

import qat_plugin as qat
from qat_plugin.exporting.litert import table
from qat_plugin.exporting.litert.runtime import Runner
from qat_plugin.ir import ops
from tests.exporting import integer_models
from tests.exporting.integer_models import wrappers
from tests.exporting.tflite_files import OP_NAMES
from tests.shapes import chain
from tests.support import calibrated, dense_net, error, inputs_for, outputs, quantizers, randomize


def for_litert(model=None, scheme="w8a8", **options):
    return calibrated(model and randomize(model), scheme, target="litert", **options)


def export(qmodel, folder, **options):
    return qat.export(qmodel, folder / "model.tflite", format="litert", **options)


class File:
    def __init__(self, path):
        self.model = schema.ModelT.InitFromPackedBuf(path.read_bytes())
        graph = self.model.subgraphs[0]
        self.tensors = graph.tensors
        self.named = {tensor.name.decode(): tensor for tensor in graph.tensors if tensor.name}
        self.ops = [(OP_NAMES[self.model.operatorCodes[op.opcodeIndex].builtinCode], op) for op in graph.operators]

    def qparams(self, index):
        found = self.tensors[index].quantization
        return found.scale[0], found.zeroPoint[0]

    def qvalues(self, name):
        tensor = self.named[name]
        data = self.model.buffers[tensor.buffer].data
        if tensor.type == schema.TensorType.INT4:
            data = np.stack([(data << 4).view(np.int8) >> 4, data.view(np.int8) >> 4], -1).ravel()
        dtype = np.int32 if tensor.type == schema.TensorType.INT32 else np.int8
        return data.view(dtype)[: np.prod(tensor.shape)].reshape(tensor.shape)


def test_the_file_holds_the_trained_integers_and_scales_and_reports_beside_float(tmp_path):
    qmodel, x = for_litert()
    report = export(qmodel, tmp_path, validation_data=(x, np.arange(16) % 4))
    assert report.integer_layers == ["stem", "depthwise", "project", "logits"]
    assert not report.float_layers
    assert not report.not_checked
    assert report.relative_error < 0.01
    assert min(report.latency_ms, report.float_latency_ms, report.float_size_bytes) > 0
    assert "Float model" in str(report)

    file, trained = File(report.path), wrappers(qmodel)
    np.testing.assert_array_equal(
        file.qvalues("stem/kernel").transpose(1, 2, 3, 0), trained["stem"].qvalues_and_scales()[0]
    )
    qvalues, scales = trained["logits"].qvalues_and_scales()
    np.testing.assert_array_equal(file.qvalues("logits/kernel").T, qvalues)
    np.testing.assert_array_equal(file.named["logits/kernel"].quantization.scale, scales.ravel())
    for name, quantizer in quantizers(qmodel).items():
        stored = file.named[name].quantization
        assert (stored.scale[0], stored.zeroPoint[0]) == (float(quantizer.scale()), int(quantizer.zero_point()) - 128)

    by_name = Interpreter(str(report.path)).get_signature_runner()(images=x[:3])
    assert error([outputs(qmodel, x)[0][:3]], [by_name["logits"]]) < 0.01


@pytest.mark.slow_after(2)
@pytest.mark.once
@pytest.mark.parametrize(
    ("build", "scheme"),
    [*((build, "w8a8") for build in integer_models.MODELS), (integer_models.convolutions, "w4a4")],
)
# In `arithmetic`, the positions that come from padding are tiny beside the others.
@pytest.mark.filterwarnings("ignore:Quantization damages the model.* 'map' is .* of 42 positions")
@pytest.mark.usefixtures("without_mending")
def test_every_op_is_integer_and_keeps_to_the_specification(build, scheme, tmp_path, without_float_file):
    qmodel, x = for_litert(build(), scheme)
    # A last softmax or sigmoid is integer only where the outputs are.
    ends_in_probabilities = build in (integer_models.convolutions, integer_models.sequences)
    report = export(qmodel, tmp_path, validation_data=x, int8_io=ends_in_probabilities, allow_damage=True)
    assert not report.float_layers
    assert report.relative_error < 0.03
    assert "match" in report.details["Layer by layer"]
    file = File(report.path)
    for name, op in file.ops:
        types = {file.tensors[index].type for index in (*op.inputs, *op.outputs)}
        assert (schema.TensorType.FLOAT32 in types) == (name in ("QUANTIZE", "DEQUANTIZE"))
        if name in ("CONCATENATION", "RESHAPE", "PAD", "MINIMUM") or "POOL" in name or "RESIZE" in name:
            int8 = [i for i in (*op.inputs, *op.outputs) if file.tensors[i].type == schema.TensorType.INT8]
            assert len(set(map(file.qparams, int8))) <= 1
        if name in ("SOFTMAX", "LOGISTIC", "TANH"):
            assert file.qparams(op.outputs[0]) == ((1 / 128, 0) if name == "TANH" else (1 / 256, -128))
    # Devices without XNNPACK use these kernels.
    builtin = Runner(report.path.read_bytes(), delegate=False).run(keras.tree.flatten(x))
    assert error(outputs(qmodel, x), builtin) < (0.03 if scheme == "w8a8" else 0.1)


@pytest.mark.once
def test_int8_inputs_and_outputs_with_fixed_sizes(tmp_path):
    qmodel, x = for_litert(chain((None, None, 3), layers.Conv2DTranspose(4, 3, strides=2), layers.Dense(2)))
    with pytest.raises(qat.QATError, match="Pass input_shape"):
        export(qmodel, tmp_path, device="npu")
    report = export(qmodel, tmp_path, int8_io=True, input_shape=(12, 12, 3), batch_size=2, validation_data=x)
    assert report.relative_error < 0.01
    assert {tensor.type for tensor in File(report.path).tensors} == {schema.TensorType.INT8, schema.TensorType.INT32}
    assert str(report).count("int8, scale") == 2


@pytest.mark.once
def test_four_bit_kernels_are_packed_and_keep_their_integers(tmp_path):
    model = chain((5, 5, 3), layers.Conv2D(33, 3, name="odd"), layers.Conv2D(64, 1, name="pointwise"))
    qmodel, x = for_litert(model, qat.Scheme(weight_bits=4))
    loose = export(qmodel, tmp_path, int8_weights=True)
    report = export(qmodel, tmp_path)
    file = File(report.path)
    for name, wrapper in wrappers(qmodel).items():
        assert file.named[f"{name}/kernel"].type == schema.TensorType.INT4
        trained = np.moveaxis(wrapper.qvalues_and_scales()[0], -1, 0)
        np.testing.assert_array_equal(file.qvalues(f"{name}/kernel").ravel(), trained.ravel())
    assert loose.size_bytes - report.size_bytes == pytest.approx((27 * 33 + 33 * 64) / 2, abs=64)
    assert (loose.details["4-bit weights"][:6], report.details["4-bit weights"][:6]) == ("0 of 2", "2 of 2")
    assert re.search(r"need LiteRT .* takes [\d.]+ times as long", report.details["Packed kernels"])
    assert "Packed kernels" not in loose.details
    assert error(outputs(qmodel, x), Runner(report.path.read_bytes()).run([x])) < 0.02


@pytest.mark.once
def test_a_bias_beside_tiny_or_dead_weights_does_not_overflow(tmp_path):
    qmodel, x = integer_models.with_tiny_channels("litert")
    report = export(qmodel, tmp_path)
    assert 2**29 < np.abs(File(report.path).qvalues("conv/bias")).max() < 2**30 * 1.001
    np.testing.assert_allclose(Runner(report.path.read_bytes()).run([x])[0], outputs(qmodel, x)[0], atol=0.05)


@pytest.mark.once
def test_a_dilated_transposed_convolution_equals_one_with_zeros_in_its_kernel(tmp_path):
    dilated, spaced, x = integer_models.dilated_and_spaced("litert")
    assert error(outputs(spaced, x), Runner(export(dilated, tmp_path).path.read_bytes()).run([x])) < 0.01


@pytest.mark.once
def test_each_call_of_a_shared_last_softmax_is_checked_against_its_own_integers(tmp_path, without_float_file):
    inputs, head = [keras.Input((6,)), keras.Input((6,))], layers.Dense(3, "softmax")
    qmodel, x = for_litert(keras.Model(inputs, [head(tensor) for tensor in inputs]))
    assert export(qmodel, tmp_path, validation_data=x, int8_io=True).relative_error < 0.01


@pytest.mark.once
def test_a_wrong_op_fails_the_layer_check_and_writes_nothing(tmp_path, monkeypatch):
    qmodel, x = for_litert()
    monkeypatch.setitem(table._ROWS, ops.Add, table._ROWS[ops.Subtract])
    with pytest.raises(qat.QATError, match=r"at 'relu\.quant' its values"):
        export(qmodel, tmp_path, validation_data=x)
    assert not list(tmp_path.iterdir())


@pytest.mark.once
@pytest.mark.filterwarnings("ignore:Weights stay in float")
@pytest.mark.parametrize(
    ("middle", "rules", "reason"),
    [
        (lambda: layers.Lambda(keras.ops.cumsum, arguments={"axis": 1}, name="odd"), (), "no int8 op for this Lambda"),
        (lambda: layers.Dense(4, name="odd"), [qat.Rule("odd", skip=True)], "leaves it in float"),
    ],
)
def test_what_would_be_float_is_named_before_training_and_needs_allow_fallback(middle, rules, reason, tmp_path):
    with pytest.warns(qat.QATWarning, match=f"export will refuse.*'odd' cannot be: .*{reason}"):
        qmodel, x = for_litert(chain((4,), layers.Dense(4), middle(), layers.Dense(2)), rules=rules)
    with pytest.raises(qat.QATError, match=f"'odd' cannot be: .*{reason}"):
        export(qmodel, tmp_path)
    with pytest.warns(qat.QATWarning, match="These layers run in float.*odd"):
        report = export(qmodel, tmp_path, allow_fallback=True, validation_data=x)
    assert list(report.float_layers) == ["odd"]
    assert len(report.integer_layers) == 2
    assert report.relative_error < 0.01


@pytest.mark.once
def test_a_format_that_does_not_fit_the_target_is_refused_with_the_remedy(tmp_path):
    model = dense_net()
    with pytest.raises(qat.QATError, match=r'quantize\(qmodel, target="litert"'):
        export(calibrated(model)[0], tmp_path)
    with pytest.raises(qat.QATError, match="quantizes only weights"):
        export(qat.quantize(model, "w8"), tmp_path)
    qmodel, _ = for_litert(model)
    for name, target in ("onnx", "onnxruntime"), ("tftrt_graph", "tensorrt"):
        with pytest.raises(qat.QATError, match=f'quantized for litert.*target="{target}"'):
            qat.export(qmodel, tmp_path / name, format=name)
    with pytest.raises(qat.QATError, match="int8_io applies to the formats litert"):
        qat.export(qmodel, tmp_path / "saved", format="saved_model", int8_io=True)
    saved = qat.export(qmodel, tmp_path / "saved", format="saved_model", validation_data=inputs_for(model))
    assert saved.relative_error < 0.01


@pytest.mark.once
@pytest.mark.allow_minor_warnings
def test_a_kernel_behind_a_move_in_float_keeps_its_integer_bias(tmp_path, without_float_file):
    x = keras.Input((5, 6, 4))
    moved = keras.ops.image.resize(layers.Dense(4)(x), (3, 9), "nearest", crop_to_aspect_ratio=True)
    qmodel, data = for_litert(randomize(keras.Model(x, layers.Dense(2)(moved))))
    report = export(qmodel, tmp_path, allow_fallback=True, validation_data=data)
    assert len(report.integer_layers) == 2
    assert report.relative_error < 0.01
