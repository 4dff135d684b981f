"""Write the samples whose optimizers have other variables today. Run with 03966d3 on Keras 3.12."""

from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

import qat_plugin as qat
from tests.released.samples import samples_in

FOLDER = Path(__file__).with_name("optimizers_3")
X = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")


def with_an_op():
    """That release did not train the quantizer behind the `relu`."""
    x = keras.Input((4,))
    first = layers.Dense(4)(x)
    model = keras.Model(x, layers.Dense(4)(layers.Dense(4)(layers.Dense(4)(ops.relu(first + layers.Dense(4)(first))))))
    qmodel = qat.quantize(model, "w4a4", calibration_data=X, keep_class=True, target="litert")
    qmodel.compile(keras.optimizers.Adam(1e-2), "mse")
    qmodel.optimizer.build(qmodel.trainable_variables)
    return qmodel


def calling_a_layer_twice():
    x, shared = keras.Input((4,)), layers.Dense(4)
    return keras.Model(x, layers.Dense(4)(shared(shared(layers.Dense(4)(x)))))


@keras.saving.register_keras_serializable("released_optimizers")
class Gan(keras.Model):
    """The generator's optimizer is an attribute, and the critic is compiled with its own."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.generator, self.critic = calling_a_layer_twice(), calling_a_layer_twice()

    def call(self, x):
        return self.critic(self.generator(x))

    def pairs(self):
        return (self.generator, self.generator_optimizer), (self.critic, self.critic.optimizer)

    def train_step(self, x):
        for sign, (part, optimizer) in zip([1, -1], self.pairs(), strict=True):
            with tf.GradientTape() as tape:
                loss = sign * ops.mean(ops.square(self(x, training=True) - x))
            optimizer.apply(tape.gradient(loss, part.trainable_variables), part.trainable_variables)
        return {"loss": loss}


def gan():
    model = Gan()
    model(X)
    qmodel = qat.quantize(model, "w4a4", calibration_data=X, keep_class=True)
    qmodel.compile(None)
    qmodel.critic.compile(keras.optimizers.Adam(1e-2))
    qmodel.generator_optimizer = keras.optimizers.Adam(1e-2)
    for part, optimizer in qmodel.pairs():
        optimizer.build(part.trainable_variables)
    return qmodel


def momentums(model, optimizer):
    """Each variable's values, and then its momentum."""
    pairs = zip(model.trainable_variables, optimizer._momentums, strict=True)
    return [np.append(variable.numpy(), momentum.numpy()) for variable, momentum in pairs]


if __name__ == "__main__":
    with samples_in(FOLDER, X) as samples:
        single, pair = with_an_op(), gan()
        single.fit(X, X, epochs=3, verbose=0)
        pair.fit(X, epochs=3, verbose=0)
        samples.add("op", single, whole=True)
        samples.add("gan", pair)
        for name, trained in zip(
            ["op", "generator", "critic"], [(single, single.optimizer), *pair.pairs()], strict=True
        ):
            samples.outputs |= {f"{name} {index}": each for index, each in enumerate(momentums(*trained))}
