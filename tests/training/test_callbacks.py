import csv

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks, layers

import qat_plugin as qat
from qat_plugin.callbacks import ExportModel, QuantizationLogger, QuantizationSchedule
from tests.support import assert_same, error, once, outputs, reloaded, scales, throughout

X = np.random.default_rng(0).normal(size=(40, 6)).astype("float32")
Y = X[:, :2] * 2


def compiled(scheme="w8a8", optimizer=None, calibrate=True, **options):
    keras.utils.set_random_seed(0)
    stack = [keras.Input((6,)), layers.Dense(8, name="a"), layers.BatchNormalization(name="bn"), layers.Dense(2)]
    qmodel = qat.quantize(keras.Sequential(stack), throughout(scheme), calibration_data=X if calibrate else None)
    qmodel.compile(optimizer or keras.optimizers.Adam(1e-2), "mse", **options)
    return qmodel


def fit(qmodel, *given, epochs=2, data=None, **options):
    source = {"x": X, "y": Y, "batch_size": 8} if data is None else {"x": data}
    return qmodel.fit(**source, epochs=epochs, shuffle=False, verbose=0, callbacks=list(given), **options).history


class Watch(callbacks.Callback):
    """Which steps moved the ranges, the statistics and gamma."""

    def on_train_begin(self, logs=None):
        self.states = [self.state()]

    def on_train_batch_end(self, batch, logs=None):
        self.states.append(self.state())

    def state(self):
        norm = self.model.get_layer("bn")
        return scales(self.model), norm.moving_mean.numpy(), norm.gamma.numpy()

    def moved(self):
        changes = np.array(
            [
                [(a != b).any() for a, b in zip(*pair, strict=True)]
                for pair in zip(self.states, self.states[1:], strict=False)
            ]
        )
        return ["".join("x" if change else "." for change in row) for row in changes.T]


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("scheme", "options", "ranges", "statistics"),
    [
        ("w8a8", {"freeze_ranges": 0.8, "freeze_batch_norm": 0.8}, "xxxxxxxx..", "xxxxxxxx.."),
        once("w8a8", {}, "xxxxxxxxxx", "xxxxxxxxxx"),
        once("w4a4", {}, "xxxxxxxxxx", "xxxxxxxxxx"),
        ("w4a4", {"freeze_ranges": 3, "freeze_batch_norm": 7, "unit": "step"}, "xxx.......", "xxxxxxx..."),
        once("w8a8", {"freeze_ranges": None, "freeze_batch_norm": 1, "unit": "epoch"}, "xxxxxxxxxx", "xxxxx....."),
    ],
)
def test_phases(scheme, options, ranges, statistics):
    fit(compiled(scheme), QuantizationSchedule(**options), watch := Watch())
    assert watch.moved() == [ranges, statistics, "x" * 10]


@pytest.mark.slow
@pytest.mark.once
def test_a_second_fit_starts_over_and_one_without_a_schedule_is_free():
    qmodel, schedule, watch = compiled(), QuantizationSchedule(freeze_ranges=0.8), Watch()
    fit(qmodel, schedule)
    fit(qmodel, schedule, watch, epochs=1)
    assert watch.moved()[0] == "xxxx."
    fit(qmodel, watch, epochs=1)
    assert watch.moved()[0] == "xxxxx"


@pytest.mark.filterwarnings("ignore:Your input ran out")
def test_data_of_unknown_length():
    data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(8).filter(lambda *_: True)
    fit(compiled(), QuantizationSchedule(freeze_ranges=7, unit="step"), watch := Watch(), data=data, epochs=3)
    assert watch.moved()[0] == "xxxxxxx........"
    fit(compiled(), QuantizationSchedule(freeze_batch_norm=0.8), watch, data=data, epochs=3)
    assert watch.moved()[1] == "xxxxxxxxxx....."


