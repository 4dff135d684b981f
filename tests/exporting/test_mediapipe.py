"""The real MediaPipe, in the environment that `scripts/test --slow` makes for it."""

import ctypes.util
import json
import os
import shutil
import subprocess

import keras
import numpy as np
import pytest
from keras import layers

import qat_plugin as qat
from qat_plugin.preprocessing import SCALINGS
from tests.images import examples

pytestmark = [pytest.mark.slow, pytest.mark.once, pytest.mark.filterwarnings("ignore:LiteRT's metadata")]
NAMES = ["", 'grün, "層"', "red\nwine"]
# MediaPipe reports its use to Google, so it runs where there is no network.
OFFLINE = ["unshare", "--net", "--map-root-user"]
CLASSIFY = """
import json, sys, mediapipe as mp, numpy as np

def classify(path):
    with mp.tasks.vision.ImageClassifier.create_from_model_path(path) as classifier:
        results = [classifier.classify(mp.Image(mp.ImageFormat.SRGB, photo)) for photo in np.load("photos.npy")]
    return [[(x.category_name or "", x.score) for x in each.classifications[0].categories] for each in results]

found = {}
for path in sys.argv[1:]:
    try:
        found[path] = classify(path)
    except Exception as error:
        found[path] = str(error)
json.dump(found, open("found.json", "w"))
"""
PHOTOS = examples(1)[0]
PIXELS = examples()[0].astype("float32")
# The preprocessing, and the other options of the export.
FILES = {
    **{name: (name, {}) for name in SCALINGS},
    "int8_io": ("tf", {"int8_io": True}),
    "batch": ("tf", {"batch_size": 2}),
    "no_preprocessing": ("tf", {"preprocessing": None}),
}


def by_colour(preprocessing, kernel=None, activation="softmax", size=8):
    """Its scores move with any error in the scaling, and with the order of the channels."""
    kernel = np.eye(3)[::-1] if kernel is None else kernel
    scaling = SCALINGS[preprocessing]
    kernel = (kernel[::-1] if scaling.to_bgr else kernel) * np.mean(scaling.std) / 100
    head = layers.Dense(kernel.shape[1], activation, use_bias=False)
    model = keras.Sequential([keras.Input((size, size, 3)), layers.GlobalAveragePooling2D(), head])
    head.set_weights([kernel])
    return qat.quantize(model, target="litert", calibration_data=scaling(PIXELS))


def behind(function, qmodel, dtype="float32"):
    pixels = keras.Input((8, 8, 3), dtype=dtype)
    return keras.Model(pixels, qmodel(function(pixels)))


@pytest.fixture(scope="module")
def classified(tmp_path_factory):
    """For each file, the model's scores, the export's verdict and MediaPipe's answers."""
    if not (python := os.environ.get("QAT_TEST_MEDIAPIPE_PYTHON")):
        pytest.skip("scripts/test --slow provides MediaPipe")
    if not all(map(ctypes.util.find_library, ["EGL", "GLESv2", "GL"])):
        pytest.skip("MediaPipe needs the libraries EGL, GLESv2 and GL")
    if not shutil.which("unshare") or subprocess.run([*OFFLINE, "true"]).returncode:
        pytest.skip("MediaPipe cannot be kept off the network here")
    folder = tmp_path_factory.mktemp("mediapipe")
    qmodels = {name: by_colour(name) for name in SCALINGS}
    files = {name: (qmodels[scaling], scaling, options) for name, (scaling, options) in FILES.items()}
    files["own"] = behind(keras.applications.resnet.preprocess_input, qmodels["caffe"]), "raw", {}
    files["own_torch"] = behind(keras.applications.densenet.preprocess_input, qmodels["torch"]), "raw", {}
    files["uint8"] = behind(layers.Rescaling(1 / 255), qmodels["unit"], "uint8"), "raw", {"preprocessing": None}
    free = by_colour("tf", size=None)
    files["free"] = free, "tf", {}
    files["sized"] = free, "tf", {"input_shape": (8, 8, 3)}
    is_red = by_colour("tf", np.array([[2], [-1], [-1]]), "sigmoid")
    files["one_score"] = is_red, "tf", {"class_names": ["other", "red"]}
    results = {}
    for name, (qmodel, scaling, options) in files.items():
        options = {"class_names": NAMES, "preprocessing": scaling} | options
        report = qat.export(qmodel, folder / name, format="litert", **options)
        results[name] = np.array(qmodel(SCALINGS[scaling](PHOTOS.astype("float32")))), report.details["MediaPipe"]
    np.save(folder / "photos.npy", PHOTOS)
    subprocess.run([*OFFLINE, python, "-c", CLASSIFY, *files], cwd=folder, check=True)
    found = json.loads((folder / "found.json").read_bytes())
    return {name: (*results[name], found[name]) for name in files}


@pytest.mark.parametrize("name", ["raw", "unit", "tf", "own", "own_torch", "uint8", "sized"])
def test_it_names_the_class_of_a_photo_with_the_models_scores(name, classified):
    expected, verdict, found = classified[name]
    assert verdict == "ImageClassifier takes it"
    labels = [each.replace("\n", " ") for each in NAMES]
    assert [categories[0][0] for categories in found] == labels
    np.testing.assert_allclose([[dict(each)[label] for label in labels] for each in found], expected, atol=0.02)


def test_one_score_names_the_second_class_or_none(classified):
    assert [[label for label, _ in each] for each in classified["one_score"][-1]] == [[], [], ["red"]]


@pytest.mark.parametrize(
    ("name", "ours", "theirs"),
    [
        ("torch", "one mean", "Per-channel"),
        ("caffe", "only RGB", "Only RGB"),
        ("int8_io", "Leave out int8_io", "uint8/float32"),
        ("batch", "Leave out batch_size", "1 x height"),
        ("free", "Pass input_shape", "Only RGB"),
        ("no_preprocessing", "the preprocessing", "NormalizationOptions"),
    ],
)
def test_what_it_cannot_run_it_refuses_as_the_export_foretold(name, ours, theirs, classified):
    _, verdict, found = classified[name]
    assert ours in verdict
    assert theirs in found
