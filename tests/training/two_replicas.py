"""Run by test_distribution.py in a process of its own, since devices are fixed when TensorFlow starts."""

import json
import sys
import warnings

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import qat_plugin as qat
from tests.guard.models import mends, off, outlier_token
from tests.support import quantizers, scales, throughout

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
mirrored, single = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]), tf.distribute.get_strategy()
keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
# The second replica's half of each batch is larger, so ranges from one half alone would differ.
x = (rng.normal(size=(24, 48, 48, 3)) * np.tile(np.repeat([1, 3], 4), 3)[:, None, None, None]).astype("float32")
y = rng.normal(size=(24, 2)).astype("float32")
stack = [layers.Conv2D(4, 3, strides=8, activation="relu"), layers.Flatten(), layers.Dense(2, kernel_regularizer="l2")]
model = keras.Sequential([keras.Input((48, 48, 3)), *stack])
results = {}


def copies(variable):
    return [value.numpy() for value in mirrored.experimental_local_results(variable.value)]


def train(strategy, scheme, calibration_data):
    with strategy.scope():
        qmodel = qat.quantize(model, throughout(scheme), calibration_data=calibration_data)
        qmodel.compile(keras.optimizers.SGD(1e-4), "mse")
    callbacks = [qat.callbacks.QuantizationSchedule(freeze_ranges=0.8), qat.callbacks.QuantizationLogger()]
    callbacks += [qat.callbacks.Distillation(model, weight=30)] * (scheme == "w4a4")
    qmodel.fit(x, y, batch_size=8, epochs=2, shuffle=False, verbose=0, callbacks=callbacks)
    return qmodel


for scheme, data in [("w8a8", None), ("w4a4", x)]:
    two, one = train(mirrored, scheme, data), train(single, scheme, data)
    state = [copies(variable) for quantizer in quantizers(two).values() for variable in quantizer.weights]
    start, first, second = (
        np.concatenate([w.ravel() for w in m.get_weights()]) for m in (model, qat.strip(one), qat.strip(two))
    )
    results[scheme] = {
        "replicas agree": all(len(pair) == 2 and np.array_equal(*pair) for pair in state),
        "range difference": float(np.abs(scales(two) / scales(one) - 1).max()),
        "update difference": float(np.linalg.norm(second - first) / np.linalg.norm(first - start)),
    }
results["export error"] = qat.export(two, sys.argv[1], format="onnx", validation_data=x).relative_error

for name, wrap in [("ours", qat.LossScaleOptimizer), ("stock", keras.optimizers.LossScaleOptimizer)]:
    with mirrored.scope(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        qmodel = qat.quantize(model, dtype_policy="mixed_float16")
        qmodel.compile(wrap(keras.optimizers.SGD(1e-4), initial_scale=4), "mse")
    overflowing = y[:8].copy()
    overflowing[-1] = np.inf
    qmodel.fit(x[:8], overflowing, batch_size=8, shuffle=False, verbose=0)
    results[name] = {
        "finite": all(np.isfinite(copies(variable)).all() for variable in qmodel.weights),
        "scales": [float(scale) for scale in copies(qmodel.optimizer.dynamic_scale)],
        "warned": any(warning.category is qat.QATWarning for warning in caught),
    }
uneven, tokens = outlier_token()
with mirrored.scope():
    mended = qat.quantize(uneven, calibration_data=tokens, target="litert")
    fresh = qat.quantize(uneven, target="litert")
    fresh.set_weights(mended.get_weights())
    fresh.compile("sgd", "mse")
expected = uneven(tokens).numpy()
fresh.fit(tokens, expected, verbose=0)
results["mended"] = {"mends": len(mends(fresh)), "error": off(expected, fresh.predict(tokens, verbose=0))}
print(json.dumps(results))
