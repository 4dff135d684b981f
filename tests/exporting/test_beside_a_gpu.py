"""An export is the same, and passes the same checks, on a machine whose TensorFlow sees a GPU."""

import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from tensorflow.core.protobuf import saved_model_pb2

import qat_plugin as qat
from qat_plugin.exporting.saved_model import count_ops
from tests.shapes import chain
from tests.support import calibrated

pytestmark = [
    pytest.mark.allow_minor_warnings,
    pytest.mark.usefixtures("without_float_file"),
]
TF32 = tf.config.experimental


def see_a_gpu(monkeypatch):
    for name, module in list(sys.modules.items()):
        for probe, answer in (("_is_gpu_available", True), ("_cpu_only", False)):
            if name.startswith("keras.src.backend.tensorflow.") and probe in vars(module):
                monkeypatch.setattr(module, probe, lambda answer=answer: answer)


@pytest.fixture
def tensor_float_32(monkeypatch):
    """Convolutions keep 10 bits of their operands, in graphs too, whenever the setting is on as they run."""
    exact, seen = layers.Conv2D.convolution_op, []

    def short(values):
        seen.append(TF32.tensor_float_32_execution_enabled())
        return ((values.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32) if seen[-1] else values

    def convolve(layer, *operands):
        return exact(layer, *(tf.ensure_shape(tf.numpy_function(short, [x], x.dtype), x.shape) for x in operands))

    def during_checks(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(layers.Conv2D, "convolution_op", convolve)
            return verify(*arguments)

    verify = qat.exporting.pipeline._verify
    monkeypatch.setattr(qat.exporting.pipeline, "_verify", during_checks)
    yield seen
    TF32.enable_tensor_float_32_execution(True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "format", "setting"),
    [("tensorrt", "onnx", True), ("litert", "litert", True), ("tensorrt", "saved_model", False)],
)
def test_checks_run_in_true_float32_and_leave_the_setting(target, format, setting, tensor_float_32, tmp_path):
    qmodel, x = calibrated(target=target)
    TF32.enable_tensor_float_32_execution(setting)
    qat.export(qmodel, tmp_path / "file", format=format, validation_data=x)
    assert set(tensor_float_32) == {False}
    with pytest.raises(qat.QATError, match="NaN"):
        qat.export(qmodel, tmp_path / "file", format=format, validation_data=x * np.nan)
    assert TF32.tensor_float_32_execution_enabled() == setting


def test_recurrent_layers_export_without_cudnn(monkeypatch, tmp_path):
    stack = layers.Bidirectional(layers.LSTM(3, return_sequences=True)), layers.GRU(3, name="gru")
    model = chain((4, 3), layers.Conv1D(4, 1), *stack, layers.Dense(2))
    qmodel, x = calibrated(model, rules=[qat.Rule("gru", skip=True)])
    qat.export(qmodel, tmp_path / "alone", format="saved_model")
    see_a_gpu(monkeypatch)
    qmodel.get_layer("gru").use_cudnn = True
    assert "CudnnRNNV3" in str(tf.function(qmodel).get_concrete_function(x).graph.as_graph_def())
    qat.export(qmodel, tmp_path / "beside", format="saved_model", validation_data=x)
    assert count_ops(tmp_path / "beside") == count_ops(tmp_path / "alone")
    assert qat.export(qmodel, tmp_path / "model.onnx", format="onnx", validation_data=x).relative_error < 0.01
    assert qmodel.get_layer("gru").use_cudnn is True


@pytest.mark.skipif(keras.__version__.startswith("3.12"), reason="it cannot calibrate such a model on a CPU")
def test_channels_first_layers_export_in_the_form_that_a_cpu_runs(monkeypatch, tmp_path):
    first = {"data_format": "channels_first"}
    skipped = layers.SeparableConv2D(4, 1, activation="softmax", name="skipped", **first)
    model = chain((3, 6, 6), layers.Conv2D(4, 3, **first), layers.DepthwiseConv2D(3, **first), skipped)
    qmodel, x = calibrated(model, rules=[qat.Rule("skipped", skip=True)])
    expected = qmodel.predict(x, verbose=0)
    qat.export(qmodel, tmp_path / "alone", format="saved_model")
    see_a_gpu(monkeypatch)
    qat.export(qmodel, tmp_path / "beside", format="saved_model", validation_data=x)
    assert count_ops(tmp_path / "beside") == count_ops(tmp_path / "alone")
    saved = saved_model_pb2.SavedModel.FromString((tmp_path / "beside" / "saved_model.pb").read_bytes())
    assert "NCHW" not in str(saved.meta_graphs[0].graph_def)
    np.testing.assert_allclose(tf.saved_model.load(str(tmp_path / "beside")).serve(x), expected, atol=0.01)


@pytest.mark.slow
@pytest.mark.once
def test_checks_find_their_variables_on_the_device_that_computes(tmp_path):
    script = Path(__file__).with_name("two_devices.py")
    done = subprocess.run([sys.executable, script, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["grouped", "in_scope", "softmax"]
