import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import qat_plugin as qat
from qat_plugin.cli.main import main
from qat_plugin.versioning import FORMAT_VERSION
from tests.released.make_checkpoint import STEM, X, compiled
from tests.support import error, outputs, reloaded


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_files_of_every_format_version_open_whole(version):
    stem = Path(__file__).with_name(f"format_{version}")
    with np.load(f"{stem}.npz") as arrays:
        x, expected = arrays["x"], [arrays["y"]]
    qmodel = qat.load_model(f"{stem}.keras")
    assert error(expected, outputs(qat.freeze(qmodel), x)) < 1e-5
    assert error(expected, outputs(qat.load_model(f"{stem}_frozen.keras"), x)) < 1e-5
    assert (int(qmodel.optimizer.iterations), float(qmodel.optimizer.dynamic_scale)) == (1, 8)
    assert np.isfinite(qmodel.train_on_batch(x, x[..., :2]))


@pytest.mark.parametrize("target", ["tensorrt", "litert"])
@pytest.mark.parametrize("version", range(2, FORMAT_VERSION + 1))
def test_four_bit_files_of_each_target_open_whole(version, target):
    stem = Path(__file__).with_name(f"format_{version}")
    with np.load(f"{stem}.npz") as arrays:
        x, expected = arrays["x"], [arrays[target]]
    qmodel = qat.load_model(f"{stem}_{target}.keras")
    assert qat.summary(qmodel).target == target
    assert error(expected, outputs(qmodel, x)) < 1e-5
    assert error(expected, outputs(qat.freeze(qmodel), x)) < 1e-5


def test_a_w4a4_checkpoint_from_before_the_wider_ends_and_skips_loads_into_todays_w4a4(tmp_path):
    with np.load(f"{STEM}.npz") as arrays:
        expected = list(arrays.values())
    # The second time, from the migrated model's own checkpoint.
    for path in f"{STEM}.weights.h5", tmp_path / "again.weights.h5":
        qmodel = compiled()
        qmodel.optimizer.build(qmodel.trainable_variables)
        with pytest.warns(qat.QATWarning, match="The file has 4 bits"):
            qmodel.load_weights(path)
        assert error(expected, outputs(qmodel, X)) < 1e-6
        assert int(qmodel.optimizer.iterations) == 3
        qmodel.save_weights(tmp_path / "again.weights.h5")
    assert error(expected, outputs(reloaded(qmodel, tmp_path), X)) < 1e-6
    assert np.isfinite(qmodel.train_on_batch(X, X)).all()


@pytest.mark.filterwarnings("ignore::qat_plugin.QATWarning")
def test_a_stopped_run_goes_on_in_another_place(tmp_path):
    output = shutil.copytree(Path(__file__).with_name("run_1"), tmp_path / "run") / "output"
    (first,) = json.loads((output / "metrics.json").read_text())["epochs"]
    assert main(["train", "--settings", str(output / "settings.json"), "--output", str(output)]) == 0
    kept, second = json.loads((output / "metrics.json").read_text())["epochs"]
    assert kept == first
    assert second["val_loss"] == pytest.approx(first["val_loss"], rel=0.1)
    resumed = qat.load_model(output / "checkpoints/epoch-2.keras")
    assert (int(resumed.optimizer.iterations.numpy()), resumed.get_layer("a").grid.bits) == (6, 6)
