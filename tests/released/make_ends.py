"""Write the samples in which some kernels did not count as first or last ones. Run with 03966d3 on Keras 3.12."""

from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import qat_plugin as qat
from tests.released.samples import samples_in

FOLDER = Path(__file__).with_name("ends_3")
X = np.random.default_rng(0).normal(size=(8, 3, 4)).astype("float32")
# The target, and `keep_class`.
CASES = {"tensorrt": ("tensorrt", False), "litert": ("litert", False), "kept": ("tensorrt", True)}


def dense(count):
    return [layers.Dense(4, "relu") for _ in range(count)]


def compiled(name):
    target, keep_class = CASES[name]
    stack = [layers.GRU(4, return_sequences=True), *dense(3), layers.TimeDistributed(layers.Dense(4))]
    model = keras.Sequential([keras.Input((3, 4)), *stack])
    qmodel = qat.quantize(model, "w4a4", calibration_data=X, target=target, keep_class=keep_class)
    qmodel.compile("adam", "mse")
    qmodel.optimizer.build(qmodel.trainable_variables)
    return qmodel


def plain():
    return qat.quantize(keras.Sequential([keras.Input((3, 4)), *dense(3)]), "w4a4", calibration_data=X)


if __name__ == "__main__":
    with samples_in(FOLDER, X) as samples:
        for name in CASES:
            qmodel = compiled(name)
            qmodel.train_on_batch(X, X)
            samples.add(name, qmodel)
        qmodel = plain()
        tf.train.Checkpoint(model=qmodel).write(str(FOLDER / "checkpoint"))
        samples.outputs["checkpoint"] = qmodel(X)
