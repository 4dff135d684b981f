import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import qat_plugin as qat
from tests.shapes import chain
from tests.support import (
    assert_same,
    calibrated,
    crossentropy,
    dense_net,
    inputs_for,
    learnable_task,
    once,
    reloaded,
    residual_net,
    scales,
    wrappers,
)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("scheme", "jit_compile"), [once("w8a8", False), ("w4a4", True)])
def test_an_untrained_uncalibrated_model_learns(scheme, jit_compile):
    x, y = learnable_task()
    qmodel = qat.quantize(residual_net(), scheme)
    qmodel.compile(keras.optimizers.Adam(1e-2), crossentropy(), metrics=["accuracy"], jit_compile=jit_compile)
    qmodel.fit(x, y, epochs=6, validation_data=(x, y), verbose=0)
    ranges = scales(qmodel)
    assert qmodel.evaluate(x, y, verbose=0)[1] > 0.95
    assert (qmodel.predict(x, verbose=0).argmax(-1) == y).mean() > 0.95
    np.testing.assert_array_equal(scales(qmodel), ranges)


@pytest.mark.slow
@pytest.mark.once
def test_a_custom_loop_reaches_every_weight():
    x, y = learnable_task(64)
    qmodel, optimizer = qat.quantize(residual_net(), "w4a4"), keras.optimizers.Adam(1e-2)

    @tf.function
    def scale():
        with tf.GradientTape() as tape:
            loss = crossentropy()(y, qmodel(x, training=True))
        optimizer.apply(tape.gradient(loss, qmodel.trainable_weights), qmodel.trainable_weights)
        return loss

    before = [variable.numpy() for variable in qmodel.trainable_weights]
    losses = [float(scale()) for _ in range(30)]
    assert losses[-1] < losses[0] / 3
    assert all((v.numpy() != old).any() for v, old in zip(qmodel.trainable_weights, before, strict=True))


@pytest.mark.parametrize("scheme", [once("w8a8"), "w4a8"])
def test_frozen_layers_stay_frozen(scheme, tmp_path):
    model = residual_net()
    model.get_layer("stem").trainable = model.get_layer("stem_bn").trainable = False
    qmodel = reloaded(qat.quantize(model, scheme), tmp_path)
    frozen = [variable for name in ("stem", "stem_bn") for variable in qmodel.get_layer(name).weights]
    before = [variable.numpy() for variable in frozen]
    qmodel.compile("adam", crossentropy())
    qmodel.train_on_batch(*learnable_task(16))
    assert_same(before, [variable.numpy() for variable in frozen])
    assert (qmodel.get_layer("project").kernel.numpy() != model.get_layer("project").kernel.numpy()).any()
    qmodel.get_layer("stem").trainable = True
    assert qmodel.get_layer("stem").kernel.trainable


@pytest.mark.parametrize(
    "use",
    [
        lambda qmodel, x, _: qmodel(x),
        lambda qmodel, x, _: qmodel.predict(x, verbose=0),
        lambda qmodel, x, _: qmodel.evaluate(x, x[:, :3], verbose=0),
        lambda qmodel, x, _: tf.function(lambda: qmodel(x))(),
        lambda qmodel, x, _: qat.freeze(qmodel),
        lambda qmodel, x, folder: reloaded(qmodel, folder)(x),
        lambda qmodel, x, folder: qat.export(qmodel, folder / "m", format="saved_model"),
    ],
    ids=["call", "predict", "evaluate", "tf.function", "freeze", "reloaded", "export"],
)
def test_use_before_there_are_ranges_is_an_error_until_the_first_batch(use, tmp_path):
    qmodel = qat.quantize(dense_net())
    qmodel.compile("sgd", "mse", jit_compile=True)
    x = inputs_for(qmodel)
    with pytest.raises(qat.QATError, match="no range yet"):
        use(qmodel, x, tmp_path)
    qmodel(x, training=True)
    use(qmodel, x, tmp_path)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("name", "kernels"), [("MobileNet", 28), ("MobileNetV2", 53), ("ResNet50", 54), ("ResNet50V2", 54)]
)
@pytest.mark.once
def test_applications_are_taken_unedited(name, kernels):
    model = getattr(keras.applications, name)(weights=None, input_shape=(32, 32, 3), classes=10)
    qmodel = qat.quantize(model)
    assert len(wrappers(qmodel)) == kernels
    assert np.isfinite(qmodel(inputs_for(model, 2), training=True)).all()


def with_nan():
    model = dense_net()
    model.layers[1].bias.assign([0, np.nan, 0])
    return model


def quantized_by_keras():
    model = dense_net()
    model.quantize("int8")
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: "model.keras", "load_model"),
        (lambda: keras.Sequential([layers.Dense(2)]), "not built"),
        (lambda: calibrated(dense_net())[0], "already quantized"),
        (quantized_by_keras, "quantized by Keras"),
        (with_nan, "b/bias' holds NaN"),
        (lambda: chain((3, 2, 2), layers.ConvLSTM1D(2, 1)), "ConvLSTM1D has no integer form"),
    ],
)
def test_a_model_that_cannot_be_quantized_is_explained(make, message):
    with pytest.raises(qat.QATError, match=message):
        qat.quantize(make())


@pytest.mark.parametrize("function", [qat.summary, qat.freeze, qat.strip, lambda model: qat.calibrate(model, None)])
def test_a_float_model_is_not_taken_for_a_quantized_one(function):
    with pytest.raises(qat.QATError, match="is not quantized"):
        function(dense_net())
