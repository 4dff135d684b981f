"""Each recipe with small arguments. Those of `keras.applications` take two steps at 32 pixels."""

import ast
import csv
import itertools
import re
import runpy
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import qat_plugin as qat
from qat_plugin.cli.main import main
from qat_plugin.layers.lookup import layers_of
from tests import hub
from tests.images import write_folder, write_shards
from tests.support import wrappers

RECIPES = Path(__file__).parents[1] / "recipes"


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Runs a recipe in an empty folder, and gives its variables."""
    monkeypatch.chdir(tmp_path)

    def script(recipe, *arguments):
        monkeypatch.setattr(sys, "argv", [recipe, *map(str, arguments), "--output=out"])
        return runpy.run_path(str(RECIPES / recipe))

    return script


@pytest.fixture
def run(script):
    def run(recipe, application, *arguments, reach=1, **options):
        model = application(input_shape=(32, 32, 3), weights=None, **options)
        # Under fresh batch norms, the signal of a deep random network would vanish or explode.
        for norm in layers_of(model, keras.layers.BatchNormalization):
            norm.momentum = 0.0
            # At zero, it would amplify rounding as no trained network does, and export would refuse it.
            norm.beta.assign(norm.beta + 1.5)
        model(np.random.default_rng(0).uniform(-reach, reach, (16, 32, 32, 3)).astype("float32"), training=True)
        model.save_weights("start.weights.h5")
        small = ["--weights=start.weights.h5", "--size=32", "--batch-size=4", "--epochs=1"]
        names = script(recipe, *arguments, *small)
        qmodel = names["qmodel"]
        assert len(names["images"].train) == 2
        assert np.isfinite(qmodel.history.history["val_loss"]).all()
        assert Path("out/model.keras").exists()
        return names

    return run


@pytest.fixture
def imagenet(tmp_path):
    return write_shards(tmp_path / "imagenet", each=3, size=40), "--first-label=1"


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.skipif(
    not tf.__version__.startswith("2.17"), reason="its end needs TF-TRT's segmenter, of TensorFlow 2.17"
)
def test_resnet50_trains_in_float16_and_is_one_engine(run, imagenet, capsys):
    qmodel = run("resnet50_tftrt.py", keras.applications.ResNet50, *imagenet, "--format=tftrt_graph", reach=128)[
        "qmodel"
    ]
    assert wrappers(qmodel)["conv3_block1_1_conv"].layer.compute_dtype == "float16"
    assert "loss_scale" in qmodel.history.history
    assert re.search(r"in integer +\| 54\nLayers in float +\| 0\n.*Layer by layer", capsys.readouterr().out, re.DOTALL)
    assert main(["build", "out/tftrt_graph", "--check"]) == 0


def tiny_backbone(shape, **_):
    """It has MobileNet's first names."""
    stack = [
        keras.layers.Conv2D(16, 3, strides=2, name="conv1"),
        keras.layers.BatchNormalization(name="conv1_bn"),
        keras.layers.ReLU(),
        keras.layers.Conv2D(32, 3, strides=2, activation="relu"),
        keras.layers.Conv2D(64, 3, activation="relu"),
        keras.layers.GlobalAveragePooling2D(),
    ]
    return keras.Sequential([keras.Input(shape), *stack], name="tiny")


def assert_backbone_trained_but_not_its_statistics(names):
    before, after = names["backbone"], qat.strip(names["qmodel"])
    for layer, weight, moved in (("conv1", "kernel", True), ("conv1_bn", "moving_mean", False)):
        ours, theirs = after.get_layer(f"{before.name}.{layer}"), before.get_layer(layer)
        assert np.array_equal(getattr(ours, weight), getattr(theirs, weight)) != moved


@pytest.mark.once
@pytest.mark.slow
def test_transfer_learning_gains_from_fine_tuning(script, monkeypatch, capsys):
    keras.utils.set_random_seed(0)
    monkeypatch.setattr(keras.applications, "MobileNet", tiny_backbone)
    (x, y), (x_test, y_test) = qat.data.load_sample()
    x, x_test = ((255 * images).round().astype("uint8").repeat(3, -1) for images in (x, x_test))
    np.savez("clothes.npz", x_train=x, y_train=y, x_test=x_test, y_test=y_test)
    names = script("transfer_learning.py", "clothes.npz", "--size=16", "--epochs=2")
    results = names["results"]
    assert results["calibrated"] > results["float"] - 0.02
    assert results["fine-tuned"] > max(results["float"], results["calibrated"]) + 0.04
    assert re.search(r"float [\d.]+%, calibrated [\d.]+%, fine-tuned [\d.]+%", capsys.readouterr().out)
    assert_backbone_trained_but_not_its_statistics(names)
    assert Path("out/classes.txt").read_text().split() == list("0123456789")
    assert Path("out/model.onnx").exists()