@pytest.mark.slow
@pytest.mark.once
def test_steps_per_execution_and_gradient_accumulation():
    qmodel = compiled("w4a4", keras.optimizers.Adam(1e-2, gradient_accumulation_steps=2), steps_per_execution=3)
    fit(qmodel, QuantizationSchedule(freeze_ranges=0.5, freeze_batch_norm=0.8), watch := Watch())
    assert watch.moved() == ["xx..", "xxx.", "xxxx"]


@pytest.mark.once
def test_a_delayed_start_trains_in_float_but_validates_quantized():
    qmodel = compiled("w4a4", calibrate=False)
    twin = qat.strip(qmodel)
    twin.compile(keras.optimizers.Adam(1e-2), "mse")
    schedule = QuantizationSchedule(start=0.5, freeze_batch_norm=None)
    ours, floats = fit(qmodel, schedule, validation_data=(X, Y)), fit(twin, validation_data=(X, Y))
    assert ours["loss"][0] == pytest.approx(floats["loss"][0], rel=1e-5)
    assert ours["val_loss"][0] != pytest.approx(floats["val_loss"][0], rel=1e-3)
    assert ours["loss"][1] != pytest.approx(floats["loss"][1], rel=1e-3)


@pytest.mark.once
def test_ranges_frozen_from_the_start_still_come_from_the_first_batch():
    fit(compiled(calibrate=False), QuantizationSchedule(freeze_ranges=0), watch := Watch(), epochs=1)
    assert watch.moved()[0] == "x...."


@pytest.mark.slow
@pytest.mark.once
def test_restoring_an_epoch_from_before_the_start_restores_no_switch():
    qmodel = compiled("w4a4")
    stopper = callbacks.EarlyStopping("loss", mode="max", patience=1, restore_best_weights=True)
    history = fit(qmodel, QuantizationSchedule(start=0.9), stopper, epochs=4, validation_data=(X, Y))
    assert (stopper.best_epoch, len(history["loss"])) == (0, 2)
    assert qmodel.evaluate(X, Y, batch_size=8, verbose=0) == pytest.approx(history["val_loss"][0])
    assert error(outputs(qat.strip(qmodel), X, training=True), outputs(qmodel, X, training=True)) > 0.02


def test_a_checkpoint_from_the_frozen_phase_loads_with_its_optimizer(tmp_path):
    qmodel = compiled("w4a4")
    plateau = callbacks.ReduceLROnPlateau("loss", mode="max", patience=0, factor=0.5)
    fit(
        qmodel,
        QuantizationSchedule(freeze_ranges=0.8, freeze_batch_norm=0.8),
        plateau,
        callbacks.ModelCheckpoint(tmp_path / "last.keras"),
    )
    twin = qat.load_model(tmp_path / "last.keras")
    assert float(twin.optimizer.learning_rate) == pytest.approx(5e-3)
    assert_same(*([v.numpy() for v in (*m.weights, *m.optimizer.variables)] for m in (qmodel, twin)))
    assert_same(outputs(qmodel, X), outputs(reloaded(twin, tmp_path), X))


def test_weight_decay_leaves_learned_ranges_alone():
    qmodel = compiled("w4a4", keras.optimizers.SGD(0.1, weight_decay=1.0), loss_weights=0.0)
    for variable in qmodel.trainable_weights:
        variable.assign(variable + 0.05)
    before, gamma = scales(qmodel), qmodel.get_layer("bn").gamma.numpy()
    fit(qmodel, QuantizationSchedule(freeze_ranges=None), epochs=1)
    np.testing.assert_array_equal(scales(qmodel), before)
    np.testing.assert_allclose(qmodel.get_layer("bn").gamma, gamma * 0.9**5, rtol=1e-5)


def weights_after_every_phase(*extra):
    qmodel = compiled("w4a4", qat.LossScaleOptimizer(keras.optimizers.AdamW(1e-2)), calibrate=False)
    fit(qmodel, QuantizationSchedule(start=0.3, freeze_ranges=0.6, freeze_batch_norm=0.6), *extra, epochs=4)
    return qmodel.get_weights()


