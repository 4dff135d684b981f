"""Write checkpoints of a model that format 2 left largely in float. It was run with format version 2."""

from pathlib import Path

import keras
import numpy as np
from keras import layers

import qat_plugin as qat
from tests.released.samples import samples_in

FOLDER = Path(__file__).with_name("sequences_2")
X = np.random.default_rng(0).integers(0, 9, (8, 4), "int32")
Y = np.random.default_rng(0).normal(size=(8, 2)).astype("float32")
SCHEMES = {"tensorrt": "w4a4", "litert": "w8a8"}


class Positions(keras.Layer):
    """A block with no other kernel than a table."""

    def build(self, shape):
        self.table = layers.Embedding(9, 4, name="table")

    def call(self, ids):
        return self.table(ids) * 10.0


def compiled(target):
    ids = keras.Input((4,), dtype="int32", name="ids")
    x = layers.Add(name="sum")([layers.Embedding(9, 4, name="words")(ids), Positions(name="positions")(ids)])
    x = layers.Bidirectional(layers.LSTM(2, return_sequences=True), name="two_way")(layers.Dense(4, name="first")(x))
    x = layers.LayerNormalization(name="norm")(layers.TimeDistributed(layers.Dense(4, "relu"), name="each")(x))
    x = layers.Dense(4, name="inner")(layers.GRU(4, name="gru")(x))
    qmodel = qat.quantize(keras.Model(ids, layers.Dense(2, name="last")(x)), SCHEMES[target], target=target)
    qmodel.compile(keras.optimizers.Adam(1e-2), "mse")
    return qmodel


if __name__ == "__main__":
    with samples_in(FOLDER, X) as samples:
        for target in SCHEMES:
            qmodel = compiled(target)
            qmodel.fit(X, Y, epochs=3, verbose=0)
            samples.add(target, qmodel)
            samples.add_after_coasting(target, qmodel)
