import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks, layers, losses

import qat_plugin as qat
from qat_plugin.callbacks import Distillation, QuantizationSchedule
from tests.support import assert_same, calibrated, dense_net, error, inputs_for, once, outputs, throughout

LABELS = np.arange(16) % 3


def pair(activation=None, **options):
    head = layers.Dense(3, activation, **options)
    model = keras.Sequential([keras.Input((6,)), layers.Dense(8, "relu"), head])
    return model, *calibrated(model, qat.Scheme(weight_bits=2, activation_bits=None))


def first_loss(qmodel, x, y, loss, *given, **options):
    qmodel.compile(keras.optimizers.SGD(0.0), loss)
    return qmodel.fit(x, y, verbose=0, callbacks=list(given), **options).history


def divergence(wanted, actual, temperature):
    p, q = (np.exp(z / temperature) / np.exp(z / temperature).sum(-1, keepdims=True) for z in (wanted, actual))
    return temperature**2 * (p * np.log(p / q)).sum(-1).mean()


def two_classes(z):
    return np.stack([z, 0 * z], -1)


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("activation", "loss", "distance"),
    [
        ("softmax", "sparse_categorical_crossentropy", lambda a, b: divergence(np.log(a), np.log(b), 3)),
        once(tf.nn.softmax, None, lambda a, b: divergence(np.log(a), np.log(b), 3)),
        (None, losses.SparseCategoricalCrossentropy(from_logits=True), lambda a, b: divergence(a, b, 3)),
        once("sigmoid", None, lambda *both: divergence(*(two_classes(np.log(p / (1 - p))) for p in both), 3)),
        once(None, losses.BinaryCrossentropy(from_logits=True), lambda *both: divergence(*map(two_classes, both), 3)),
        (None, None, lambda a, b: np.square(a - b).mean()),
    ],
    ids=["softmax", "tf.nn.softmax", "logits", "sigmoid", "binary logits", "values"],
)
def test_the_loss_is_the_users_plus_the_distance(activation, loss, distance):
    model, qmodel, x = pair(activation, kernel_regularizer="l2")
    y = None if loss is None else np.eye(3)[LABELS] if "Binary" in type(loss).__name__ else LABELS
    own = float(sum(qmodel.losses)) if loss is None else first_loss(qmodel, x, y, loss)["loss"][0]
    added = 0.5 * distance(*outputs(model, x), *outputs(qmodel, x))
    teaching = Distillation(model, weight=0.5, temperature=3)
    history = first_loss(qmodel, x, y, loss, teaching, validation_data=(x, y))
    assert history["loss"][0] - own == pytest.approx(added, rel=1e-3)
    assert history["val_loss"][0] == pytest.approx(own if loss else own + added, rel=1e-4)


@pytest.mark.once
def test_each_output_has_its_own_distance_unless_one_is_given():
    x = keras.Input((6,))
    model = keras.Model(x, {"scores": layers.Dense(3)(x), "box": layers.Dense(2)(x)})
    qmodel, x = calibrated(model, qat.Scheme(weight_bits=2, activation_bits=None))
    (box, scores), (qbox, qscores) = outputs(model, x), outputs(qmodel, x)
    y = {"scores": LABELS, "box": box}
    loss = {"scores": losses.SparseCategoricalCrossentropy(from_logits=True), "box": "mse"}
    own = first_loss(qmodel, x, y, loss)["loss"][0]
    mixed = first_loss(qmodel, x, y, loss, Distillation(model, weight=1, temperature=1))["loss"][0]
    assert mixed - own == pytest.approx(divergence(scores, qscores, 1) + np.square(box - qbox).mean(), rel=1e-3)
    given = first_loss(qmodel, x, None, None, Distillation(model, weight=1, loss="mae"))["loss"][0]
    assert given == pytest.approx(np.abs(scores - qscores).mean() + np.abs(box - qbox).mean(), rel=1e-4)


@pytest.mark.slow_after(1)
@pytest.mark.once
@pytest.mark.parametrize(("policy", "jit_compile"), [("float32", True), ("mixed_float16", False)])
def test_without_labels_it_recovers_the_teacher_and_ships_without_it(policy, jit_compile, tmp_path):
    stack = layers.Dense(32), layers.BatchNormalization(momentum=0.8), layers.ReLU(), layers.Dense(3, "softmax")
    model = keras.Sequential([keras.Input((6,)), *stack])
    x, before = inputs_for(model, 3840), model.get_weights()
    qmodel = qat.quantize(model, qat.Scheme(weight_bits=2), calibration_data=x, dtype_policy=policy)
    expected, count = outputs(model, x), len(qmodel.weights)
    start = error(expected, outputs(qmodel, x))
    qmodel.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(1e-2, 120)), jit_compile=jit_compile)
    saving = callbacks.ModelCheckpoint(tmp_path / "last.keras", save_freq=120)
    qmodel.fit(x, batch_size=64, epochs=2, verbose=0, callbacks=[Distillation(model), QuantizationSchedule(), saving])
    assert error(expected, outputs(qmodel, x)) < 0.6 * start
    assert_same(before, model.get_weights())
    saved = keras.saving.load_model(tmp_path / "last.keras")
    assert len(saved.weights) == count
    assert_same(outputs(qmodel, x), outputs(saved, x))
    assert qat.export(saved, tmp_path / "model.onnx", format="onnx", validation_data=x[:256]).top1_agreement > 0.98


@pytest.mark.parametrize("interrupted", [once(False), True])
def test_the_next_fit_is_free_of_the_teacher(interrupted):
    def stop(batch, logs):
        if interrupted:
            raise KeyboardInterrupt

    model, qmodel, x = pair()
    y = outputs(qmodel, x)[0] + 1
    qmodel.compile(keras.optimizers.SGD(0.0), "mse")
    try:
        qmodel.fit(x, y, verbose=0, callbacks=[Distillation(model), callbacks.LambdaCallback(on_train_batch_end=stop)])
    except KeyboardInterrupt:
        assert interrupted
    assert qmodel.fit(x, y, verbose=0).history["loss"] == [pytest.approx(1)]


def test_mistakes():
    model = dense_net()
    qmodel, x = calibrated(model, throughout("w4"))
    for options, message in [({"weight": 0}, "weight must be"), ({"temperature": "2"}, "temperature must be")]:
        with pytest.raises(qat.QATError, match=message):
            Distillation(model, **options)
    with pytest.raises(qat.QATError, match="load_model"):
        Distillation("float.keras")
    other = keras.Sequential([keras.Input((6,)), layers.Dense(2)])
    for student, teacher, message in [
        (qmodel, qmodel, "shares weights"),
        (qmodel, other, r"shapes \[\(2,\)\], and the model's \[\(3,\)\]"),
        (other, model, "not quantized"),
    ]:
        with pytest.raises(qat.QATError, match=message):
            first_loss(student, x, None, None, Distillation(teacher))
    qmodel.compile("sgd", "mse", metrics=["mae"])
    with pytest.raises(qat.QATError, match="no labels, which the metrics need"):
        qmodel.fit(x, verbose=0, callbacks=[Distillation(model)])
