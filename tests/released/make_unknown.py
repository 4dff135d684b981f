"""Write checkpoints of a model with layers that format 2 did not look into. It was run with format version 2."""

from pathlib import Path

import keras
import numpy as np
from keras import layers

import qat_plugin as qat
from tests.released.samples import samples_in

FOLDER = Path(__file__).with_name("unknown_2")
X = np.random.default_rng(0).normal(size=(8, 3, 4)).astype("float32")
SCHEMES = {"tensorrt": "w4a4", "litert": "w8a8"}


class Scale(keras.Layer):
    def build(self, shape):
        self.factor = self.add_weight((shape[-1],), keras.initializers.RandomUniform(1, 2))

    def call(self, x):
        return x * self.factor


class Doubled(keras.Layer):
    def call(self, x, training=None):
        return 2 * x if training else x


def quantized(target):
    inputs = keras.Input(X.shape[1:])
    x = layers.Lambda(lambda y: y * keras.ops.tanh(y), name="lambda")(layers.Dense(4, name="first")(inputs))
    x = layers.GroupQueryAttention(2, 2, 1, name="attention")(x, x)
    x = Doubled(name="doubled")(Scale(name="scale")(layers.Dense(4, name="inner")(x)))
    x = layers.SpectralNormalization(layers.Dense(4), name="spectral")(keras.ops.matmul(x, np.float32(np.tri(4))))
    return qat.quantize(keras.Model(inputs, layers.Dense(2, name="last")(x)), SCHEMES[target], target=target)


if __name__ == "__main__":
    with samples_in(FOLDER, X) as samples:
        for target in SCHEMES:
            qmodel = quantized(target)
            qat.calibrate(qmodel, X)
            samples.add(target, qmodel)
