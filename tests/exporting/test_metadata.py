import ctypes
import json
import shutil
import subprocess
import zipfile
from importlib.util import find_spec

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from flatbuffers.table import Table
from keras import layers

import qat_plugin as qat
from qat_plugin.exporting.litert.runtime import Runner
from qat_plugin.exporting.metadata.arguments import metadata_for
from qat_plugin.exporting.metadata.c_source import constants
from qat_plugin.exporting.metadata.content import Metadata
from qat_plugin.preprocessing import SCALINGS, Scaling, scaling_of
from qat_plugin.tracing.tracer import trace
from tests.shapes import chain
from tests.support import assert_same, calibrated, inputs_for

pytestmark = pytest.mark.once
NAMES = ['a, "b" \\n', "", "café 層 🐈", " same", " same", "??/ */"]
TF = {"name": "tf", "to_bgr": False, "mean": [127.5], "std": [127.5]}


def classifier(classes=6, activation="softmax", channels=3):
    return chain((4, 4, channels), layers.Conv2D(2, 3), layers.Flatten(), layers.Dense(classes, activation))


@pytest.fixture(scope="module")
def qmodel():
    return calibrated(classifier(), target="litert")[0]


def field(table, slot):
    return table.Offset(4 + 2 * slot)


def inner(table, slot, index=None):
    """The table in that slot, or at `index` of the list there."""
    place = table.Pos + field(table, slot) if index is None else table.Vector(field(table, slot)) + 4 * index
    return Table(table.Bytes, table.Indirect(place))


def floats(table, slot):
    return np.frombuffer(table.Bytes, "<f4", table.VectorLen(field(table, slot)), table.Vector(field(table, slot)))


def text(table, slot):
    return table.String(table.Pos + field(table, slot)).decode()


def subgraph_metadata(path):
    model = schema.Model.GetRootAs(path.read_bytes())
    assert model.Metadata(0).Name() == b"TFLITE_METADATA"
    content = model.Buffers(model.Metadata(0).Buffer()).DataAsNumpy().tobytes()
    assert content[4:8] == b"M001"
    return inner(Table(content, int.from_bytes(content[:4], "little")), 3, 0)


def packed(path, name):
    with zipfile.ZipFile(path) as archive:
        assert archive.getinfo(name).compress_type == zipfile.ZIP_STORED
        return archive.read(name).decode()


def test_a_litert_file_has_both_in_the_standard_fields_and_computes_the_same(qmodel, tmp_path):
    plain = qat.export(qmodel, tmp_path / "m.tflite", format="litert").path.read_bytes()
    assert b"TFLITE_METADATA" not in plain
    report = qat.export(qmodel, tmp_path / "m.tflite", format="litert", class_names=NAMES, preprocessing="torch")
    graph = subgraph_metadata(report.path)
    normalization = inner(inner(inner(graph, 2, 0), 4, 0), 1)
    assert floats(normalization, 0) == pytest.approx(SCALINGS["torch"].mean)
    assert floats(normalization, 1) == pytest.approx(SCALINGS["torch"].std)
    labels = text(inner(inner(graph, 3, 0), 6, 0), 0)
    assert packed(report.path, labels).split("\n") == [*NAMES, ""]
    assert "one mean" in report.details["MediaPipe"]
    x = [np.random.default_rng(0).normal(size=(2, 4, 4, 3))]
    assert_same(Runner(plain).run(x), Runner(report.path.read_bytes()).run(x))
    assert qat.export(qmodel, report.path, format="litert").path.read_bytes() == plain


def test_what_the_standard_fields_cannot_hold_is_told_and_kept_beside_them(qmodel, tmp_path):
    names = ["a\nb", "c\r\nd", "e\u2028", "f\0g", "h", "\n"]
    with pytest.warns(qat.QATWarning) as caught:
        report = qat.export(qmodel, tmp_path / "m.tflite", format="litert", class_names=names, preprocessing="caffe")
    assert ["BGR" in str(each.message) for each in caught] == [True, False]
    assert packed(report.path, "labels.txt").splitlines() == ["a b", "c d", "e ", "f g", "h", " "]
    exact = json.loads(packed(report.path, "metadata.json"))
    assert (exact["class_names"], exact["preprocessing"]["to_bgr"]) == (names, True)
    image = inner(inner(inner(subgraph_metadata(report.path), 2, 0), 3), 1)
    assert not field(image, 0), "The color space must be unknown"


