"""`ExportModel` ships the very model whose logged score chose the epoch."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, metrics, ops

import qat_plugin as qat
from qat_plugin.callbacks import ExportModel, QuantizationSchedule
from qat_plugin.exporting import callback
from qat_plugin.exporting.monitor import mode_of
from tests.shapes import chain
from tests.support import assert_same

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(128, 6)).astype("float32")
Y = X[:, :3]
NOISY = Y + 2 * RANDOM.normal(size=Y.shape).astype("float32")


def psnr(y_true, y_pred):
    return -10 * ops.log10(ops.mean((y_true - y_pred) ** 2))


def accuracy_loss(y_true, y_pred):
    return y_true - y_pred


class PsnrFromError(metrics.MeanSquaredError):
    def result(self):
        return -10 * ops.log10(super().result())


class PsnrByBatch(metrics.MeanSquaredError):
    def update_state(self, y_true, y_pred, sample_weight=None):
        metrics.Mean.update_state(self, psnr(y_true, y_pred))


class IouOfScores(metrics.MeanIoU):
    def update_state(self, y_true, y_pred, sample_weight=None):
        super().update_state(y_true, ops.argmax(y_pred, -1))


def compiled(optimizer="sgd", **options):
    qmodel = qat.quantize(chain((6,), layers.Dense(3)), calibration_data=X)
    qmodel.compile(optimizer, "mse", **options)
    return qmodel


def modes_seen_by_a_callback(qmodel, names, before=(), y=Y):
    """Before the first step, when Keras has not built the metrics yet, and after the last."""
    seen = []

    def ask(name):
        try:
            return mode_of(name, qmodel, asker)
        except qat.QATError:
            return None

    asker = keras.callbacks.Callback()
    asker.on_train_begin = asker.on_train_end = lambda logs: seen.append({name: ask(name) for name in names})
    logs = qmodel.fit(X, y, validation_data=(X, y), verbose=0, callbacks=[*before, asker]).history
    assert set(names) <= set(logs)
    assert seen[0] == seen[1]
    return seen[0]


def test_the_direction_comes_from_the_metric_and_never_from_its_name():
    given = [
        metrics.CosineSimilarity(name="error"),
        metrics.MeanAbsoluteError(name="score"),
        metrics.R2Score(name="fit_loss"),
        metrics.categorical_accuracy,
        metrics.mean_squared_error,
        keras.losses.cosine_similarity,
        keras.losses.Huber(name="iou"),
        "acc",
        "mae",
        "mae",
        psnr,
        accuracy_loss,
        PsnrFromError(name="decibels"),
        PsnrByBatch(name="by_batch"),
    ]
    rising = ["error", "val_error", "fit_loss", "categorical_accuracy", "val_acc"]
    falling = ["loss", "val_loss", "score", "mean_squared_error", "cosine_similarity", "iou", "mae_1", "weighted_mae"]
    untold = ["psnr", "val_accuracy_loss", "decibels", "by_batch"]
    expected = dict.fromkeys(rising, "max") | dict.fromkeys(falling, "min") | dict.fromkeys(untold)
    assert modes_seen_by_a_callback(compiled(metrics=given, weighted_metrics=["mae"]), expected) == expected


@pytest.mark.parametrize("metric", [metrics.MeanIoU, IouOfScores])
def test_an_iou_should_rise(metric):
    assert mode_of("val_overlap", compiled(metrics=[metric(3, name="overlap")]), None) == "max"


@pytest.mark.parametrize("has_own_figure", [False, True])
def test_each_output_has_its_own_figures_and_a_callbacks_are_untold(has_own_figure):
    x = keras.Input((6,))
    qmodel = qat.quantize(keras.Model(x, [layers.Dense(3, name=name)(x) for name in "ab"]), calibration_data=X)
    qmodel.compile("sgd", ["mse", "mse"], metrics=[["cosine_similarity"], ["mae", accuracy_loss]])
    expected = {"val_a_cosine_similarity": "max", "b_mae": "min", "val_a_loss": "min", "b_accuracy_loss": None}
    own = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: logs.update(val_negated_loss=1))
    expected |= {"val_negated_loss": None} if has_own_figure else {}
    assert modes_seen_by_a_callback(qmodel, expected, [own] if has_own_figure else [], [Y, Y]) == expected


def test_the_keys_of_a_dict_of_outputs_count_as_their_names():
    x = keras.Input((6,))
    qmodel = qat.quantize(keras.Model(x, {key: layers.Dense(3)(x) for key in "ab"}), calibration_data=X)
    qmodel.compile("sgd", {"a": "mse", "b": "mse"}, metrics={"a": ["acc"]})
    expected = {"val_a_acc": "max", "val_b_loss": "min"}
    own = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: None)
    assert modes_seen_by_a_callback(qmodel, expected, [own], {"a": Y, "b": Y}) == expected


@pytest.mark.parametrize(
    ("metric", "monitor", "message"),
    [(psnr, "val_psnr", 'Pass mode="max" or mode="min"'), (metrics.F1Score(), "val_f1_score", "has several")],
)
def test_a_figure_that_cannot_choose_is_refused_before_the_first_step(metric, monitor, message, tmp_path):
    qmodel = compiled(metrics=[metric])
    with pytest.raises(qat.QATError, match=message):
        qmodel.fit(X, Y, validation_data=(X, Y), verbose=0, callbacks=[ExportModel(tmp_path / "m", monitor=monitor)])
    assert int(qmodel.optimizer.iterations) == 0


def shipped(exporter):
    return tf.saved_model.load(str(exporter.report.path)).serve(X).numpy()


@pytest.mark.parametrize(("metric", "mode"), [(metrics.CosineSimilarity(name="psnr"), "auto"), (psnr, "max")])
def test_the_file_has_the_best_score_that_was_logged(metric, mode, tmp_path):
    exporter = ExportModel(tmp_path / "m", monitor="val_psnr", mode=mode)
    # The last epoch undoes the training.
    rate = keras.callbacks.LearningRateScheduler(lambda epoch: [0.05, 0.05, -0.3][epoch])
    options = {"validation_data": (X, Y), "validation_batch_size": len(X), "callbacks": [rate, exporter]}
    fit = compiled(metrics=[metric]).fit(X, Y, epochs=3, verbose=0, **options)
    first, best, last = fit.history["val_psnr"]
    assert best > max(first, last) + 0.05
    getattr(metric, "reset_state", int)()
    assert float(metric(Y, shipped(exporter))) == pytest.approx(best, abs=0.01)


@pytest.mark.parametrize("order", ["swap first", "export first", "swap on epoch", "no swap"])
def test_with_averaged_weights_the_file_is_the_model_that_was_validated(order, tmp_path):
    exporter = ExportModel(tmp_path / "m")
    swap = keras.callbacks.SwapEMAWeights(swap_on_epoch=order == "swap on epoch")
    callbacks = {"swap first": [swap, exporter], "no swap": [exporter]}.get(order, [exporter, swap])
    qmodel = compiled(keras.optimizers.SGD(0.2, use_ema=True, ema_momentum=0.9))
    fit = qmodel.fit(X, NOISY, 4, epochs=2, validation_data=(X, Y), verbose=0, callbacks=callbacks)
    assert np.mean((shipped(exporter) - Y) ** 2) == pytest.approx(min(fit.history["val_loss"]), rel=1e-3)


@pytest.mark.parametrize(
    ("monitor", "start", "is_listed_first", "best"),
    [("loss", 4, True, 1), ("loss", 5, False, 2), ("val_loss", 5, True, 0)],
)
def test_a_figure_from_steps_in_float_chooses_no_epoch(monitor, start, is_listed_first, best, tmp_path, monkeypatch):
    exported, by_epoch, qmodel = [], [], compiled()
    monkeypatch.setattr(callback, "export", lambda model, *_, **__: exported.append(model.get_weights()))
    monkeypatch.setattr(callback, "rehearse", lambda *_: None)

    def worsen(epoch, logs):
        logs[monitor] = epoch
        by_epoch.append(qmodel.get_weights())

    pair = [ExportModel(tmp_path / "m", monitor=monitor), QuantizationSchedule(start=start, unit="step")]
    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=worsen), *(pair if is_listed_first else reversed(pair))]
    qmodel.fit(X, Y, batch_size=len(X) // 4, epochs=4, verbose=0, callbacks=callbacks)
    assert_same(exported[0], by_epoch[best])


@pytest.mark.parametrize(
    ("way", "stop", "best"), [("backup", 2, 1), ("backup", None, 1), ("checkpoint", 2, 1), ("another run", 2, 3)]
)
def test_a_resumed_run_knows_the_epochs_before_its_stop(way, stop, best, tmp_path, monkeypatch):
    """Without an epoch to stop in, it is stopped while it exports."""
    exported, by_epoch = [], {}
    monkeypatch.setattr(callback, "rehearse", lambda *_: None)

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    def fit(qmodel, stop, **options):
        def score(epoch, logs):
            logs["val_loss"] = [3, 1, 4, 2][epoch]
            by_epoch[epoch] = qmodel.get_weights()

        own = keras.callbacks.LambdaCallback(lambda epoch, _: epoch == stop and interrupt(), score)
        backups = [keras.callbacks.BackupAndRestore(tmp_path / "backup")] * (way == "backup")
        qmodel.fit(X, Y, epochs=4, verbose=0, callbacks=[own, ExportModel(tmp_path / "m"), *backups], **options)

    first, second = compiled(), compiled()
    monkeypatch.setattr(callback, "export", interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit(first, stop)
    monkeypatch.setattr(callback, "export", lambda model, *_, **__: exported.append(model.get_weights()))
    if way == "checkpoint":
        second.set_weights(first.get_weights())
    with pytest.warns(qat.QATWarning, match="No epoch in") if way == "another run" else contextlib.nullcontext():
        fit(second, None, initial_epoch=0 if way == "backup" else stop)
    assert_same(exported[0], by_epoch[best])
    assert not list(tmp_path.iterdir())