@pytest.mark.exhaustive
@pytest.mark.once
@pytest.mark.slow
@pytest.mark.allow_minor_warnings
def test_transfer_learning_takes_mobilenet_and_a_folder(run, tmp_path):
    photos = write_folder(tmp_path / "photos", each=4, size=40)
    # Two steps have no warm-up, and at the usual rate the last would take a random network out of its ranges.
    names = run("transfer_learning.py", keras.applications.MobileNet, photos, "--learning-rate=1e-6", include_top=False)
    assert_backbone_trained_but_not_its_statistics(names)
    assert Path("out/classes.txt").read_text().split() == ["blue", "green", "red"]
    assert Path("out/model.onnx").exists()


@pytest.mark.once
@pytest.mark.slow
def test_the_detector_keeps_its_loss_and_its_precision(script):
    names = script("detector.py", "--float-epochs=3", "--epochs=1")
    results, exported = names["results"], names["exported"]
    assert isinstance(names["qmodel"], names["Detector"])
    assert results["float"] > 0.6
    assert min(results["calibrated"], results["fine-tuned"]) > results["float"] - 0.03
    assert len(exported.integer_layers) == 6
    assert exported.relative_error < 0.02


@pytest.mark.once
@pytest.mark.slow
def test_the_gru_becomes_a_header_that_classifies(script, capsys):
    names = script("microcontroller.py", "--float-epochs=2", "--epochs=1")
    assert names["float_accuracy"] > 0.6
    assert names["exported"].accuracy > names["float_accuracy"] - 0.03
    printed, header = capsys.readouterr().out.replace(",", ""), Path("out/model.h").read_text()
    flash, arena = (
        int(re.search(rf"^{name} .*: (\d+) bytes", printed, re.MULTILINE)[1]) for name in ("Flash", "Arena")
    )
    assert f"model_size = {flash};" in header
    assert f"model_arena_size = {arena} " in header
    assert flash < 4 * names["model"].count_params()


def write_reviews(path):
    """And gives their words. A review has a comma, which a CSV file must quote."""
    kinds = [("dull", "slow", "bad"), ("good", "fast", "fine")]
    nouns = ["film", "plot", "cast", "book", "play"]
    rows = [
        (label, f"a {first}, {second} {noun}")
        for label, kind in enumerate(kinds)
        for first, second, noun in itertools.product(kind, kind, nouns)
    ]
    with path.open("w", newline="") as file:
        csv.writer(file, "excel-tab" if path.suffix == ".tsv" else "excel").writerows([("label", "text"), *rows])
    return ["a", ",", *kinds[0], *kinds[1], *nouns]


def tiny_classifier(words):
    models, words = hub.keras_hub().models, ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    preprocessor = models.DistilBertTextClassifierPreprocessor(models.DistilBertTokenizer(words), sequence_length=16)
    backbone = models.DistilBertBackbone(len(words), 1, 2, 32, 64, max_sequence_length=16)
    return models.DistilBertTextClassifier(backbone, num_classes=2, preprocessor=preprocessor)


@pytest.mark.once
@pytest.mark.slow
def test_a_backbones_preset_learns_its_texts_and_the_file_knows_them(script):
    model = tiny_classifier(write_reviews(Path("reviews.csv")))
    model.backbone.save_to_preset("preset")
    model.preprocessor.tokenizer.save_to_preset("preset")
    training = "--new-head", "--float-epochs=5", "--learning-rate=3e-3", "--batch-size=8"
    names = script("transformer.py", "preset", "reviews.csv", "--length=8", *training)
    assert list(names["results"]) == ["float", "calibrated", "ONNX Runtime"]
    assert min(names["results"].values()) > 0.9
    assert len(names["exported"].integer_layers) >= 8


@pytest.mark.once
@pytest.mark.slow
def test_a_classifiers_preset_keeps_its_head_and_is_fine_tuned(script):
    model = tiny_classifier(write_reviews(Path("reviews.tsv")))
    model.save_to_preset("preset")
    names = script("transformer.py", "preset", "reviews.tsv", "--length=8", "--epochs=1")
    assert np.array_equal(names["model"].output_dense.kernel, model.output_dense.kernel)
    assert list(names["results"]) == ["float", "calibrated", "fine-tuned", "ONNX Runtime"]
    assert names["qmodel"].optimizer.iterations == 5
    assert names["exported"].relative_error < 0.05


@pytest.mark.once
@pytest.mark.slow
def test_the_transformer_recipe_imports_keras_hub_unaided_and_names_its_columns(tmp_path):
    hub.keras_hub()
    (tmp_path / "texts.csv").write_text("a good film,1\n" * 9)
    command = [sys.executable, RECIPES / "transformer.py", "preset", "texts.csv"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2
    assert "texts.csv needs a first line that names the columns text and label" in done.stderr


@pytest.mark.parametrize("recipe", sorted(RECIPES.glob("*.py")), ids=lambda path: path.stem)
def test_recipes_use_the_public_interface_alone(recipe):
    for node in ast.walk(ast.parse(recipe.read_text())):
        assert not (isinstance(node, ast.ImportFrom) and node.module.startswith("qat_plugin"))
        if isinstance(node, ast.Attribute) and ast.unparse(node.value).split(".")[0] == "qat":
            assert node.attr in eval(ast.unparse(node.value)).__all__