def test_the_image_and_the_scores_are_found_among_several_ends(tmp_path):
    size, image = keras.Input((2,), name="a_size"), keras.Input((2, 2, 3), name="image")
    x = layers.Concatenate()([size, layers.Flatten()(image)])
    ends = {"box": layers.Dense(4)(x), "kind": layers.Dense(4, "softmax")(x)}
    qmodel, _ = calibrated(keras.Model([size, image], ends), "w8", target="litert")
    report = qat.export(qmodel, tmp_path / "m.tflite", format="litert", class_names=list("wxyz"), preprocessing="tf")
    graph, runner = subgraph_metadata(report.path), Runner(report.path.read_bytes())
    for slot, tensors, described in (2, runner.inputs, "image"), (3, runner.outputs, "kind"):
        entries = [inner(graph, slot, index) for index in range(2)]
        assert [text(entry, 0) for entry in entries] == [tensor["name"] for tensor in tensors]
        assert [text(entry, 0) for entry in entries if field(entry, 3)] == [described]


@pytest.mark.parametrize("target", ["tensorrt", "onnxruntime"])
def test_an_onnx_file_has_both_as_json(target, tmp_path):
    names = ["a\nb", *NAMES[1:]]
    qmodel, _ = calibrated(classifier(), target=target)
    options = {"class_names": np.array(names), "preprocessing": lambda x: x / 127.5 - 1}
    report = qat.export(qmodel, tmp_path / "m.onnx", format="onnx", **options)
    stored = {entry.key: json.loads(entry.value) for entry in onnx.load(report.path).metadata_props}
    assert stored == {"class_names": names, "preprocessing": TF}


def test_a_saved_model_has_both_among_its_extra_assets_and_can_be_replaced(qmodel, tmp_path):
    qat.export(qmodel, tmp_path / "m", format="saved_model", class_names=NAMES, preprocessing="tf")
    file = tmp_path / "m/assets.extra/qat_plugin_metadata.json"
    assert json.loads(file.read_bytes()) == {"class_names": NAMES, "preprocessing": TF}
    qat.export(qmodel, tmp_path / "m", format="saved_model")
    assert not file.exists()


@pytest.mark.skipif(not find_spec("tflite_micro"), reason="needs the extra micro")
def test_a_microcontroller_gets_constants_beside_the_same_model(qmodel, tmp_path):
    plain = qat.export(qmodel, tmp_path / "m.h", device="micro").path.read_text()
    source = qat.export(qmodel, tmp_path / "m.h", device="micro", class_names=NAMES).path.read_text()
    assert source.startswith(plain)
    assert "m_class_names[]" in source.removeprefix(plain)
    with pytest.raises(qat.QATError, match=r"Leave out class_names.*flash.*model\.h"):
        qat.export(qmodel, tmp_path / "m.tflite", device="micro", class_names=NAMES)


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
@pytest.mark.parametrize("compiler", [["cc", "-std=c11"], ["c++", "-std=c++11"]])
def test_the_constants_compile_to_the_same_text(compiler, tmp_path):
    names = (*NAMES, "a\n1")
    source = tmp_path / "m.c"
    source.write_text(constants(Metadata(names, scaling=SCALINGS["caffe"]), source), "ascii")
    flags = ["-Wall", "-Werror", "-pedantic", "-shared", "-fPIC", "m.c", "-om.so"]
    subprocess.run([*compiler, *flags], cwd=tmp_path, check=True)
    library = ctypes.CDLL(str(tmp_path / "m.so"))
    assert tuple(name.decode() for name in (ctypes.c_char_p * len(names)).in_dll(library, "m_class_names")) == names
    assert list((ctypes.c_float * 3).in_dll(library, "m_mean")) == pytest.approx(SCALINGS["caffe"].mean)
    assert list((ctypes.c_float * 3).in_dll(library, "m_std")) == [1, 1, 1]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (keras.applications.resnet.preprocess_input, SCALINGS["caffe"]),
        (keras.applications.densenet.preprocess_input, SCALINGS["torch"]),
        (keras.applications.efficientnet.preprocess_input, SCALINGS["raw"]),
        (layers.Rescaling(1 / 255), SCALINGS["unit"]),
        (lambda x: tf.cast(x, tf.float32) / 64 - 2, Scaling((128,), (64,))),
        (lambda x: (x[..., ::-1] - [1, 2, 3]) / 4, Scaling((1, 2, 3), (4,), to_bgr=True)),
        (lambda x: 1 - x / 255, Scaling((255,), (-255,))),
        (tf.image.per_image_standardization, None),
        (tf.image.flip_left_right, None),
        (tf.image.rgb_to_grayscale, None),
        (lambda x: x / x.max((1, 2, 3), keepdims=True), None),
        (lambda x: (x / 255) ** 1.01, None),
    ],
)
def test_a_function_is_known_by_what_it_does(function, expected):
    assert scaling_of(function, (4, 4, 3)) == expected


