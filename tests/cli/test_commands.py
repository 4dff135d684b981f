import numpy as np
import pytest

from qat_plugin.cli.main import main
from tests.support import calibrated, dense_net, inputs_for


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
    ],
)
def test_errors_are_one_line_and_exit_with_1(arguments, message, capsys):
    assert main(arguments.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
