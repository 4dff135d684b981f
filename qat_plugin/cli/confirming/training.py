"""Mixed-precision steps on the GPU."""

import statistics
import time
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import tree

from qat_plugin.cli.confirming import machine
from qat_plugin.cli.confirming.checklist import Skipped
from qat_plugin.errors import QATError
from qat_plugin.numerics.fake_quant import snap, snap_on_device
from qat_plugin.numerics.qtype import QType
from qat_plugin.quantization import quantize
from qat_plugin.quantizing.stripping import strip
from qat_plugin.training.loss_scaling import LossScaleOptimizer

# Loss scaling skips the first steps, until it has found its scale.
_STEPS = 30
_TIMED_STEPS = 10
# A GPU's division may be off in the last bit, which decides a tie.
_MOST_TIES = 1e-4


def _require_gpus(count: int) -> None:
    if (found := len(machine.gpus())) < count:
        raise Skipped(
            "TensorFlow sees one GPU." if found else 'TensorFlow sees no GPU. It needs "tensorflow[and-cuda]".'
        )


def rounding() -> str:
    _require_gpus(1)
    random = np.random.default_rng(0)
    qtype = QType(8, narrow=True)
    differences = []
    x = random.normal(size=(16384, 64)).astype(np.float32)
    for shape in (), (64,):
        scale = tf.constant(random.uniform(0.01, 0.03, shape), tf.float32)
        with tf.device("CPU"):
            expected = snap(x, scale, qtype)
        differences.append(np.round((snap_on_device(x, scale, qtype) - expected) / scale))
    found = (
        f"{np.count_nonzero(differences)} of {np.size(differences):,} integer values differ from the CPU's FakeQuant"
    )
    distances = np.abs(differences)
    if distances.max() > 1 or distances.mean() > _MOST_TIES:
        raise QATError(found)
    return found


def steps(model: keras.Model, scheme: str, inputs: Any, *, xla: bool = False, all_gpus: bool = False) -> str:
    _require_gpus(1 + all_gpus)
    strategy = tf.distribute.MirroredStrategy() if all_gpus else tf.distribute.get_strategy()
    # A whole batch for each GPU.
    batch = tree.map_structure(
        lambda x: np.concatenate([x] * strategy.num_replicas_in_sync),
        tree.lists_to_tuples((inputs, model.predict_on_batch(inputs))),
    )
    with strategy.scope():
        qmodel = quantize(model, scheme, calibration_data=inputs, dtype_policy="mixed_float16")
        plain = strip(qmodel)
        for each in qmodel, plain:
            each.compile(LossScaleOptimizer(keras.optimizers.Adam(1e-5)), "mse", jit_compile=xla)
    ours, theirs = (_step_milliseconds(each, batch) for each in (qmodel, plain))
    applied = int(qmodel.optimizer.inner_optimizer.iterations.numpy())
    is_finite = all(np.isfinite(weight).all() for weight in qmodel.get_weights())
    if applied < _TIMED_STEPS or not is_finite:
        raise QATError(f"float16 overflows: {applied} of {_STEPS} steps were applied, or a weight is not finite.")
    return f"{applied} of {_STEPS} steps applied; {ours:.3g} ms a step, {ours / theirs:.2f}x the float model's"


def _step_milliseconds(model: keras.Model, batch: Any) -> float:
    ends: list[float] = []

    class Clock(keras.callbacks.Callback):
        def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
            # Reading the loss waits for the GPU.
            float(logs["loss"])
            ends.append(time.perf_counter())

    data = tf.data.Dataset.from_tensors(batch).repeat(_STEPS)
    model.fit(data, verbose=0, shuffle=False, callbacks=[Clock()])
    return 1000 * statistics.median(np.diff(ends)[-_TIMED_STEPS:])
