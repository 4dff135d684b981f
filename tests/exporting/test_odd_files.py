"""Models whose files a runtime or a converter gets wrong, or dies of, unless they are written with care."""

import os
import tempfile

import keras
import numpy as np
import pytest
from keras import layers

import qat_plugin as qat
from qat_plugin.exporting.litert import runtime
from qat_plugin.exporting.open_file import OpenFile
from qat_plugin.exporting.verify import layer_check, timing
from qat_plugin.exporting.worker import Worker
from tests.exporting.integer_models import shared_head
from tests.exporting.runtimes import export_for, run_every_way
from tests.exporting.test_worker import is_gone
from tests.shapes import chain
from tests.support import calibrated, dense_net, error, inputs_for, outputs, randomize

pytestmark = [
    pytest.mark.allow_minor_warnings,
    pytest.mark.usefixtures("without_float_file"),
]


def assert_ships(model, target, folder, x=None, scheme="w8a8", **options):
    x = inputs_for(model) if x is None else x
    qmodel = qat.quantize(model, scheme, calibration_data=x, target=target)
    report = export_for(target, qmodel, folder / "file", validation_data=x, **options)
    for found in run_every_way(target, report.path, x):
        assert error(outputs(qmodel, x), found) < 0.02
    return report


def side_by_side(shape, *branches):
    inputs = keras.Input(shape)
    x = layers.Dense(3)(inputs)
    return keras.Model(inputs, [layers.Dense(2, bias_initializer="ones")(branch(x)) for branch in branches])


def dead_branches():
    def dead(layer):
        return lambda x: layers.ReLU()(layer(x))

    minus_one = keras.initializers.Constant(-1)
    branches = (
        layers.Dense(3, kernel_initializer=minus_one),
        layers.Conv2D(3, 3, kernel_initializer=minus_one),
        layers.Conv2DTranspose(3, 3, 2, kernel_initializer=minus_one),
        lambda x: x * np.float32([-1, -2, -3]),
        lambda x: x * -1.0 * x,
    )
    model = side_by_side((4, 4, 3), *map(dead, branches))
    model.layers[1].kernel.assign(np.ones((3, 3)))
    return model


@pytest.mark.slow_after(1)
@pytest.mark.once
@pytest.mark.parametrize("magnitude", [30, 1e6])
def test_a_relu_that_never_fires_behind_large_values(magnitude, tmp_path):
    model = dead_branches()
    assert_ships(model, "litert", tmp_path, np.abs(inputs_for(model)) * magnitude)


@pytest.mark.once
def test_a_reshape_before_a_convolution_is_not_taken_for_padding(tmp_path):
    assert_ships(chain((6, 6), layers.Reshape((6, 6, 1)), layers.Conv2D(4, 3)), "litert", tmp_path)


def recurrent():
    return chain((8, 4), layers.Conv1D(4, 3, 2, activation="relu"), layers.GRU(4), layers.Dense(2))


def test_a_loop_that_reads_quantized_values(tmp_path):
    assert_ships(recurrent(), "onnxruntime", tmp_path)


@pytest.mark.once
def test_a_softmax_in_the_middle_and_a_sum_behind_the_last_bias(tmp_path):
    model = chain((6,), layers.Dense(8, activation="softmax"), layers.Dense(4), lambda x: x + 3.0)
    assert_ships(randomize(model), "onnxruntime", tmp_path, inputs_for(model, 256))


@pytest.mark.once
@pytest.mark.filterwarnings("ignore:Quantization damages")
def test_a_mean_with_a_far_larger_scale_than_its_input(tmp_path):
    model = side_by_side((4, 4, 3), layers.GlobalAveragePooling2D())
    qmodel, x = calibrated(model, target="onnxruntime")
    mean = next(layer for layer in qmodel.layers if layer.name.startswith("global") and layer.name.endswith(".quant"))
    mean.set_scale(1e9, 128)
    report = export_for("onnxruntime", qmodel, tmp_path / "file", validation_data=x, allow_damage=True)
    assert report.relative_error < 0.01


