"""Write the samples in which the planner gave TensorRT blocks of 32 by itself. Run with 03966d3 on Keras 3.12."""

from pathlib import Path

import keras
import numpy as np
from keras import layers

import qat_plugin as qat
from tests.released.samples import samples_in

FOLDER = Path(__file__).with_name("blocks_3")
X = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")
Y = X[:, :2]
# The widths of the layers, and whether the model keeps its class. Only 128 inputs make two blocks of 64.
CASES = {"mixed": ((96, 4, 128, 4, 2), False), "only_32": ((64, 4, 2), False), "in_place": ((96, 4, 128, 4, 2), True)}


@keras.saving.register_keras_serializable("released_blocks")
class Stack(keras.Model):
    def __init__(self, widths, **kwargs):
        super().__init__(**kwargs)
        self.widths = widths
        self.stack = [layers.Dense(width, name=f"dense_{index}") for index, width in enumerate(widths)]

    def call(self, x):
        for layer in self.stack:
            x = layer(x)
        return x

    def get_config(self):
        return {**super().get_config(), "widths": self.widths}


def compiled(name):
    widths, keep_class = CASES[name]
    model = Stack(widths)
    model(X)
    model = model if keep_class else keras.Sequential([keras.Input((4,)), *model.stack])
    qmodel = qat.quantize(model, "w4-block", calibration_data=X, keep_class=keep_class)
    qmodel.compile(keras.optimizers.Adam(1e-2), "mse")
    return qmodel


if __name__ == "__main__":
    with samples_in(FOLDER, X) as samples:
        for name in CASES:
            qmodel = compiled(name)
            qmodel.fit(X, Y, epochs=3, verbose=0)
            samples.add(name, qmodel, whole=name == "mixed")
            samples.add_a_step_later(name, qmodel, Y)