@pytest.fixture(scope="module")
def unbroken():
    return weights_after_every_phase()


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("killed_in", [once(1), 3])
def test_a_resumed_run_ends_like_an_unbroken_one(killed_in, unbroken, tmp_path):
    class Kill(callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == killed_in:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        weights_after_every_phase(callbacks.BackupAndRestore(tmp_path), Kill())
    assert_same(unbroken, weights_after_every_phase(callbacks.BackupAndRestore(tmp_path)))


@pytest.mark.parametrize("options", [{"start": 3}, {"freeze_ranges": -1, "unit": "step"}, {"unit": "batch"}])
def test_bad_moments_are_explained(options):
    with pytest.raises(qat.QATError, match="unit"):
        QuantizationSchedule(**options)


def test_the_logger_reaches_history_csv_and_tensorboard(tmp_path):
    qmodel = compiled("w4a4", keras.optimizers.SGD(0.0))
    quantizer = qmodel.layers[1]
    quantizer.set_scale(0.2)
    loggers = callbacks.CSVLogger(tmp_path / "log.csv"), callbacks.TensorBoard(tmp_path, write_graph=False)
    history = fit(qmodel, QuantizationLogger(per_layer=True), *loggers, epochs=1)
    qvalues = np.round(X[-8:] / 0.2)
    assert history[f"qat_range/{quantizer.name}"] == [pytest.approx(1.4)]
    assert history[f"qat_clipping_rate/{quantizer.name}"] == [pytest.approx(((qvalues > 7) | (qvalues < -8)).mean())]
    assert history[f"qat_activation_error/{quantizer.name}"] == [
        pytest.approx(error([X[-8:]], [np.clip(qvalues, -8, 7) * 0.2]), rel=1e-4)
    ]
    assert 0.02 < history["qat_weight_error/a"][0] <= history["qat_weight_error"][0] < 0.1

    (row,) = csv.DictReader((tmp_path / "log.csv").read_text().splitlines())
    assert float(row["qat_clipping_rate"]) == pytest.approx(history["qat_clipping_rate"][0])
    assert any(b"epoch_qat_range" in file.read_bytes() for file in (tmp_path / "train").iterdir())


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("monitor", "epoch"), [("auto", 0), once(None, 2)])
def test_the_best_or_last_epoch_is_exported(monitor, epoch, tmp_path):
    qmodel, exporter = compiled(), ExportModel(tmp_path / "model", monitor=monitor, validation_data=X)
    # Training moves away from these labels, so the first epoch is the best.
    history = fit(qmodel, exporter, epochs=3, validation_data=(X, -Y))
    exported = tf.saved_model.load(str(exporter.report.path))(X)
    assert np.square(exported + Y).mean() == pytest.approx(history["val_loss"][epoch], rel=1e-3)
    assert np.square(outputs(qmodel, X)[0] + Y).mean() == pytest.approx(history["val_loss"][-1], rel=1e-3)


@pytest.mark.once
def test_a_mistaken_export_fails_early(tmp_path):
    qmodel = compiled()
    with pytest.raises(qat.QATError, match="Unknown format"):
        fit(qmodel, ExportModel(tmp_path / "m", format="onxx"))
    with pytest.raises(qat.QATError, match="cannot find 'accuracy'"):
        fit(qmodel, ExportModel(tmp_path / "m", monitor="accuracy"))
    assert int(qmodel.optimizer.iterations) == 0
    with pytest.raises(qat.QATError, match="no argument 'batchsize'"):
        ExportModel(batchsize=2)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("compile_again", [False, once(True)])