@pytest.mark.parametrize(("activation", "threshold"), [("sigmoid", 0.5), (None, 0.0)])
def test_one_score_takes_two_names(activation, threshold):
    assert metadata_for(trace(classifier(1, activation)), [b"no", 1], None) == Metadata(("no", "1"), 0, threshold)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"class_names": NAMES[1:]}, r"5 names, but the model gives \(None, 6\)"),
        ({"class_names": []}, "0 names"),
        ({"class_names": "abcdef"}, "a list of names"),
        ({"class_names": set("abcdef")}, "a list of names"),
        ({"class_names": ["\udc80", *NAMES[1:]]}, "not valid in UTF-8"),
        ({"preprocessing": "imagenet"}, "Choose from raw"),
        ({"preprocessing": np.sqrt}, "does something else"),
        ({"preprocessing": lambda x, y: x}, "fails on a float32 batch"),
        ({"preprocessing": Scaling((1, 2))}, "3 channel"),
        ({"preprocessing": "tf", "format": "stablehlo"}, "Leave out preprocessing.*saved_model, onnx, litert"),
        ({"class_names": NAMES, "format": "tftrt_graph"}, "Leave out class_names"),
    ],
)
def test_mistakes_are_refused_before_anything_is_frozen(options, message, qmodel, tmp_path, monkeypatch):
    monkeypatch.setattr("qat_plugin.exporting.pipeline.frozen_graph", None)
    with pytest.raises(qat.QATError, match=message):
        qat.export(qmodel, tmp_path / "m", **{"format": "litert"} | options)


def test_the_callback_refuses_wrong_names_before_training_and_stores_right_ones(tmp_path):
    qmodel, x = calibrated(classifier(), target="litert")
    qmodel.compile("sgd", "sparse_categorical_crossentropy")

    def fit(names):
        callback = qat.callbacks.ExportModel(tmp_path / "m.tflite", format="litert", class_names=names)
        qmodel.fit(x, np.zeros(len(x)), callbacks=[callback], verbose=0)

    with pytest.raises(qat.QATError, match="2 names"):
        fit(["a", "b"])
    assert int(qmodel.optimizer.iterations) == 0
    fit(NAMES)
    assert json.loads(packed(tmp_path / "m.tflite", "metadata.json")) == {"class_names": NAMES}


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("openvino"), reason="needs the extra openvino")
def test_openvino_runs_a_file_that_has_the_archive_behind_it(qmodel, tmp_path):
    options = {"class_names": NAMES, "preprocessing": "tf", "validation_data": inputs_for(qmodel)}
    report = qat.export(qmodel, tmp_path / "m.tflite", device="openvino", **options)
    assert report.relative_error < 0.03
    assert json.loads(packed(report.path, "metadata.json"))["preprocessing"] == TF
