import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import qat_plugin as qat
from tests.blocks import IMAGE, Autoencoder, register
from tests.exporting.shipping import FORMATS
from tests.support import assert_same, error, outputs, randomize, reloaded, scales, wrappers

X = np.random.default_rng(0).normal(size=(32, *IMAGE)).astype("float32")
Y = {"colour": X.mean((1, 2)) * 8}


@pytest.fixture
def model():
    model = Autoencoder()
    model(X)
    return randomize(model)


def test_the_class_and_its_step_stay_and_the_callbacks_work(model, tmp_path):
    before = model.get_weights()
    qmodel = qat.quantize(model, calibration_data=X, keep_class=True)
    assert isinstance(qmodel, Autoencoder)
    assert len(wrappers(qmodel)) == 4
    assert 0 < error(outputs(model.encoder, X), [qmodel.embed(X)]) < 0.05

    ranges = scales(qmodel)
    qmodel.compile(keras.optimizers.Adam(0.02))
    callbacks = [
        qat.callbacks.QuantizationSchedule(),
        qat.callbacks.Distillation(model, weight=0.01),
        qat.callbacks.QuantizationLogger(),
        qat.callbacks.ExportModel(tmp_path / "model.onnx", format="onnx"),
    ]
    errors = qmodel.fit(X, Y, batch_size=8, epochs=4, callbacks=callbacks).history["error"]
    assert errors[-1] < errors[0]
    assert (scales(qmodel) != ranges).any()
    assert (tmp_path / "model.onnx").exists()
    assert_same(before, model.get_weights())

    again = reloaded(qmodel, tmp_path)
    assert isinstance(again, Autoencoder)
    assert_same(outputs(qmodel, X), outputs(again, X))
    assert_same(outputs(qmodel.encoder, X), outputs(reloaded(qmodel.encoder, tmp_path), X))
    assert np.isfinite(again.fit(X, Y).history["error"][0])
    assert type(qat.strip(qmodel)) is Autoencoder


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("target", ["litert", "onnxruntime", "tensorrt"])
def test_the_model_and_its_parts_ship(model, target, tmp_path):
    qmodel = qat.quantize(model, calibration_data=X, target=target, keep_class=True)
    bits = 7 if target == "onnxruntime" else 8
    for part, x, kernels in (qmodel, X, 4), (qmodel.encoder, X, 2), (qmodel.decoder, qmodel.embed(X).numpy(), 2):
        report = qat.export(part, tmp_path / part.name, format=FORMATS[target], validation_data=x)
        assert len(report.integer_layers) == kernels
        assert sum(row.weight_bits == bits for row in qat.summary(part).rows) == kernels


@pytest.mark.once
def test_the_report(model, tmp_path):
    qmodel = qat.quantize(model, calibration_data=X, keep_class=True)
    for original, part in (model, qmodel), (model.encoder, qmodel.encoder):
        qat.report(part, X, float_model=original).save(tmp_path / "report.html")
        assert "code" in (tmp_path / "report.html").read_text()


def test_float16_gets_loss_scaling(model):
    qmodel = qat.quantize(model, calibration_data=X, keep_class=True, dtype_policy="mixed_float16")
    assert "float16" in {wrapper.layer.compute_dtype for wrapper in wrappers(qmodel).values()}
    qmodel.compile(keras.optimizers.Adam(0.02))
    assert isinstance(qmodel.optimizer, keras.optimizers.LossScaleOptimizer)
    errors = qmodel.fit(X, Y, batch_size=8, epochs=6).history["error"]
    assert errors[-1] < errors[0]


def test_the_schedule_reaches_the_norms():
    x = keras.Input(IMAGE)
    model = keras.Model(x, layers.BatchNormalization(name="norm")(layers.Conv2D(2, 1)(x + 1)))
    qmodel = qat.quantize(model, calibration_data=X, keep_class=True)
    qmodel.compile("sgd", "mse")
    for moment, moves in (0, False), (None, True):
        qmodel.fit(X, X[..., :2], callbacks=[qat.callbacks.QuantizationSchedule(freeze_batch_norm=moment)])
        assert qmodel.get_layer("norm").moving_mean.numpy().any() == moves


