"""Write the samples in which a kept layer had one range for all its calls. Run with 03966d3 on Keras 3.12."""

from pathlib import Path

import keras
import numpy as np
from keras import layers, ops

import qat_plugin as qat
from tests.released.samples import samples_in

FOLDER = Path(__file__).with_name("kept_3")
X = np.random.default_rng(0).normal(size=(8, 3, 4)).astype("float32")
Y = X[:, 0, :2]
register = keras.saving.register_keras_serializable("released_kept")


@register
class Scaled(keras.Layer):
    """Its own weight keeps it whole."""

    def build(self, shape):
        self.first, self.dropout, self.second = layers.Dense(4, "relu"), layers.Dropout(0.0), layers.Dense(4)
        self.first.build(shape)
        self.second.build(shape)
        self.factor = self.add_weight((), "ones")

    def call(self, x):
        return x + self.second(self.dropout(self.first(x))) * self.factor


@register
class Tower(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.stem, self.shared, self.head = layers.Dense(4), layers.Dense(4), layers.Dense(2)
        self.inner = keras.Sequential([layers.Dense(4), layers.BatchNormalization(), layers.ReLU()])

    def call(self, x):
        x = self.shared(self.inner(self.shared(self.stem(x))))
        return self.head(ops.mean(x + self.inner(x), 1))

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return ops.mean(ops.square(y_pred - y))


def with_a_block():
    x, block = keras.Input((3, 4)), Scaled()
    return keras.Model(x, layers.Dense(2)(layers.Flatten()(block(layers.Dense(4)(x)))))


def tower():
    model = Tower()
    model(X)
    return model


# The model, the target, and `keep_class`. That release flattened a model with its own loss by default.
CASES = {
    "class": (tower, "tensorrt", True),
    "class_litert": (tower, "litert", True),
    "block": (with_a_block, "tensorrt", None),
    "flattened": (tower, "litert", None),
}


def compiled(name):
    make, target, keep_class = CASES[name]
    qmodel = qat.quantize(make(), "w4a4", calibration_data=X, target=target, keep_class=keep_class)
    qmodel.compile(keras.optimizers.Adam(1e-2), "mse")
    qmodel.optimizer.build(qmodel.trainable_variables)
    return qmodel


if __name__ == "__main__":
    with samples_in(FOLDER, X) as samples:
        for name in CASES:
            qmodel = compiled(name)
            qmodel.fit(X, Y, epochs=3, verbose=0)
            samples.add(name, qmodel, whole=True)
