import json
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import qat_plugin as qat
from qat_plugin.cli.main import main
from qat_plugin.cli.training.frozen_layers import unfreeze
from tests.images import write_folder
from tests.support import inputs_for, reloaded, wrappers

pytestmark = pytest.mark.allow_minor_warnings
COMMAND = "train float.keras photos --preprocessing unit --batch-size 4 --epochs 1 --no-report --formats"
NOTE = "2 of 3 quantized kernels are frozen"


def base():
    stack = [layers.Conv2D(4, 3, name="stem"), layers.BatchNormalization(name="norm"), layers.Conv2D(4, 1, name="mid")]
    model = keras.Sequential([keras.Input((8, 8, 3)), *stack, layers.GlobalAveragePooling2D()], name="base")
    model.trainable = False
    return model


def transferred(**mode):
    images = keras.Input((8, 8, 3))
    return keras.Model(images, layers.Dense(3, "softmax", name="head")(base()(images, **mode)))


@keras.saving.register_keras_serializable("test_frozen_layers")
class Transferred(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.base, self.head = base(), layers.Dense(3, "softmax")

    def call(self, images):
        return self.head(self.base(images))


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    transferred(training=False).save("float.keras")
    write_folder(tmp_path / "photos/train", names=("blue", "green", "red"))
    write_folder(tmp_path / "photos/val", 2, 50, names=("blue", "green", "red"))
    return lambda options: main(f"{COMMAND} {options}".split())


def test_summary_and_the_report_count_frozen_kernels():
    model = transferred()
    model.get_layer("head").enable_lora(2)
    x = inputs_for(model, 4)
    qmodel = qat.quantize(model, calibration_data=x)
    summary = qat.summary(qmodel)
    assert [row.name for row in summary.rows if row.is_frozen] == ["base.stem", "base.mid"]
    assert NOTE in str(summary)
    assert NOTE in str(qat.report(qmodel, x))
    unfreeze(qmodel)
    assert "frozen" not in str(qat.summary(qmodel))
    assert not wrappers(qmodel)["head"].kernel.trainable


@pytest.mark.parametrize("keep_class", [False, True])
def test_what_is_unfrozen_stays_so_in_a_file(keep_class, tmp_path):
    model, x = Transferred(), inputs_for(base(), 4)
    model(x)
    qmodel = qat.quantize(model, "w4a4", calibration_data=x, keep_class=keep_class)
    assert qat.summary(qmodel).frozen_kernels == 2
    unfreeze(qmodel)
    with tf.GradientTape() as tape:
        scores = qmodel(x, training=True)
    assert all(gradient is not None for gradient in tape.gradient(scores, qmodel.trainable_variables))
    loaded = reloaded(qmodel, tmp_path)
    assert qat.summary(loaded).frozen_kernels == 0
    names = [variable.name for variable in loaded.trainable_variables]
    assert names == [variable.name for variable in qmodel.trainable_variables]
    assert "gamma" not in names


@pytest.mark.slow
@pytest.mark.once
def test_train_names_frozen_kernels_and_not_the_rate(run, capsys):
    # With the classes in another order for validation, whatever is learned raises the loss.
    Path("photos/val/blue").rename("photos/val/spare")
    Path("photos/val/red").rename("photos/val/blue")
    Path("photos/val/spare").rename("photos/val/red")
    assert run("--learning-rate 100") == 0
    printed = capsys.readouterr().out
    assert printed.count(NOTE) == 2
    assert "--learning-rate" not in printed
    # As an earlier release recorded the run.
    record = Path("qat-run/metrics.json")
    metrics = json.loads(record.read_text(encoding="utf-8"))
    del metrics["settings"]["unfreeze"]
    record.write_text(json.dumps(metrics), encoding="utf-8")
    assert run("--unfreeze") == 1
    assert "unfreeze was False" in capsys.readouterr().err
    assert run("") == 0


@pytest.mark.slow
@pytest.mark.once
def test_unfreeze_trains_every_kernel_and_keeps_the_statistics(run, capsys):
    assert run("--unfreeze") == 0
    assert "frozen" not in capsys.readouterr().out
    before, after = map(qat.load_model, ("qat-run/calibrated.keras", "qat-run/checkpoints/epoch-1.keras"))
    for name, wrapper in wrappers(before).items():
        assert (wrapper.kernel.numpy() != wrappers(after)[name].kernel.numpy()).any()
    np.testing.assert_array_equal(*(model.get_layer("base.norm").get_weights() for model in (before, after)))
