import warnings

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
    error,
    inputs_for,
    learnable_task,
    outputs,
    reloaded,
    residual_net,
    scales,
    traced_ops,
    wrappers,
)


def ask_globally(policy):
    keras.config.set_dtype_policy(policy)
    qmodel = qat.quantize(residual_net())
    keras.config.set_dtype_policy("float32")
    return qmodel


def ask_per_layer(policy):
    model = residual_net()
    for layer in model.layers[1:]:
        layer.dtype_policy = policy
    return qat.quantize(model)


def ask_in_quantize(policy):
    return qat.quantize(residual_net(), dtype_policy=policy)


@pytest.mark.slow_after(3)
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
@pytest.mark.parametrize("ask", [ask_globally, ask_per_layer, ask_in_quantize])
def test_products_are_in_16_bits_and_all_else_in_32(ask, policy):
    plain, x = calibrated()
    mixed, half = ask(policy), policy.removeprefix("mixed_")
    mixed.set_weights(plain.get_weights())
    assert {variable.dtype for variable in mixed.weights} == {"float32"}

    ops = traced_ops(mixed, x, training=True)
    products = [op.outputs[0].dtype.name for op in ops if op.type in ("Conv2D", "DepthwiseConv2dNative", "MatMul")]
    assert products == [half] * 3 + ["float32" if ask is ask_in_quantize else half]
    # The kernel reaches the rounding without a detour through 16 bits, so it rounds as in float32.
    for op in (op for op in ops if op.type == "FakeQuantWithMinMaxVarsPerChannel"):
        while op.type != "ReadVariableOp":
            op = op.inputs[0].op
            assert op.outputs[0].dtype == tf.float32
    assert_same(*([wrapper.qvalues_and_scales()[0] for wrapper in wrappers(m).values()] for m in (plain, mixed)))
    assert error(outputs(plain, x), outputs(mixed, x)) < 0.03

    mixed.compile("sgd", crossentropy())
    assert isinstance(mixed.optimizer, qat.LossScaleOptimizer) == (half == "float16")


@pytest.mark.slow_after(1)
@pytest.mark.once
@pytest.mark.parametrize(
    ("policy", "scheme", "jit_compile"),
    [
        ("mixed_float16", "w4a4", False),
        ("mixed_float16", "w8a8", True),
        ("mixed_bfloat16", "w8a8", False),
        ("mixed_bfloat16", "w4a4", True),
    ],
)
def test_training_in_16_bits_learns(policy, scheme, jit_compile):
    x, y = learnable_task(size=4)
    model = chain((4, 4, 3), layers.Conv2D(8, 3, activation="relu"), layers.Flatten(), layers.Dense(4))
    qmodel = qat.quantize(model, scheme, dtype_policy=policy)
    qmodel.compile(keras.optimizers.Adam(1e-2), crossentropy(), jit_compile=jit_compile)
    qmodel.fit(x, y, epochs=6, verbose=0)
    assert (outputs(qmodel, x)[0].argmax(-1) == y).mean() > 0.95


@pytest.mark.once
def test_small_gradients_vanish_without_loss_scaling_and_survive_with_it():
    model = dense_net()
    x = inputs_for(model)

    def update(policy, **options):
        qmodel = qat.quantize(model, calibration_data=x, dtype_policy=policy)
        qmodel.compile(keras.optimizers.SGD(1e6), "mse", loss_weights=1e-8, **options)
        qmodel.train_on_batch(x, np.ones((16, 3)))
        return qmodel.get_layer("a").kernel.numpy() - model.get_layer("a").kernel.numpy()

    with pytest.warns(qat.QATWarning, match="without loss scaling"):
        assert not update("mixed_float16", auto_scale_loss=False).any()
    assert error([update("float32")], [update("mixed_float16")]) < 0.05


def test_loss_scaling_survives_saving_compiled_or_not(tmp_path):
    qmodel, x = calibrated(dense_net(), dtype_policy="mixed_float16")
    uncompiled = reloaded(qmodel, tmp_path)
    uncompiled.compile("adam", "mse")
    assert isinstance(uncompiled.optimizer, qat.LossScaleOptimizer)

    qmodel.compile(qat.LossScaleOptimizer(keras.optimizers.Adam(), initial_scale=64), "mse")
    for target in (np.nan, 1):
        qmodel.train_on_batch(x, np.full((16, 3), target))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        optimizer = reloaded(qmodel, tmp_path).optimizer
    assert isinstance(optimizer, qat.LossScaleOptimizer)
    assert (float(optimizer.dynamic_scale), int(optimizer.iterations)) == (32, 1)


