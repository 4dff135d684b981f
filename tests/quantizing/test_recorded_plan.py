"""A model remembers its target and what was registered for it."""

import contextlib

import keras
import pytest
from keras import layers

import qat_plugin as qat
from qat_plugin.tracing import registry
from tests.shapes import chain
from tests.support import calibrated, dense_net, reloaded

pytestmark = pytest.mark.filterwarnings("ignore:Weights stay in float")


@keras.saving.register_keras_serializable("tests")
class Turn(keras.Layer):
    def call(self, x):
        return keras.ops.transpose(x, (0, 2, 1))


class Projector(keras.Layer):
    def build(self, shape):
        self.rows = self.add_weight((5, shape[-1]))

    def call(self, x):
        return keras.ops.matmul(x, keras.ops.transpose(self.rows))


class Gain(keras.Layer):
    def build(self, shape):
        self.gain = self.add_weight((shape[-1],), "ones")

    def call(self, x):
        return x * self.gain


@pytest.mark.parametrize("target", ["tensorrt", "litert", "onnxruntime"])
def test_a_model_of_quantized_weights_keeps_its_target(target, tmp_path):
    with pytest.warns(qat.QATWarning, match="export will refuse") if target == "litert" else contextlib.nullcontext():
        qmodel = qat.quantize(chain((4, 3), layers.Conv1D(4, 3), layers.Dense(2)), "w8", target=target)
    assert qat.summary(reloaded(qmodel, tmp_path)).target == target
    assert qat.summary(reloaded(qat.freeze(qmodel), tmp_path)).target == target


@pytest.mark.once
@pytest.mark.filterwarnings("ignore:export will refuse")
def test_a_model_of_quantized_weights_goes_to_onnx_and_to_any_target(tmp_path):
    qmodel = qat.quantize(dense_net(), "w8", target="litert")
    assert qat.export(qmodel, tmp_path / "model.onnx", format="onnx", float16=True).path.exists()
    assert qat.summary(qat.quantize(qmodel, target="tensorrt")).target == "tensorrt"


@pytest.mark.parametrize("later", [{}, {Gain: "weighted", Turn: "other"}], ids=["none", "others"])
def test_the_loading_process_has_no_say_in_what_layers_are(later, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    qat.register_layer(Turn, "reshape")
    qat.register_layer(Projector, kernel="rows", channel_axis=0)
    model = chain((3, 4), Turn(), layers.Dense(4, name="dense"), Projector(name="projector"), Gain(name="gain"))
    qmodel, x = calibrated(model)
    rows, moved_rows = qat.summary(qmodel).rows, qat.summary(qat.quantize(qmodel, target="onnxruntime")).rows
    qmodel.save(tmp_path / "model.keras")

    monkeypatch.setattr(registry, "_registered", {})
    for cls, role in later.items():
        qat.register_layer(cls, role, kernel="gain")
    loaded = qat.load_model(tmp_path / "model.keras", custom_objects={"Projector": Projector, "Gain": Gain})
    assert qat.summary(loaded).rows == rows
    assert qat.summary(qat.quantize(loaded, target="onnxruntime")).rows == moved_rows
    report = qat.export(qat.freeze(loaded), tmp_path / "model.onnx", format="onnx", validation_data=x)
    assert report.integer_layers == ["dense", "projector"]
    assert report.float_layers == {"gain": "Gain is unknown; see register_layer"}
