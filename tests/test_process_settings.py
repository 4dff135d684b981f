"""No call leaves a setting of the process changed, however many threads make such calls."""

import logging
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import keras
import pytest
import tensorflow as tf
from keras import layers

import qat_plugin as qat
from qat_plugin.errors import held_warnings, warn
from qat_plugin.process_settings import deep_recursion, logging_left_unconfigured, tracing_functions
from qat_plugin.tracing.inference import true_float32
from tests.shapes import chain
from tests.support import inputs_for

PATIENCE = 30


def settings():
    return {
        "TensorFloat-32": tf.config.experimental.tensor_float_32_execution_enabled(),
        "recursion": sys.getrecursionlimit(),
        "eager functions": tf.config.functions_run_eagerly(),
        "logging": (list(logging.root.handlers), list(logging.getLogger("absl").filters)),
        "warnings": [each for each in warnings.filters if each[2] is qat.QATWarning],
        "dtype policy": keras.config.dtype_policy().name,
    }


@pytest.fixture
def unconfigured_logging(monkeypatch):
    """Call it in the test, since pytest adds its own handlers after the fixtures."""
    return lambda: monkeypatch.setattr(logging.root, "handlers", [])


@pytest.mark.parametrize("change", [true_float32, deep_recursion, logging_left_unconfigured])
def test_a_setting_holds_until_the_last_thread_leaves_and_no_longer(change, unconfigured_logging):
    unconfigured_logging()
    before, entered, first_has_left = settings(), threading.Event(), threading.Event()

    def second():
        with change():
            entered.set()
            assert first_has_left.wait(PATIENCE)
            return settings()

    with ThreadPoolExecutor(1) as pool:
        with change():
            inside, later = settings(), pool.submit(second)
            assert entered.wait(PATIENCE)
        first_has_left.set()
        assert later.result() == inside
    assert settings() == before


def test_an_error_undoes_a_setting_too():
    before = settings()
    with pytest.raises(KeyError), true_float32(), deep_recursion(), tracing_functions(inline=True):
        raise KeyError
    assert settings() == before


def test_a_trace_never_gets_another_threads_inlining():
    def traces_inline():
        with tracing_functions(inline=False):
            return tf.config.functions_run_eagerly()

    with ThreadPoolExecutor(1) as pool:
        with tracing_functions(inline=True):
            other = pool.submit(traces_inline)
            threading.Event().wait(0.1)
        assert other.result() is False


def test_holding_warnings_back_does_not_silence_another_thread():
    with pytest.warns(qat.QATWarning, match="theirs"), held_warnings() as held, ThreadPoolExecutor(1) as pool:
        pool.submit(warn, "theirs").result(), warn("ours")
    assert held == ["ours"]


def test_threads_that_share_a_model_write_the_files_of_one_thread(unconfigured_logging, tmp_path):
    unconfigured_logging()
    unknown = layers.Lambda(lambda x: tf.math.cumsum(x, axis=1), output_shape=(4,))
    model = chain((6, 6, 4), layers.Conv2D(4, 3, groups=2), layers.Flatten(), layers.Dense(4), unknown)
    x, before = inputs_for(model), settings()

    def job(number):
        target, format = [("tensorrt", "saved_model"), ("tensorrt", "onnx"), ("litert", "litert")][number % 3]
        qmodel = qat.quantize(model, target=target, calibration_data=x)
        qat.calibrate(qmodel, x)
        report = qat.export(qmodel, tmp_path / str(number), format=format, validation_data=x)
        return report.relative_error, len(report.integer_layers), [each.tolist() for each in qmodel.get_weights()]

    alone = [job(number) for number in range(3)]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(job, range(3, 9))) == 2 * alone
    assert settings() == before
