"""`ExportModel` finds mistakes before the first step, and leaves no trace of having looked."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import qat_plugin as qat
from qat_plugin.callbacks import ExportModel
from qat_plugin.exporting.monitor import check_monitor
from tests.shapes import chain
from tests.support import assert_same, calibrated, once

X = np.random.default_rng(0).normal(size=(40, 4, 6)).astype("float32")
SPOILT = np.concatenate([X, X[:1] * np.nan])


def compiled(*ending, shape=(4, 6), target="litert", **options):
    """It has no ranges yet."""
    qmodel = qat.quantize(chain(shape, layers.Dense(6), *ending), target=target)
    qmodel.compile("sgd", "mse", **options)
    return qmodel


def fit(qmodel, *callbacks, **options):
    return qmodel.fit(X, X, batch_size=8, verbose=0, callbacks=list(callbacks), **options).history


def noise():
    return layers.Lambda(lambda x: x + tf.random.uniform((6,), 0, 9))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda: compiled(shape=(None, 6)), {"device": "npu"}, "needs fixed sizes"),
        (lambda: compiled(shape=(None, 6)), {"input_shape": (5, 6), "validation_data": X}, "but input_shape is"),
        (compiled, {"input_shape": (5, 6)}, "does not fit"),
        (compiled, {"batch_size": (8, 4, 1)}, "rising"),
        (compiled, {"validation_data": X[..., :5]}, "gives batches of shape"),
        (compiled, {"validation_data": iter([X[..., :5]])}, "gives batches of shape"),
        (compiled, {"validation_data": iter([])}, "is empty"),
        (compiled, {"validation_data": SPOILT}, "holds NaN"),
        (compiled, {"path": "notes.txt/new/m"}, r"Cannot write \S*notes.txt/new/m:"),
        (compiled, {"path": f"new/{'m' * 300}"}, r"Cannot write [^.]*/new/m+: File name too long"),
        (
            lambda: compiled(target="tensorrt"),
            {"format": "onnx", "validation_data": X, "save_reference": "notes.txt/r.npz"},
            r"Cannot write \S*notes.txt/r.npz",
        ),
        (compiled, {"monitor": "val_loss"}, "fit has no validation data"),
        (lambda: compiled(metrics=["mae"]), {"monitor": "mse"}, "Choose from loss, mae"),
        (lambda: compiled(noise(), target="tensorrt"), {"format": "onnx", "validation_data": X}, "on each run"),
        once(lambda: compiled(layers.Activation(ops.erfinv), target="tensorrt"), {"format": "onnx"}, "Erfinv"),
    ],
)
@pytest.mark.allow_minor_warnings
def test_a_mistake_is_found_before_the_first_step(model, options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").touch()
    qmodel = model()
    before = qmodel.get_weights()
    with pytest.raises(qat.QATError, match=message):
        fit(qmodel, qat.callbacks.QuantizationLogger(), ExportModel(**{"path": "new/m", "format": "litert"} | options))
    assert int(qmodel.optimizer.iterations) == 0
    assert_same(before, qmodel.get_weights())
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_the_trial_changes_neither_the_training_nor_the_data_nor_the_earlier_file(tmp_path):
    def trained(*callbacks):
        keras.utils.set_random_seed(0)
        qmodel = compiled(layers.BatchNormalization(), layers.Dropout(0.5), layers.Dense(6))
        fit(qmodel, *callbacks)
        return qmodel.get_weights()

    path = qat.export(calibrated(target="litert")[0], tmp_path / "m", format="litert").path
    earlier, seen = path.read_bytes(), []
    watch = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: seen.extend(f.read_bytes() for f in tmp_path.iterdir())
    )
    exporter = ExportModel(path, format="litert", validation_data=(batch for batch in np.split(X, 5)))
    assert_same(trained(exporter, watch), trained())
    assert (seen, exporter.report.samples) == ([earlier], 40)


@pytest.mark.once
def test_the_trial_leaves_a_reference_to_the_real_export(tmp_path):
    seen = []
    watch = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.extend(tmp_path.iterdir()))
    exporter = ExportModel(tmp_path / "m", format="onnx", validation_data=X, save_reference=tmp_path / "r.npz")
    fit(compiled(target="tensorrt"), exporter, watch)
    assert (seen, sorted(path.name for path in tmp_path.iterdir())) == ([], ["m", "r.npz"])


def test_fit_may_run_inside_a_strategys_scope(tmp_path):
    exporter = ExportModel(tmp_path / "m", format="litert", validation_data=X)
    with tf.distribute.MirroredStrategy(["CPU:0"]).scope():
        fit(compiled(), exporter)
    assert exporter.report.samples == 40


class Spread(keras.metrics.Mean):
    def update_state(self, y_true, y_pred, sample_weight=None):
        super().update_state(y_pred)

    def result(self):
        return {"centre": super().result()}


def two_outputs():
    x = keras.Input((4, 6))
    qmodel = qat.quantize(keras.Model(x, {"a": layers.Dense(6)(x), "b": layers.Dense(6)(x)}))
    qmodel.compile("sgd", {"a": "mse", "b": "mse"}, metrics={"a": ["mae"], "b": ["MeanSquaredError"]})
    return qmodel


def many_metrics():
    metrics = ["mae", "acc", lambda y, p: y - p, keras.metrics.RootMeanSquaredError(), keras.losses.Huber(), "mae"]
    return compiled(metrics=metrics, weighted_metrics=["mae", keras.metrics.mean_squared_error])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "callback", "certain"),
    [
        (many_metrics, qat.callbacks.QuantizationLogger(per_layer=True), True),
        (two_outputs, keras.callbacks.ReduceLROnPlateau(), True),
        (lambda: compiled(metrics=[Spread()]), keras.callbacks.TerminateOnNaN(), False),
        (compiled, keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: logs.update(val_mine=1)), False),
    ],
)
def test_no_figure_that_is_logged_is_refused_as_a_monitor(model, callback, certain):
    class Asker(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            for name in logged:
                check_monitor(name, self.model, self)
            with pytest.raises(qat.QATError, match="val_lost") if certain else contextlib.nullcontext():
                check_monitor("val_lost", self.model, self)

    logged = []
    for _ in range(2):
        keras.backend.clear_session()
        qmodel = model()
        y = keras.tree.map_structure(lambda _: X, qmodel.output)
        logged += qmodel.fit(X, y, validation_split=0.2, verbose=0, callbacks=[callback, Asker()]).history
    assert len(set(logged)) > 2


def test_a_monitor_that_the_users_callback_might_have_logged_is_missed_after_one_epoch(tmp_path):
    qmodel, mine = compiled(), keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: None)
    with pytest.raises(qat.QATError, match="cannot find 'mine' in the logs"):
        fit(qmodel, mine, ExportModel(tmp_path / "m", format="litert", monitor="mine", mode="min"), epochs=3)
    assert int(qmodel.optimizer.iterations) == 5
