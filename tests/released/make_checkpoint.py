"""Write the sample weights file. It was run with format version 1, whose `w4a4` had 4 bits throughout."""

from pathlib import Path

import keras
import numpy as np
from keras import layers

import qat_plugin as qat

STEM = Path(__file__).with_name("checkpoint_1")
X = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")


def compiled():
    """With a skip that shares its tensor with a kernel, and one that does not."""
    inputs = keras.Input((4,))
    x = layers.Dense(4, activation="relu")(inputs)
    x = layers.Add()([x, layers.Dense(4)(x)])
    x = layers.Add()([layers.Dense(4)(x), layers.Dense(4)(layers.Dense(4)(x))])
    model = keras.Model(inputs, layers.Dense(4)(layers.Dense(4)(x)))
    qmodel = qat.quantize(model, "w4a4", calibration_data=X)
    qmodel.compile(keras.optimizers.Adam(1e-2), "mse")
    return qmodel


if __name__ == "__main__":
    keras.utils.set_random_seed(1)
    qmodel = compiled()
    qmodel.fit(X, X, epochs=3, verbose=0)
    qmodel.save_weights(f"{STEM}.weights.h5")
    np.savez(STEM, qmodel(X))
