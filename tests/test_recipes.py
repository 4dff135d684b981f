"""Each recipe on its real architecture, for two steps at 32 pixels. Several workers are with the distribution tests."""

import ast
import re
import runpy
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import qat_plugin as qat
from qat_plugin.cli.main import main
from qat_plugin.layers.lookup import layers_of
from tests.images import write_folder, write_shards
from tests.support import wrappers

RECIPES = Path(__file__).parents[1] / "recipes"


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(recipe, application, *arguments, reach=1, **options):
        monkeypatch.chdir(tmp_path)
        model = application(input_shape=(32, 32, 3), weights=None, **options)
        # Under fresh batch norms, the signal of a deep random network would vanish or explode.
        for norm in layers_of(model, keras.layers.BatchNormalization):
            norm.momentum = 0.0
        model(np.random.default_rng(0).uniform(-reach, reach, (16, 32, 32, 3)).astype("float32"), training=True)
        model.save_weights("start.weights.h5")
        small = ["--weights=start.weights.h5", "--size=32", "--batch-size=4", "--epochs=1", "--output=out"]
        monkeypatch.setattr(sys, "argv", [recipe, *map(str, arguments), *small])
        names = runpy.run_path(str(RECIPES / recipe))
        qmodel = names["qmodel"]
        assert len(names["images"].train) == 2
        assert np.isfinite(qmodel.history.history["val_loss"]).all()
        assert Path("out/model.keras").exists()
        return names

    return run


@pytest.fixture
def imagenet(tmp_path):
    return write_shards(tmp_path / "imagenet", each=3, size=40), "--first-label=1"


@pytest.mark.once
@pytest.mark.slow
def test_mobilenet_v2_becomes_an_int8_engine(run, imagenet, capsys):
    run("mobilenet_v2_tensorrt.py", keras.applications.MobileNetV2, *imagenet)
    assert re.search(r"Layers in integer +\| 53\n", capsys.readouterr().out)
    assert Path("out/model.engine").exists()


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


@pytest.mark.once
@pytest.mark.slow
def test_mobilenet_is_distilled_to_four_bits(run, imagenet):
    names = run("mobilenet_four_bits.py", keras.applications.MobileNet, *imagenet, "--scheme=w4a4")
    row = next(row for row in qat.summary(names["qmodel"]).rows if row.name == "conv_pw_5")
    assert (row.weight_bits, row.activation_bits) == (4, 4)
    assert Path("out/model.tflite").stat().st_size < 0.75 * names["model"].count_params()


@pytest.mark.once
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::qat_plugin.QATWarning")
def test_transfer_learning_trains_the_backbone_but_not_its_statistics(run, tmp_path):
    photos = write_folder(tmp_path / "photos", each=4, size=40)
    names = run("transfer_learning.py", keras.applications.MobileNet, photos, include_top=False)
    before, after = names["backbone"], qat.strip(names["qmodel"])
    for layer, weight, moved in (("conv1", "kernel", True), ("conv1_bn", "moving_mean", False)):
        ours, theirs = after.get_layer(f"{before.name}.{layer}"), before.get_layer(layer)
        assert np.array_equal(getattr(ours, weight), getattr(theirs, weight)) != moved
    assert Path("out/classes.txt").read_text().split() == ["blue", "green", "red"]
    assert Path("out/model.onnx").exists()


@pytest.mark.parametrize("recipe", sorted(RECIPES.glob("*.py")), ids=lambda path: path.stem)
def test_recipes_use_the_public_interface_alone(recipe):
    for node in ast.walk(ast.parse(recipe.read_text())):
        assert not (isinstance(node, ast.ImportFrom) and node.module.startswith("qat_plugin"))
        if isinstance(node, ast.Attribute) and ast.unparse(node.value).split(".")[0] == "qat":
            assert node.attr in eval(ast.unparse(node.value)).__all__