def test_an_interrupted_run_leaves_no_phase_behind(compile_again):
    def interrupt(*_):
        raise KeyboardInterrupt

    qmodel = compiled("w4a4", keras.optimizers.SGD(0.0))
    with pytest.raises(KeyboardInterrupt):
        fit(
            qmodel,
            QuantizationSchedule(start=0.5, freeze_batch_norm=0),
            callbacks.LambdaCallback(on_epoch_end=interrupt),
        )
    if compile_again:
        qmodel.compile(keras.optimizers.SGD(0.0), "mse")
    assert fit(qmodel, epochs=1)["loss"] == pytest.approx(
        fit(compiled("w4a4", keras.optimizers.SGD(0.0)), epochs=1)["loss"]
    )


@pytest.mark.once
def test_a_late_initial_epoch_freezes_nothing():
    fit(compiled(), QuantizationSchedule(), watch := Watch(), epochs=11, initial_epoch=10)
    assert watch.moved() == ["xxxxx"] * 3


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("scheme", "xla"), [("w4a4", False), once("w8a8", True)])
def test_one_trace_serves_all_phases_and_gives_what_a_trace_for_each_does(scheme, xla, monkeypatch):
    images = np.random.default_rng(0).normal(size=(40, 4, 4, 3)).astype("float32")
    stack = [layers.Conv2D(4, 3, use_bias=False), layers.BatchNormalization(), layers.ReLU(), layers.Flatten()]
    model = keras.Sequential([keras.Input((4, 4, 3)), *stack, layers.Dense(2)])

    def run():
        qmodel, traces = qat.quantize(model, throughout(scheme), calibration_data=images), []
        qmodel.compile(keras.optimizers.SGD(1e-2, momentum=0.5), "mse", metrics=["mae"], jit_compile=xla)
        apply = qmodel.optimizer.apply
        qmodel.optimizer.apply = lambda *args: (traces.append(1), apply(*args))[1]
        schedule = QuantizationSchedule(start=0.2, freeze_ranges=0.4, freeze_batch_norm=0.6)
        qmodel.fit(images, Y, batch_size=8, shuffle=False, verbose=0, callbacks=[schedule])
        return len(traces), [scales(qmodel), *(w.numpy() for w in qat.strip(qmodel).weights)]

    traces, ours = run()
    monkeypatch.setattr(QuantizationSchedule, "_switches_that_turn", lambda self: ())
    more, expected = run()
    assert (traces, more >= 4) == (1, True)
    for own, other in zip(ours, expected, strict=True):
        np.testing.assert_allclose(own, other, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_a_loop_starts_in_float_on_the_same_trace():
    model = keras.Sequential([keras.Input((3, 2)), layers.GRU(4), layers.Dense(2)])
    x = X.reshape(-1, 3, 2)
    qmodel = qat.quantize(model, throughout("w4a4"), calibration_data=x)
    qmodel.compile(keras.optimizers.SGD(0.0), "mse")
    history = qmodel.fit(x, Y, batch_size=40, epochs=2, verbose=0, callbacks=[QuantizationSchedule(start=0.5)]).history
    assert history["loss"][0] == pytest.approx(np.mean((model.predict(x) - Y) ** 2), rel=1e-5)
    assert history["loss"][1] != pytest.approx(history["loss"][0], rel=1e-4)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("nest", [lambda y: [y], lambda y: y, lambda y: {"y": y}], ids=["list", "bare", "dict"])
def test_the_schedule_leaves_the_loss_and_the_metrics_as_they_are(nest):
    """It builds them before the first step, and Keras would take a list of one output for the first example."""
    inputs = keras.Input((6,))
    model = keras.Model(inputs, nest(keras.layers.Dense(3, "softmax")(inputs)))
    x, y = X, np.arange(len(X)) % 3
    y = {"y": y} if isinstance(model.output, dict) else y
    histories = []
    for listed in [], [qat.callbacks.QuantizationSchedule()]:
        qmodel = qat.quantize(model, calibration_data=x)
        qmodel.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"])
        histories.append(qmodel.fit(x, y, epochs=2, shuffle=False, callbacks=listed, verbose=0).history)
    assert histories[0] == histories[1]
