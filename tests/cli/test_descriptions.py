"""The class names and the preprocessing that the commands put into their exports."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from keras import layers

from qat_plugin.cli.main import main
from qat_plugin.cli.training.folder import description_of_run
from tests.images import examples, write_folder
from tests.shapes import chain

pytestmark = [pytest.mark.once, pytest.mark.allow_minor_warnings]
NAMES = ["blå", "green", "red"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chain((8, 8, 3), layers.GlobalAveragePooling2D(), layers.Dense(3, "softmax")).save("float.keras")
    write_folder(tmp_path / "photos", names=NAMES)
    x, y = examples()
    np.savez("scaled.npz", x=x / 255, y=y)


def stored(path):
    entries = {entry.key: json.loads(entry.value) for entry in onnx.load(path).metadata_props}
    return entries.get("class_names"), entries.get("preprocessing", {}).get("mean")


def exported(arguments):
    assert main(f"export {arguments} m.onnx --format onnx".split()) == 0
    return stored("m.onnx")


@pytest.mark.slow
def test_a_run_describes_its_exports_also_when_resumed_and_later(capsys):
    command = "train float.keras photos --mean 100 --std 50 --epochs 0 --no-report --formats"
    assert main(command.split()) == 0
    assert main([*command.split(), "onnx", "tftrt_graph"]) == 0
    assert "tftrt_graph gets neither class names nor the preprocessing" in capsys.readouterr().out
    assert stored("qat-run/model.onnx") == exported("qat-run/model.keras") == (NAMES, [100])
    assert exported("--class-names a b c --preprocessing tf qat-run/model.keras") == (list("abc"), [127.5])
    assert description_of_run(Path("qat-run/checkpoints/epoch-0.keras")).class_names == NAMES
    assert description_of_run(Path("qat-run/another.keras")).class_names is None


@pytest.mark.slow
def test_arrays_that_are_scaled_already_say_nothing_of_pixels():
    assert (
        main(
            [
                "train",
                "float.keras",
                "scaled.npz",
                "--preprocessing",
                "raw",
                "--epochs",
                "0",
                "--no-report",
                "--formats",
                "onnx",
            ]
        )
        == 0
    )
    assert stored("qat-run/model.onnx") == (list("012"), None)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--calibration-data photos --preprocessing tf", (NAMES, [127.5])),
        ("--class-names red blå green --calibration-data photos --preprocessing raw", (["red", "blå", "green"], [0])),
        ("--calibration-data photos/red --preprocessing tf", (None, [127.5])),
        ("--class-names a b c --calibration-data scaled.npz", (list("abc"), None)),
        ("--class-names a b c --calibration-data scaled.npz --preprocessing raw", (list("abc"), None)),
    ],
)
def test_export_takes_them_from_the_flags_and_the_data(flags, expected):
    Path("metrics.json").write_text("[]")
    assert exported(f"{flags} float.keras") == expected


def test_a_wrong_number_of_names_costs_no_calibration(capsys, monkeypatch):
    monkeypatch.setattr("qat_plugin.cli.export.as_quantized", None)
    assert (
        main(
            [
                "export",
                "float.keras",
                "m.onnx",
                "--format",
                "onnx",
                "--calibration-data",
                "scaled.npz",
                "--class-names",
                "a",
                "b",
            ]
        )
        == 1
    )
    assert "3 scores, but 2 names" in capsys.readouterr().err
