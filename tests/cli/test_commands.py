import re

import keras
import numpy as np
import pytest

import qat_plugin as qat
from qat_plugin.cli.data_files import read_arrays
from qat_plugin.cli.main import main
from tests.images import write_folder
from tests.support import calibrated, dense_net, inputs_for, residual_net


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = dense_net()
    model.save("float.keras")
    calibrated(model)[0].save("quantized.keras")
    np.savez("data.npz", x=inputs_for(model), y=np.zeros(16))
    np.savez("pickled.npz", x=np.array([{}], object))


def test_summary_of_a_float_and_a_quantized_file(capsys):
    assert main(["summary", "float.keras", "--scheme", "w8"]) == 0
    assert "weights only" in capsys.readouterr().out
    assert main(["summary", "quantized.keras"]) == 0
    assert "-128..127, up to" in capsys.readouterr().out


def test_export_of_a_float_file_with_calibration(capsys, tmp_path):
    arguments = "export float.keras m.onnx --format onnx --calibration-data data.npz --validation-data data.npz"
    assert main([*arguments.split(), "--batch-size", "4"]) == 0
    assert "on 16 examples" in capsys.readouterr().out
    assert (tmp_path / "m.onnx").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("summary missing.keras", "missing.keras"),
        ("summary quantized.keras --scheme w4a8", "already quantized"),
        ("export float.keras m --format onnx", "--calibration-data"),
        ("export quantized.keras m --format onnx --validation-data pickled.npz", "numpy.savez"),
        ("export quantized.keras m --format onnx --validation-data absent.npz", "Cannot read absent.npz"),
        ("report quantized.keras .", "Say how the model wants its pixels"),
        ("report quantized.keras data.npz --output quantized.keras", "its own input"),
        ("report quantized.keras data.npz --formats litert", "pass --target litert"),
        ("export quantized.keras quantized.keras --format onnx", "its own input"),
        ("export float.keras data.npz --format onnx --calibration-data data.npz", "its own input"),
    ],
)
def test_errors_are_one_line_and_exit_with_1(arguments, message, capsys):
    assert main(arguments.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize("command", ["demo", "train", "summary", "report", "export", "build"])
def test_help_has_examples_and_the_exit_codes(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    text = capsys.readouterr().out
    assert f"examples:\n  qat-plugin {command}" in text
    assert "130 Ctrl-C" in text


def test_report_of_a_float_file_checks_an_export_and_keeps_only_the_page(capsys, tmp_path):
    before = set(tmp_path.iterdir())
    assert main(["report", "float.keras", "data.npz", "--formats", "litert"]) == 0
    assert "for litert" in capsys.readouterr().out
    assert set(tmp_path.iterdir()) - before == {tmp_path / "report.html"}
    assert "model.tflite" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.once
def test_export_reads_the_right_split_of_images_with_or_without_classes(capsys, tmp_path):
    residual_net(classes=3).save("net.keras")
    write_folder(tmp_path / "photos/train")
    write_folder(tmp_path / "photos/test", 2)
    command = "export net.keras m --format saved_model --preprocessing unit --calibration-data photos --validation-data"
    assert main([*command.split(), "photos"]) == 0
    assert re.search(r"on 6 examples.*\nAccuracy ", capsys.readouterr().out, re.DOTALL)
    assert main([*command.split(), "photos/test/red"]) == 0
    assert re.search(r"Accuracy is not measured.*on 2 examples", capsys.readouterr().out, re.DOTALL)


@pytest.mark.once
def test_replaced_ranges_and_a_model_that_guesses_are_warned_of(tmp_path):
    model = residual_net(classes=3)
    model.get_layer("logits").bias.assign([99, 0, 0])
    calibrated(model)[0].save("net.keras")
    write_folder(tmp_path / "photos")
    command = "export net.keras m --format saved_model --preprocessing unit --calibration-data photos"
    with pytest.warns(qat.QATWarning) as caught:
        assert main(command.split()) == 0
    assert re.search(r"scores 33.3%.*replaces the ranges", " ".join(str(warning.message) for warning in caught))


@pytest.mark.parametrize("keys", ["X_train y_train X_test y_test", "a b images labels", "a b x y"])
def test_arrays_under_their_usual_names(keys, tmp_path):
    arrays = {key: np.full(2, index) for index, key in enumerate(keys.split()) if key not in "ab"}
    np.savez("named.npz", **arrays)
    np.testing.assert_array_equal(read_arrays(tmp_path / "named.npz"), [[2, 2], [3, 3]])


@pytest.mark.once
@pytest.mark.allow_minor_warnings
def test_report_scores_each_stage_by_the_files_own_metrics(capsys):
    model = dense_net()
    model.compile("sgd", "mse", metrics=[keras.metrics.RootMeanSquaredError(name="rmse")])
    model.save("float.keras")
    x = inputs_for(model)
    np.savez("data.npz", x=x, y=x[:, :3])
    expected = model.evaluate(x, x[:, :3], verbose=0)[1]
    assert main(["report", "float.keras", "data.npz", "--formats", "onnx"]) == 0
    assert re.search(rf"Rmse .* Float {expected:.4g}, Calibrated [\d.]+, model.onnx \d", capsys.readouterr().out)
    assert main(["report", "quantized.keras", "data.npz", "--calibrated-model", "quantized.keras"]) == 0
    assert re.search(r"Mean absolute error .* Calibrated ([\d.]+), Trained \1\.", capsys.readouterr().out)