def test_a_tensorflow_variable_is_copied(model):
    model.counter = tf.Variable(1.0, trainable=False)
    qat.quantize(model, "w8", keep_class=True).counter.assign_add(1.0)
    assert model.counter.numpy() == 1


def test_it_is_the_default_for_a_model_with_its_own_step(model):
    assert isinstance(qat.quantize(model, "w8"), Autoencoder)
    qmodel = qat.quantize(model, calibration_data=X, keep_class=False)
    assert not isinstance(qmodel, Autoencoder)
    assert error(outputs(model, X), outputs(qmodel, X)) < 0.05


@register
class Task(keras.Model):
    """A Functional model with a class of its own."""

    def __init__(self, **kwargs):
        x, backbone = keras.Input(IMAGE), keras.Sequential([layers.Conv2D(4, 3, activation="relu"), layers.Flatten()])
        super().__init__(x, layers.Dense(3)(backbone(x)), **kwargs)
        self.backbone = backbone

    def get_config(self):
        return {"name": self.name}

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return ops.mean(ops.square(y_pred - y["colour"]))


def test_a_functional_model_of_its_own_class_at_four_bits(tmp_path):
    qmodel = qat.quantize(Task(), qat.Scheme(weight_bits=4), calibration_data=X)
    qmodel.compile("adam")
    qmodel.fit(X, Y, epochs=2, callbacks=[qat.callbacks.QuantizationSchedule()])
    assert len(wrappers(qmodel.backbone)) == 1
    again = reloaded(qmodel, tmp_path)
    assert isinstance(again, Task)
    assert_same(outputs(qmodel, X), outputs(again, X))


def test_a_model_without_a_call_has_the_models_inside_it_quantized():
    class Pair(keras.Model):
        def __init__(self):
            super().__init__()
            self.maker = keras.Sequential([keras.Input((2,)), layers.Dense(4, "relu"), layers.Dense(3)])
            self.judge = keras.Sequential([keras.Input((3,)), layers.Dense(1)])

    model, x = Pair(), X[:, 0, 0, :2]
    with pytest.raises(qat.QATError, match="keep_class=False"):
        qat.quantize(model, keep_class=False)
    qmodel = qat.quantize(model, calibration_data=x)
    assert [len(wrappers(part)) for part in (qmodel.maker, qmodel.judge)] == [2, 1]
    assert 0 < error(outputs(model.maker, x), outputs(qmodel.maker, x)) < 0.05


def test_distillation_reaches_a_step_of_ones_own(model):
    def trained(*callbacks):
        qmodel = qat.quantize(model, "w8")
        qmodel.compile("sgd")
        qmodel.fit(X, Y, callbacks=list(callbacks), shuffle=False)
        return outputs(qmodel, X)

    teacher = keras.Sequential([keras.Input(IMAGE), layers.Flatten(), layers.Dense(3)])
    assert error(trained(), trained(qat.callbacks.Distillation(teacher, weight=10.0))) > 0.01


@pytest.mark.once
def test_a_class_that_keras_cannot_save_names_the_remedies(tmp_path):
    class Around(keras.Model):
        def __init__(self, body):
            super().__init__()
            self.body = body

        def call(self, x):
            return self.body(x)

        def get_config(self):
            raise NotImplementedError

    (model := Around(layers.Dense(2)))(X)
    with pytest.raises(qat.QATError, match="save_weights, or quantize with keep_class=False"):
        qat.quantize(model, "w8", keep_class=True).save(tmp_path / "model.keras")


def test_a_tensorflow_checkpoint_has_its_ranges(tmp_path):
    model = keras.Sequential([keras.Input(IMAGE), layers.Dense(2)])
    qmodel, fresh = (qat.quantize(model, calibration_data=factor * X, keep_class=True) for factor in (1, 50))
    tf.train.Checkpoint(model=fresh).read(tf.train.Checkpoint(model=qmodel).write(str(tmp_path / "checkpoint")))
    assert_same(outputs(qmodel, X), outputs(fresh, X))