@pytest.mark.parametrize("target", ["tensorrt", pytest.param("onnxruntime", marks=pytest.mark.once)])
def test_sizes_that_tf2onnx_gets_wrong(target, tmp_path):
    model = side_by_side(
        (6, 25, 3),
        layers.Conv2DTranspose(3, 1, 2, "same"),
        layers.Conv2DTranspose(3, (2, 1), 3, "valid"),
        keras.Sequential([layers.ZeroPadding2D(), layers.Conv2D(3, 3, padding="same", dilation_rate=2)]),
        layers.Resizing(5, 8, "bilinear"),
        layers.Resizing(7, 8, "nearest"),
    )
    assert_ships(randomize(model), target, tmp_path)


@pytest.mark.once
def test_a_pool_that_skips_rows_of_a_free_size(tmp_path):
    assert_ships(side_by_side((None, None, 3), layers.MaxPooling2D(1, 3, "same")), "onnxruntime", tmp_path)
    model = side_by_side((None, None, 3), layers.MaxPooling2D(2, 4, "same"))
    with pytest.raises(qat.QATError, match="needs input_shape"):
        assert_ships(model, "onnxruntime", tmp_path)
    assert_ships(model, "onnxruntime", tmp_path, input_shape=(12, 12, 3))


@pytest.mark.slow_after(2)
@pytest.mark.once
@pytest.mark.parametrize(
    ("target", "bits"), [("tensorrt", 8), ("onnxruntime", 8), ("onnxruntime", 4), ("litert", 8), ("litert", 4)]
)
def test_a_shared_kernel_is_stored_once(target, bits, tmp_path):
    report = assert_ships(randomize(shared_head()), target, tmp_path, scheme=qat.Scheme(weight_bits=bits))
    assert report.size_bytes < 1.7 * (3 * 3 * 64 * 64 * bits / 8)


@pytest.fixture
def processes(monkeypatch, tmp_path, new_workers):
    """The ids of the workers' processes. No file and none of these is left when the test ends."""
    pids, start = [], Worker._start

    def recorded(worker):
        start(worker)
        pids.append(worker._process.pid)

    monkeypatch.setattr(Worker, "_start", recorded)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    yield pids
    assert not list(tmp_path.iterdir())


@pytest.mark.once
@pytest.mark.parametrize("target", ["tensorrt", "onnxruntime", "litert"])
def test_a_runtime_that_dies_is_an_error_and_leaves_nothing(target, processes, monkeypatch):
    monkeypatch.setattr(OpenFile, "__init__", lambda _, worker, *__: worker.call(os.abort))
    with pytest.raises(qat.QATError, match=r"(ONNX Runtime|LiteRT) .* died of signal 6.* or use"):
        export_for(target, calibrated(dense_net(), target=target)[0], "file")
    assert all(map(is_gone, processes))


@pytest.mark.once
@pytest.mark.parametrize("target", ["onnxruntime", "litert"])
def test_an_export_has_one_process_that_ends_with_it(target, processes):
    qmodel, x = calibrated(dense_net(), target=target)
    export_for(target, qmodel, "file", validation_data=x).path.unlink()
    assert list(map(is_gone, processes)) == [True]


@pytest.mark.once
def test_ctrl_c_during_the_checks_leaves_nothing(processes, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(layer_check, "in_place_of", interrupt)
    qmodel, x = calibrated(dense_net(), target="litert")
    # The traceback that `caught` keeps refers to the worker.
    with pytest.raises(KeyboardInterrupt) as caught:
        export_for("litert", qmodel, "file", validation_data=x)
    assert caught.tb
    assert list(map(is_gone, processes)) == [True]


@pytest.mark.once
def test_timing_takes_one_message_however_many_runs(tmp_path, monkeypatch):
    qmodel, x = calibrated(dense_net(), target="litert")
    content = export_for("litert", qmodel, tmp_path / "file").path.read_bytes()
    with runtime.start_worker() as worker:
        files, requests, exchange = [OpenFile(worker, runtime.Runner, content) for _ in range(2)], [], worker._exchange
        monkeypatch.setattr(worker, "_exchange", lambda request: requests.append(request) or exchange(request))
        assert min(timing.median_milliseconds(files, [x])) > 0
    assert len(requests) == 1
