"""Blocks and models of the kinds that Keras's own trace cannot take apart."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

register = keras.saving.register_keras_serializable("tests")
IMAGE = (8, 8, 3)


def functional(shape, *stack, dtype="float32"):
    x = inputs = keras.Input(shape, dtype=dtype, name="x")
    for layer in stack:
        x = layer(x)
    return keras.Model(inputs, x)


@register
class RawResidual(keras.Layer):
    """tf.* functions, a weight of its own, and layers that are made in `build` and named by Keras."""

    def build(self, shape):
        self.conv = layers.Conv2D(shape[-1], 3, padding="same", use_bias=False)
        self.norm, self.mix = layers.BatchNormalization(momentum=0.5), layers.Conv2D(shape[-1], 1, activation="silu")
        self.gamma = self.add_weight((shape[-1],), keras.initializers.RandomUniform(0.5, 1.5), name="scale")

    def call(self, x, training=None):
        y = self.mix(tf.nn.relu(self.norm(self.conv(x), training=training)))
        x = x + self.gamma * y
        return tf.reshape(tf.reduce_mean(x, axis=1), [tf.shape(x)[0], np.prod(x.shape[2:])])


@register
class Patches(keras.Layer):
    """A class token and positions, spread over the batch."""

    def build(self, shape):
        self.project = layers.Conv2D(8, 4, 4, name="project")
        self.token, self.positions = self.add_weight((1, 1, 8)), self.add_weight((1, 5, 8))

    def call(self, x):
        batch = ops.shape(x)[0]
        patches = ops.reshape(self.project(x), (batch, 4, 8))
        return ops.concatenate([ops.tile(self.token, (batch, 1, 1)), patches], 1) + self.positions


@register
class Noisy(keras.Layer):
    """Stochastic depth, and a loss of its own."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense, self.seeds = layers.Dense(6, activation="relu", name="dense"), keras.random.SeedGenerator(1)

    def call(self, x, training=None):
        y = self.dense(x)
        self.add_loss(0.01 * ops.cast(ops.mean(y), "float32"))
        if training:
            y *= ops.cast(keras.random.uniform((ops.shape(x)[0], 1), seed=self.seeds) > 0.3, y.dtype)
        return x + y


@register
class Tied(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.encode = layers.Dense(4, activation="relu", name="encode")

    def call(self, x):
        return ops.matmul(self.encode(x), ops.transpose(self.encode.kernel))


@register
class TokensAndPositions(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.tokens, self.positions = layers.Embedding(5, 8, name="tokens"), layers.Embedding(6, 8, name="positions")

    def call(self, ids):
        return self.tokens(ids) + self.positions(ops.arange(ops.shape(ids)[1]))

    def compute_mask(self, ids, previous_mask):
        return ops.not_equal(ids, 0)


@register
class MaskedAttention(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.attend, self.norm = layers.MultiHeadAttention(2, 4, name="attend"), layers.LayerNormalization()
        self.supports_masking = True

    def call(self, x, mask=None):
        return self.norm(x + self.attend(x, x, attention_mask=mask[:, None, :]))


@register
class MaskedMean(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense = layers.Dense(8, name="dense")

    def call(self, x, mask=None):
        weights = ops.cast(mask, x.dtype)[..., None]
        return ops.sum(self.dense(x) * weights, 1) / ops.maximum(ops.sum(weights, 1), 1)

    def compute_mask(self, x, previous_mask):
        return None


@register
class Repeated(keras.Layer):
    """One layer, called twice, and a separable one in a list."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.stack = [layers.SeparableConv2D(4, 3, name="separable"), layers.AveragePooling2D(2)]
        self.shared = layers.Conv2D(4, 1, name="shared")

    def call(self, x):
        for layer in self.stack:
            x = layer(x)
        return self.shared(tf.nn.silu(self.shared(x)))


def head():
    return layers.Dense(3, name="head")


# Each with the number of its kernels, and whether all between those runs in integers in LiteRT.
MODELS = {
    "tf functions": (lambda: functional(IMAGE, layers.Conv2D(4, 3), RawResidual(name="block"), head()), 4, True),
    "class token": (lambda: functional(IMAGE, Patches(name="block"), head()), 2, True),
    "noise and a loss": (lambda: functional((6,), Noisy(name="block"), head()), 2, False),
    "tied kernel": (lambda: functional((6,), Tied(name="block"), head()), 3, True),
    "masks": (
        lambda: functional((6,), TokensAndPositions(), MaskedAttention(), MaskedMean(), head(), dtype="int32"),
        8,
        False,
    ),
    "shared layer": (lambda: functional(IMAGE, Repeated(name="block"), head()), 4, True),
}


@register
class Autoencoder(keras.Model):
    """Its training step calls its two models itself, and without `training`."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        x = keras.Input(IMAGE, name="image")
        y = layers.ReLU()(layers.BatchNormalization(momentum=0.5)(layers.Conv2D(3, 3, padding="same", name="conv")(x)))
        code = layers.Dense(6, name="code")(layers.GlobalAveragePooling2D()(x + y))
        self.encoder = keras.Model(x, code, name="encoder")
        self.decoder = keras.Sequential([layers.Dense(8, activation="relu"), layers.Dense(3)], name="decoder")
        self.error = keras.metrics.Mean(name="error")

    def call(self, x):
        return self.decoder(self.encoder(x))

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        return ops.mean(ops.abs(ops.cast(y_pred, "float32") - y["colour"]))

    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            loss = self.compute_loss(y=y, y_pred=self.decoder(self.encoder(x)))
            scaled = self.optimizer.scale_loss(loss)
        self.optimizer.apply(tape.gradient(scaled, self.trainable_weights), self.trainable_weights)
        self.error.update_state(loss)
        return {"error": self.error.result()}

    def embed(self, x):
        return self.encoder(x)
