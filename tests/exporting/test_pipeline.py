import os
import sys

import keras
import numpy as np
import pytest
from keras import layers

import qat_plugin as qat
from qat_plugin.exporting.tftrt import availability
from tests.shapes import chain
from tests.support import calibrated, dense_net, outputs


@pytest.fixture(scope="module")
def trained():
    return calibrated(dense_net())


@pytest.fixture
def hide(monkeypatch, tmp_path_factory):
    """Makes packages fail to import, in this process and in the workers that it starts."""
    folder = tmp_path_factory.mktemp("hidden")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)

    def hide(package):
        monkeypatch.setitem(sys.modules, package, None)
        (folder / f"{package}.py").write_text("raise ImportError('hidden')")

    return hide


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("format", ["saved_model", "onnx"])
def test_a_failed_check_leaves_the_earlier_export_and_nothing_else(trained, format, tmp_path):
    path = tmp_path / "new folder" / "modèle"
    qat.export(trained[0], path, format=format)
    qat.export(trained[0], path, format=format)
    before = contents(tmp_path)
    noisy = layers.Lambda(lambda x: x + sys.modules["tensorflow"].random.uniform((3,), 0, 9))
    qmodel, x = calibrated(chain((6,), layers.Dense(3), noisy))
    with pytest.raises(qat.QATError, match=r"gives other outputs on each run"):
        qat.export(qmodel, path, format=format, validation_data=x)
    assert contents(tmp_path) == before


def test_the_report_says_what_was_and_was_not_measured(trained, tmp_path):
    qmodel, x = trained
    report = qat.export(qmodel, tmp_path / "m.onnx", format="onnx")
    assert report.size_bytes == (tmp_path / "m.onnx").stat().st_size
    assert report.top1_agreement is None
    assert "Not checked: Outputs were not compared" in str(report)

    labels = outputs(qmodel, x)[0].argmax(-1)
    labels[:4] = (labels[:4] + 1) % 3
    for truth in (labels, np.eye(3)[labels]):
        report = qat.export(qmodel, tmp_path / "m.onnx", format="onnx", validation_data=(x, truth))
        assert (report.samples, report.top1_agreement, report.accuracy, report.not_checked) == (16, 1, 0.75, [])


@pytest.mark.parametrize(
    ("package", "format", "extra"),
    [("tf2onnx", "onnx", "onnx"), ("onnxruntime", "onnx", "onnx"), ("tensorrt_rtx", "tensorrt", "tensorrt-rtx")],
)
def test_a_missing_package_names_its_extra(trained, package, format, extra, tmp_path, hide):
    hide(package)
    with pytest.raises(qat.QATError, match=rf"qat-plugin\[{extra}\]"):
        qat.export(trained[0], tmp_path / "m", format=format)
    assert not contents(tmp_path)


@pytest.mark.parametrize(
    ("format", "message"), [("tensorrt", r"qat-plugin\[tensorrt-rtx\]"), ("tftrt", "TF-TRT cannot run here")]
)
def test_a_missing_builder_is_found_before_training(format, message, tmp_path, monkeypatch, hide):
    for package in "tensorrt", "tensorrt_rtx":
        hide(package)
    monkeypatch.setattr(availability, "why_no_segmenter", lambda: "it is missing")
    qmodel, x = calibrated(dense_net())
    qmodel.compile("sgd", "mse")
    with pytest.raises(qat.QATError, match=message):
        qmodel.fit(x, x[:, :3], callbacks=[qat.callbacks.ExportModel(tmp_path / "m", format=format)], verbose=0)
    assert int(qmodel.optimizer.iterations) == 0


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("m", {"format": "engine"}, "Choose from saved_model"),
        ("m", {"format": "saved_model", "float16": True}, "applies to the formats onnx"),
        ("m", {"format": "onnx", "batch_size": (8, 4, 1)}, "rising"),
        ("m", {"format": "onnx", "batch_size": 0}, "positive"),
        ("m", {"format": "onnx", "input_shape": (7,)}, "does not fit"),
        ("m", {"format": "onnx", "validation_data": np.ones((2, 5))}, "validation_data gives batches"),
        ("", {"format": "onnx"}, "is a folder"),
        ("", {"format": "saved_model"}, "such as notes.txt"),
        ("notes.txt", {"format": "saved_model"}, "is a file"),
        ("notes.txt/m", {"format": "onnx"}, "Cannot write"),
    ],
)
def test_bad_arguments_are_explained_and_lose_nothing(trained, name, options, message, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(qat.QATError, match=message):
        qat.export(trained[0], tmp_path / name, **options)
    assert contents(tmp_path) == {tmp_path / "notes.txt": b"mine"}


@pytest.mark.parametrize("format", ["saved_model", "tensorrt"])
def test_unusual_names_are_kept(format, tmp_path):
    inputs = keras.Input((6,), name="Input-1.a")
    qmodel, x = calibrated(keras.Model(inputs, layers.Dense(3, name="Out-1.b")(inputs)))
    assert qat.export(qmodel, tmp_path / "m", format=format, validation_data=x).integer_layers == ["Out-1.b"]


@pytest.mark.allow_minor_warnings
@pytest.mark.filterwarnings("ignore:export will refuse")
def test_a_vocabulary_is_named_with_a_way_that_works(tmp_path):
    lookup = layers.IntegerLookup(vocabulary=[1, 2], output_mode="multi_hot", name="words")
    qmodel, x = calibrated(chain((3,), lookup, layers.Dense(2), dtype="int64"))
    with pytest.raises(qat.QATError, match=r"'words.*vocabulary table.*freeze\(qmodel\)\.export"):
        qat.export(qmodel, tmp_path / "m", format="saved_model")
    qat.freeze(qmodel).export(str(tmp_path / "m"), verbose=False)
    served = sys.modules["tensorflow"].saved_model.load(str(tmp_path / "m"))
    np.testing.assert_allclose(served.serve(x), qmodel(x), atol=1e-5)
