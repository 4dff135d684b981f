import keras
import numpy as np
import pytest
import tensorflow as tf

from qat_plugin.cli.confirming import machine as this_machine
from qat_plugin.cli.confirming import training
from qat_plugin.cli.main import main
from qat_plugin.exporting.tftrt.availability import why_no_segmenter
from tests.exporting.fake_cuda import NO_MEMORY, OLD_DRIVER, Machine
from tests.support import dense_net, inputs_for, randomize, residual_net

HAS_GPU = bool(tf.config.list_physical_devices("GPU"))


@pytest.fixture
def confirm(tmp_path, capsys):
    """Returns the exit code, and the result and details of each check."""

    def run(model, *arguments):
        model.save(tmp_path / "m.keras")
        code = main(["confirm", str(tmp_path / "m.keras"), "--batch-size", "2", *map(str, arguments)])
        lines = [[cell.strip() for cell in line.split("|")] for line in capsys.readouterr().out.splitlines()]
        return code, {cells[0].removeprefix("m.keras: "): tuple(cells[1:]) for cells in lines if len(cells) == 3}

    return run


def with_result(table, result):
    return {name for name, cells in table.items() if cells[0] == result}


@pytest.mark.skipif(HAS_GPU, reason="describes a machine without a GPU")
def test_without_a_gpu_it_goes_as_far_as_it_can_and_says_what_it_skipped(confirm):
    code, table = confirm(randomize(residual_net()))
    passed = {"calibration", "TensorRT builds it in INT8", "TF-TRT's graph agrees with Keras"}
    assert with_result(table, "pass") == passed | (set() if why_no_segmenter() else {"TF-TRT takes it as one engine"})
    assert (code, len(with_result(table, "skipped") | with_result(table, "pass"))) == (0, 13)
    assert table["TensorRT builds it in INT8"][1].startswith("4 layers in INT8 and 0 in float")
    assert "there is no GPU" in table["TensorRT's latency"][1]
    assert "sees no GPU" in table["float16 steps with XLA"][1]
    assert table["Keras"][1] == keras.__version__


@pytest.mark.slow
@pytest.mark.once
def test_with_a_gpu_it_trains_and_times_int8_beside_float16(confirm, machine, monkeypatch, tmp_path):
    machine(Machine(full="10.3.0"))
    monkeypatch.setattr(training.machine, "gpus", lambda: [None])
    monkeypatch.setattr(this_machine, "facts", dict)
    x = keras.Input((6,))
    model = keras.Model(x, [keras.layers.Dense(size)(x) for size in (3, 5)])
    np.savez(tmp_path / "data.npz", x=inputs_for(model, 40))
    code, table = confirm(model, "--data", tmp_path / "data.npz")
    assert code == 0
    assert "on 40 examples" in table["TensorRT's engine agrees with Keras"][1]
    assert "ms, FP16" in table["TensorRT's latency"][1]
    assert {"Rounding on the GPU", "float16 steps with XLA", "float16 steps without XLA"} <= with_result(table, "pass")
    assert table["float16 steps on all GPUs"] == ("skipped", "TensorFlow sees one GPU.")


@pytest.mark.slow_after(1)
@pytest.mark.once
@pytest.mark.parametrize(
    ("imitated", "words"),
    [
        (Machine(offset=1), "disagrees"),
        (Machine(full="11.0.0", start_error=OLD_DRIVER), "newer CUDA"),
        (Machine(load_error=NO_MEMORY), "short of memory"),
        (Machine(full="10.3.0", inspected_type="N/A"), "did not tell"),
    ],
)
def test_a_failure_is_a_row_and_the_other_checks_still_run(imitated, words, confirm, machine):
    machine(imitated)
    code, table = confirm(dense_net())
    assert code == 1
    assert {(name[:8], words in table[name][1]) for name in with_result(table, "FAIL")} == {("TensorRT", True)}
    assert table["TF-TRT's graph agrees with Keras"][0] == "pass"
    assert "Imagined GPU" in table["Driver"][1]


@pytest.mark.once
def test_a_wrong_model_fails_at_once(capsys):
    assert main(["confirm", "MobileNetV2", "--image-size", "8"]) == main(["confirm", "mobilenet2"]) == 1
    assert "Did you mean 'MobileNetV2'" in capsys.readouterr().err


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_on_this_machines_gpu(confirm):
    code, table = confirm(randomize(residual_net()))
    assert code == 0, table
    assert "float16 steps with XLA" in with_result(table, "pass")
