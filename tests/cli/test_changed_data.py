"""A run reports no figure of data that has since changed, and deletes nothing of the user's."""

import json
import os
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers

from qat_plugin.cli import train
from qat_plugin.cli.main import main
from qat_plugin.cli.training.fingerprints import fingerprint, fingerprint_of_a_sample
from qat_plugin.data import cache
from qat_plugin.data.splits import open_splits
from tests.images import encoded, examples, write_folder, write_records

pytestmark = pytest.mark.allow_minor_warnings
COMMAND = ["train", "float.keras", "photos", "--preprocessing", "unit", "--no-report", "--formats", "--epochs"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = keras.Sequential([keras.Input((8, 8, 3)), layers.GlobalAveragePooling2D(), layers.Dense(3, "softmax")])
    model.layers[1].kernel.assign(20 * np.eye(3))
    model.save("float.keras")
    write_folder(tmp_path / "photos/train"), write_folder(tmp_path / "photos/val", 24)


def sources(path):
    return list(open_splits(Path(path), (8, 8, 3), None, None, 0.1))


def replace_one_image():
    """One that no sample of sixteen holds."""
    images = sources("photos")[1].items
    shutil.copyfile(images[-1], images[1])


def as_folder(x, y, path):
    for number, (image, label) in enumerate(zip(x, y, strict=True)):
        (path / str(label)).mkdir(parents=True, exist_ok=True)
        # Each has the same size and time, as out of an archive.
        (file := path / str(label) / f"{number:03}.bmp").write_bytes(encoded(image, "BMP"))
        os.utime(file, ns=(0, 0))


def as_arrays(x, y, path):
    with path.open("wb") as file:
        np.savez(file, x=x, y=y)


def as_records(x, y, path):
    write_records(path, [encoded(image, "BMP") for image in x], y)
    os.utime(path, ns=(0, 0))


@pytest.mark.parametrize(("write", "name"), [(as_folder, "set"), (as_arrays, "set.npz"), (as_records, "set.tfrecord")])
def test_the_fingerprint_follows_every_pixel_and_not_the_place(write, name):
    x, y = map(np.array, examples(12))
    write(x, y, Path(name))
    seen = [fingerprint(sources(name))]
    Path("moved").mkdir()
    write(x, y, Path("moved", name))
    assert fingerprint(sources(f"moved/{name}")) == seen[0]
    for image in x:
        image[3, 4, 1] ^= 1
        write(x, y, Path(name))
        seen.append(fingerprint(sources(name)))
    assert len(set(seen)) == len(x) + 1


def test_only_changed_files_are_read_again(monkeypatch):
    list(sources("photos")[1].content())
    read = []
    monkeypatch.setattr(cache, "_content_hash", lambda file: read.append(file) or 0)
    replace_one_image()
    list(sources("photos")[1].content())
    assert len(read) == 1


@pytest.mark.parametrize("is_from_an_earlier_release", [False, True])
def test_a_run_is_refused_after_one_image_changed(is_from_an_earlier_release, capsys):
    assert main([*COMMAND, "0"]) == 0
    metrics = json.loads((record := Path("qat-run/metrics.json")).read_text())
    if is_from_an_earlier_release:
        numbered = train.Examples(train.RunSettings(**metrics["settings"]), keras.saving.load_model("float.keras"))
        sampled = {"fingerprint": fingerprint_of_a_sample(numbered.sources)}
        record.write_text(json.dumps(metrics | {"data": metrics["data"] | sampled}))
    shutil.copytree("photos", "kept")
    replace_one_image()
    assert main([*COMMAND, "0"]) == 1
    assert "did not begin with this data" in capsys.readouterr().err
    shutil.copytree("kept", "photos", dirs_exist_ok=True)
    assert main([*COMMAND, "0"]) == 0
    assert json.loads(record.read_text()) == metrics


@pytest.mark.once
@pytest.mark.slow_after(1)
@pytest.mark.parametrize("stage", ["fine_tune", "_calibrated", "export_each"])
def test_data_that_changes_during_a_run_leaves_no_figure(stage, monkeypatch, capsys):
    shutil.copytree("photos", "kept")
    assert main([*COMMAND, "1", "--output", "undisturbed"]) == 0
    capsys.readouterr()
    work = getattr(train, stage)
    with monkeypatch.context() as patch:
        patch.setattr(train, stage, lambda *args: (replace_one_image(), work(*args))[1])
        assert main([*COMMAND, "1"]) == 1
    printed = capsys.readouterr()
    assert "The data changed while this run went on" in printed.err
    assert "Accuracy" not in printed.out
    shutil.copytree("kept", "photos", dirs_exist_ok=True)
    assert main([*COMMAND, "1"]) == 0
    assert Path("qat-run/metrics.json").read_text() == Path("undisturbed/metrics.json").read_text()


def test_a_run_spares_a_kept_checkpoint_and_the_model_that_it_starts_from(monkeypatch, capsys):
    def stop(*args):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(train, "fine_tune", stop)
        assert main([*COMMAND, "1"]) != 0
    start = Path("qat-run/calibrated.keras").read_bytes()
    assert main(["train", "qat-run/calibrated.keras", *COMMAND[2:], "1"]) == 1
    assert "would replace its own input" in capsys.readouterr().err
    assert Path("qat-run/calibrated.keras").read_bytes() == start
    shutil.copyfile("qat-run/checkpoints/epoch-0.keras", "qat-run/checkpoints/epoch-0-kept.keras")
    assert main([*COMMAND, "1"]) == 0
    assert sorted(os.listdir("qat-run/checkpoints")) == ["epoch-0-kept.keras", "epoch-1.keras"]