def test_a_float16_model_inside_a_float32_one_is_warned_of():
    qmodel, x = calibrated(dense_net(), dtype_policy="mixed_float16")
    outer = keras.Sequential([keras.Input((6,)), qmodel])
    outer.compile("sgd", "mse")
    with pytest.warns(qat.QATWarning, match="without loss scaling"):
        outer.fit(x, x[:, :3], callbacks=[qat.callbacks.QuantizationSchedule()], verbose=0)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("scheme", "policy"), [("w8a8", "mixed_float16"), ("w4a4", "float32"), ("w8", "float32")])
@pytest.mark.once
def test_one_bad_batch_does_no_lasting_harm(scheme, policy):
    x, y = learnable_task(64, size=4)
    stack = layers.Dense(8), layers.BatchNormalization(), layers.ReLU(), layers.Flatten(), layers.Dense(4)
    qmodel = qat.quantize(chain((4, 4, 3), *stack), scheme, dtype_policy=policy)
    qmodel.compile(qat.LossScaleOptimizer(keras.optimizers.Adam(1e-2)), crossentropy())
    qmodel.fit(x, y, batch_size=8, epochs=25, verbose=0)
    qmodel.optimizer.learning_rate = 1e-4
    norm = qmodel.get_layer(stack[1].name)
    for bad in (np.nan, np.inf, 1e30, 1e6):
        for places in (np.s_[0, 0, 0, 0], np.s_[...]):
            ranges, variance, batch = scales(qmodel), norm.moving_variance.numpy(), x.copy()
            batch[places] *= bad
            qmodel.train_on_batch(batch, y)
            assert all(np.isfinite(weight).all() for weight in qmodel.get_weights())
            np.testing.assert_allclose(scales(qmodel), ranges, rtol=0.05)
            np.testing.assert_allclose(norm.moving_variance, variance, rtol=0.35)
            assert (outputs(qmodel, x)[0].argmax(-1) == y).mean() > 0.95
            for _ in range(4):
                qmodel.train_on_batch(x, y)


def monitored(labels, **compile_options):
    qmodel, x = calibrated(dense_net(), dtype_policy="mixed_float16")
    inner = keras.optimizers.SGD(gradient_accumulation_steps=2)
    qmodel.compile(qat.LossScaleOptimizer(inner, initial_scale=64, dynamic_growth_steps=5), "mse", **compile_options)
    data = tf.data.Dataset.from_tensor_slices((x[: len(labels)], np.outer(labels, np.ones(3)))).batch(1)
    return qmodel.fit(data, epochs=2, shuffle=False, verbose=0, callbacks=[qat.callbacks.LossScaleMonitor()]).history


@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_the_monitor_logs_the_scale_and_the_skipped_steps(steps_per_execution):
    history = monitored([np.nan, np.inf, 0, 0, 0, 0, 0, 0], steps_per_execution=steps_per_execution)
    assert (history["loss_scale"], history["skipped_steps"]) == ([32, 16], [2, 2])


@pytest.mark.once
def test_the_monitor_stops_a_collapse_and_needs_something_to_watch():
    with pytest.raises(qat.QATError, match=r"collapsed to 0\.03125"):
        monitored([np.nan] * 8)
    qmodel, x = calibrated(dense_net())
    qmodel.compile("sgd", "mse")
    with pytest.raises(qat.QATError, match="no loss scaling to watch"):
        qmodel.fit(x, x[:, :3], callbacks=[qat.callbacks.LossScaleMonitor()])


def test_raw_inputs_and_lambdas_stay_in_float32(tmp_path):
    x = np.random.default_rng(0).normal(2e5, 10, (16, 4)).astype("float32")
    shift = layers.Lambda(lambda t: t - tf.ones(4))
    model = chain((4,), layers.Normalization(mean=2e5, variance=100), layers.Dense(4), shift, layers.Dense(2))
    qmodel = qat.quantize(model, calibration_data=x, dtype_policy="mixed_float16")
    assert error(outputs(model, x), outputs(qmodel, x)) < 0.03
    assert qat.export(qmodel, tmp_path / "m", format="onnx", float16=True, validation_data=x).relative_error < 0.02
